"""Hash maps, merges, priority queues, top-k and sampling for PyTorch, NumPy and JAX, on GPU and CPU."""

import importlib
from typing import Any

from keysift.errors import FormatError, FrozenError
from keysift.storage import load, save
from keysift.storage.pickles import allow_in_torch_load as _allow_in_torch_load

__version__ = "0.1.0"
__all__ = ["FormatError", "FrozenError", "load", "save"]

_allow_in_torch_load()

_FAMILIES = {
    "hashing": "HashMap Indexer unique Found",
    "merging": "merge merge_by_key Merged",
    "queueing": "PriorityQueue Popped",
    "selection": "segment_topk segment_topk_mask group_topk group_topk_mask topk TopK",
    "sampling": "sample sample_logits filter_probs filter_logits",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "jax"):
        return importlib.import_module(f"keysift.{name}")
    for family, names in _FAMILIES.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"keysift.{family}"), name)
            return value
    raise AttributeError(f"module 'keysift' has no attribute {name!r}")
