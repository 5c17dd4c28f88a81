"""Hash maps, merges, priority queues, top-k and sampling for PyTorch, NumPy and JAX."""

import importlib
from typing import Any

__version__ = "0.1.0"

_FAMILIES = {
    "errors": "FrozenError",
    "hashing": "HashMap Indexer unique Found",
    "merging": "merge merge_by_key Merged",
    "queueing": "PriorityQueue Popped",
    "selection": "segment_topk segment_topk_mask group_topk group_topk_mask topk TopK",
    "sampling": "sample sample_logits filter_probs filter_logits",
}


def __getattr__(name: str) -> Any:
    for family, names in _FAMILIES.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"keysift.{family}"), name)
            return value
    raise AttributeError(f"module 'keysift' has no attribute {name!r}")
