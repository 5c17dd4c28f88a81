"""Answer several prompts at once with a small language model, and keysift as its sampler.

Each prompt has its own seed, so its random numbers do not depend on the rest of the batch.
Needs `pip install torch transformers`; the first run downloads the model, about 270 MB.
"""

import argparse
import inspect
import sys

import torch

import keysift as ks

PROMPTS = ["Write one line about the sea.", "What is a hash map?", "Suggest a name for a cat."]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--seeds", type=int, nargs="+", help="one for each prompt; default: 0, 1, 2, ...")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: %(default)s")
    parser.add_argument("--top-k", type=int, default=50, help="0 is off; default: %(default)s")
    parser.add_argument("--top-p", type=float, default=0.9, help="1 is off; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate; default: %(default)s")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    options = parser.parse_args()
    options.seeds = options.seeds or list(range(len(options.prompts)))
    if len(options.seeds) != len(options.prompts):
        parser.error(f"got {len(options.seeds)} seeds for {len(options.prompts)} prompts; give one for each")
    if options.tokens < 1:
        parser.error(f"--tokens must be 1 or more, got {options.tokens}")
    return options


def load(name):
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except ImportError as error:
        sys.exit(f"{error}: install it with `pip install transformers`")
    except (OSError, ValueError) as error:
        sys.exit(f"could not load the model {name}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


@torch.inference_mode()
def generate(model, tokenizer, prompts, seeds, most_tokens, **filters):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    tokens, mask, cache = batch["input_ids"], batch["attention_mask"], None
    seeds = torch.tensor(seeds, device=model.device)
    finished = torch.zeros(len(prompts), dtype=torch.bool, device=model.device)
    # Recent releases of Transformers renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    answers = []
    for step in range(most_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(tokens, attention_mask=mask, position_ids=positions, **{cache_name: cache})
        drawn = ks.sample_logits(output.logits[:, -1], seed=seeds, offset=step, **filters)
        answers.append(drawn.masked_fill(finished, tokenizer.eos_token_id))
        finished |= drawn == tokenizer.eos_token_id
        if finished.all():
            break
        tokens, cache = answers[-1][:, None], output[cache_name]
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
    return tokenizer.batch_decode(torch.stack(answers, 1), skip_special_tokens=True)


def main():
    options = parse_arguments()
    model, tokenizer = load(options.model)
    filters = {"top_k": options.top_k, "top_p": options.top_p, "temperature": options.temperature}
    answers = generate(model, tokenizer, options.prompts, options.seeds, options.tokens, **filters)
    for prompt, seed, answer in zip(options.prompts, options.seeds, answers, strict=True):
        print(f"> {prompt} (seed {seed})\n{answer.strip()}\n")


if __name__ == "__main__":
    main()
