"""Exact, repeatable sampling of tokens: filters, a server's edits and logprobs, and speculative decoding."""

from keysift.sampling.calls import Sampled, filter_logits, filter_probs, sample, sample_logits
from keysift.sampling.drafts import Verified, verify_drafts
from keysift.sampling.stage import Bias, Penalties

__all__ = [
    "Bias",
    "Penalties",
    "Sampled",
    "Verified",
    "filter_logits",
    "filter_probs",
    "sample",
    "sample_logits",
    "verify_drafts",
]
