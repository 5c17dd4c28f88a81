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
    parser.add_argument("--repetition", type=float, default=1.1, help="a penalty; 1 is off; default: %(default)s")
    parser.add_argument("--frequency", type=float, default=0.0, help="a penalty for each time that a token was drawn")
    parser.add_argument("--presence", type=float, default=0.0, help="a penalty for having been drawn at all")
    parser.add_argument("--logprobs", type=int, metavar="N", help="list each token's logprob and the N best tokens")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate; default: %(default)s")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    options = parser.parse_args()
    options.seeds = options.seeds or list(range(len(options.prompts)))
    if len(options.seeds) != len(options.prompts):
        parser.error(f"got {len(options.seeds)} seeds for {len(options.prompts)} prompts; give one for each")
    if options.tokens < 1:
        parser.error(f"--tokens must be 1 or more, got {options.tokens}")
    if not options.repetition > 0:
        parser.error(f"--repetition must be above 0, got {options.repetition}")
    if not 0 <= (options.logprobs or 0) <= 1024:
        parser.error(f"--logprobs must be from 0 to 1024, got {options.logprobs}")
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
def generate(model, tokenizer, prompts, seeds, most_tokens, penalties=(), top_logprobs=0, **filters):
    """Returns the answers, and each step's `Sampled`. `penalties` are those for repetition, frequency and presence."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    tokens, mask, cache = batch["input_ids"], batch["attention_mask"], None
    seeds = torch.tensor(seeds, device=model.device)
    finished = torch.zeros(len(prompts), dtype=torch.bool, device=model.device)
    # Recent releases of Transformers renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    counts = torch.zeros(len(prompts), len(tokenizer), dtype=torch.int32, device=model.device)
    in_prompt = counts.scatter_add(1, tokens, mask.int()) > 0
    options = {"penalties": ks.Penalties(counts, in_prompt, *penalties), "top_logprobs": top_logprobs, **filters}
    answers, steps = [], []
    for step in range(most_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(tokens, attention_mask=mask, position_ids=positions, **{cache_name: cache})
        steps.append(ks.sample_logits(output.logits[:, -1, : len(tokenizer)], seed=seeds, offset=step, **options))
        drawn = steps[-1].tokens
        counts[torch.arange(len(drawn)), drawn] += 1
        answers.append(drawn.masked_fill(finished, tokenizer.eos_token_id))
        finished |= drawn == tokenizer.eos_token_id
        if finished.all():
            break
        tokens, cache = answers[-1][:, None], output[cache_name]
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
    return tokenizer.batch_decode(torch.stack(answers, 1), skip_special_tokens=True), steps


def print_logprobs(tokenizer, steps, row):
    for step in steps:
        token, logprob, rank, best, logprobs = (part[row].tolist() for part in step)
        others = [f"{tokenizer.decode([t])!r} {p:.2f}" for t, p in zip(best, logprobs, strict=True) if t >= 0]
        print(f"  {tokenizer.decode([token])!r:16} {logprob:6.2f}  rank {rank:<4} {', '.join(others)}")
        if token == tokenizer.eos_token_id:
            break


def main():
    options = parse_arguments()
    model, tokenizer = load(options.model)
    filters = {"top_k": options.top_k, "top_p": options.top_p, "temperature": options.temperature}
    penalties = options.repetition, options.frequency, options.presence
    answers, steps = generate(
        model, tokenizer, options.prompts, options.seeds, options.tokens, penalties, options.logprobs or 0, **filters
    )
    for row, (prompt, seed, answer) in enumerate(zip(options.prompts, options.seeds, answers, strict=True)):
        print(f"> {prompt} (seed {seed})\n{answer.strip()}\n")
        if options.logprobs is not None:
            print_logprobs(tokenizer, steps, row)


if __name__ == "__main__":
    main()
