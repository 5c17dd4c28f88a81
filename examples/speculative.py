"""Speculative decoding: a small model drafts a few tokens, and a larger one checks them all in one pass.

The text follows the larger model's distribution exactly. To stay short, this keeps no key-value cache.
Needs `pip install torch transformers`; the first run downloads the two models, about 900 MB.
"""

import argparse
import sys

import torch

import keysift as ks


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: %(default)s")
    parser.add_argument("--top-k", type=int, default=50, help="0 is off; default: %(default)s")
    parser.add_argument("--top-p", type=float, default=0.9, help="1 is off; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate; default: %(default)s")
    parser.add_argument("--drafts", type=int, default=3, help="tokens drafted in each step; default: %(default)s")
    parser.add_argument("--model", default="openai-community/gpt2", help="the larger model's name or folder")
    parser.add_argument("--drafter", default="distilbert/distilgpt2", help="a smaller model with the same tokens")
    options = parser.parse_args()
    if options.tokens < 1 or options.drafts < 1 or not options.prompt:
        parser.error("--tokens and --drafts must be 1 or more, and the prompt must not be empty")
    return options


def load(model_name, drafter_name):
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizers = [AutoTokenizer.from_pretrained(name) for name in (model_name, drafter_name)]
        models = [
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (model_name, drafter_name)
        ]
    except ImportError as error:
        sys.exit(f"{error}: install it with `pip install transformers`")
    except (OSError, ValueError) as error:
        sys.exit(f"could not load the models {model_name} and {drafter_name}: {error}")
    if tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        sys.exit(f"{model_name} and {drafter_name} have different tokens; choose a drafter of the same family")
    return *[model.to("cuda" if torch.cuda.is_available() else "cpu") for model in models], tokenizers[0]


@torch.inference_mode()
def generate(model, drafter, tokenizer, prompt, seed, most_tokens, drafts, **filters):
    """Returns the new text, and for each step the number of drafts that were accepted."""
    text = tokenizer(prompt, return_tensors="pt")["input_ids"].to(model.device)
    start, vocab, accepted = text.shape[1], len(tokenizer), []
    while (done := text.shape[1] - start) < most_tokens and tokenizer.eos_token_id not in text[0, start:]:
        chain, distributions = text, []
        for position in range(drafts):
            # The drafter may share the seed and the offsets, since the check uses other random numbers.
            distributions.append(ks.filter_logits(drafter(chain).logits[:, -1, :vocab], **filters))
            draft = ks.sample_logits(distributions[-1], seed=seed, offset=done + position)
            chain = torch.cat([chain, draft[:, None]], 1)
        tokens, lengths = ks.verify_drafts(
            model(chain).logits[:, -drafts - 1 :, :vocab],
            chain[:, -drafts:],
            draft_logits=torch.stack(distributions, 1),
            seed=seed,
            offset=done,
            **filters,
        )
        text = torch.cat([text, tokens[:, : lengths.item()]], 1)
        accepted.append(lengths.item() - 1)
    new_text = tokenizer.decode(text[0, start : start + most_tokens])
    return new_text.split(tokenizer.eos_token)[0], accepted


def main():
    options = parse_arguments()
    models = load(options.model, options.drafter)
    filters = {"top_k": options.top_k, "top_p": options.top_p, "temperature": options.temperature}
    text, accepted = generate(*models, options.prompt, options.seed, options.tokens, options.drafts, **filters)
    drafted = options.drafts * len(accepted)
    print(f"{options.prompt}{text}\n")
    print(f"acceptance rate: {sum(accepted) / drafted:.0%} ({sum(accepted)} of {drafted} drafts)")
    print(f"tokens for each pass of the larger model: {1 + sum(accepted) / len(accepted):.2f}")


if __name__ == "__main__":
    main()
