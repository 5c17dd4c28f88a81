"""Next-token logits of a real language model, for the sampling benchmark and tests.

The model runs once; its logits are then read from the file named by ``KEYSIFT_LOGITS_FILE``.
"""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_TEXT = 12

# Open-ended prose has long tails; code and facts are peaked.
TEXTS = (
    "The ferry left before dawn, and Marta stood at the rail with a thermos of coffee, watching the "
    "harbour lights thin out behind her. She had not told anyone that she was going. Her brother "
    "would find the note on the kitchen table, under the bowl of pears, and would probably laugh.",
    "A hash table stores each entry in a slot computed from its key. When two keys want the same "
    "slot, the table must resolve the collision, either by keeping a list in every slot or by probing "
    "for another. Lookups stay fast for as long as the table is not close to full.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "<|im_start|>user\nWhat should I cook tonight?<|im_end|>\n<|im_start|>assistant\nIf you have "
    "rice, eggs and a few vegetables, fried rice takes about fifteen minutes. For something warmer, "
    "try a lentil soup with cumin and lemon, served with toasted bread.<|im_end|>",
)


def model_logits() -> NDArray[np.float32]:
    """Return ``[48, 49152]`` bfloat16 logits, widened to float32.

    Raises ``ImportError`` or ``OSError`` when there is no cache file and the model cannot be had.
    """
    default = Path.home() / ".cache" / "keysift" / "model_logits.npy"
    path = Path(os.environ.get("KEYSIFT_LOGITS_FILE", default))
    if not path.exists():
        bits = _run_model()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npy")
        np.save(partial, bits)
        partial.replace(path)
    widened: NDArray[np.uint32] = np.load(path).astype(np.uint32) << 16
    return widened.view(np.float32)


def batch_of_logits(rows: int, vocab: int, seed: int = 0) -> NDArray[np.float32]:
    """Fill a batch of any size with the model's rows, each rotated by a random amount.

    A larger vocabulary is padded with draws from the lower half of the row. The likely tokens stay
    as close together as the model's tokenizer put them.
    """
    rng = np.random.default_rng(seed)
    real = model_logits()[:, :vocab]
    tails = np.sort(real, axis=1)[:, : real.shape[1] // 2]
    padding = tails[:, rng.integers(tails.shape[1], size=vocab - real.shape[1])]
    padded = np.concatenate([real, padding], axis=1)
    picks = np.resize(rng.permutation(len(real)), rows)
    return np.stack([np.roll(padded[pick], rng.integers(vocab)) for pick in picks])


def _run_model() -> NDArray[np.uint16]:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # isort: skip
    import torch

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    rows = []
    with torch.inference_mode():
        for text in TEXTS:
            logits = model(**tokenizer(text, return_tensors="pt")).logits[0]
            rows.append(logits[torch.linspace(3, len(logits) - 2, ROWS_PER_TEXT).long()])
    bits: NDArray[np.uint16] = torch.cat(rows).view(torch.uint16).numpy()
    return bits
