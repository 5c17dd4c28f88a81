"""A tour of keysift: count the word pairs of a text, and sample a sentence from them."""

import argparse
import codecs
import contextlib
import hashlib
import re
import time
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch

import keysift as ks


def read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", text).lower())


def word_key(word: str) -> int:
    return int.from_bytes(hashlib.blake2b(word.encode(), digest_size=8).digest(), "little", signed=True)


def build_model(keys: torch.Tensor, step=contextlib.nullcontext):
    """Each word's id; the count of each pair `first * words + second`; and each word's 8 likeliest successors."""
    with step("number the words"):
        vocabulary = ks.Indexer()
        ids = vocabulary.insert(keys)  # 0, 1, 2, ... in order of first appearance
        words = len(vocabulary)

    with step("count the pairs"):
        pairs = ids[:-1] * words + ids[1:]
        counts = ks.HashMap()
        counts.insert(pairs, 1, reduce="sum")

    with step("merge the halves"):
        first, second = (half.sort().values for half in pairs.tensor_split(2))
        distinct = ks.unique(ks.merge(first, second, return_index=False))

    with step("keep the best successors"):
        # Sorted pairs are a CSR matrix with a row for each first word.
        row_ptr = torch.searchsorted(distinct, torch.arange(words + 1, device=keys.device) * words)
        best = ks.segment_topk(row_ptr, counts.get(distinct), 8)
        successors, weights = distinct[best.indices] % words, torch.where(best.valid, best.values, 0).float()

    return ids, counts, successors, weights


def sample_sentence(word: int, successors: torch.Tensor, weights: torch.Tensor, seed: int) -> list[int]:
    sentence = [word]
    for position in range(20):
        choice = ks.sample(weights[sentence[-1]], top_k=5, top_p=0.95, seed=seed, offset=position)
        if choice < 0:  # No word follows this one.
            break
        sentence.append(int(successors[sentence[-1], choice]))
    return sentence


@contextlib.contextmanager
def timed(name: str):
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{name:<26}{1e3 * (time.perf_counter() - start):8.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", nargs="?", type=Path, help="default: the help topics that ship with Python")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        words = split_words(read_text(options.text_file) if options.text_file else " ".join(topics.values()))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(words) < 2:
        parser.error(f"the text needs at least two words, but has {len(words)}")

    print(f"device: {torch.cuda.get_device_name() if options.device == 'cuda' else 'cpu'}")
    keys = torch.tensor([word_key(word) for word in words], device=options.device)
    with timed("compile, or read the cache"):
        sample_sentence(0, *build_model(keys)[2:], options.seed)
    ids, counts, successors, weights = build_model(keys, timed)
    with timed("sample a sentence"):
        sentence = sample_sentence(0, successors, weights, options.seed)

    spelling = dict(zip(ids.tolist(), words, strict=True))
    print(f"{len(words):,} words, {len(spelling):,} distinct; {len(counts):,} distinct pairs")
    print(" ".join(spelling[word] for word in sentence))


if __name__ == "__main__":
    main()
