"""Exact, repeatable sampling of tokens with top-k, top-p, min-p and temperature."""

from keysift.sampling.calls import filter_logits, filter_probs, sample, sample_logits

__all__ = ["filter_logits", "filter_probs", "sample", "sample_logits"]
