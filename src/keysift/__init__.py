"""Hash maps, merges, priority queues, top-k and sampling for PyTorch, NumPy and JAX, on GPU and CPU."""

import importlib as _importlib
import typing as _typing
from types import FunctionType as _FunctionType
from types import ModuleType as _ModuleType

from keysift.backends.torch.loading import allow_in_torch_load as _allow_in_torch_load
from keysift.core.forks import guard_forks as _guard_forks
from keysift.cpu.hooks import compiler_locks as _compiler_locks
from keysift.errors import FormatError, FrozenError
from keysift.errors import refuse_torchscript as _refuse_torchscript
from keysift.hashing import Evicted, Found, HashMap, Indexer, Usage, unique
from keysift.merging import Merged, merge, merge_by_key
from keysift.packing import pack, unpack
from keysift.queueing import Popped, PriorityQueue
from keysift.sampling import (
    Bias,
    Penalties,
    Sampled,
    Verified,
    filter_logits,
    filter_probs,
    sample,
    sample_logits,
    verify_drafts,
)
from keysift.selection import TopK, group_topk, group_topk_mask, segment_sample, segment_topk, segment_topk_mask, topk
from keysift.storage import load, save
from keysift.storage.pickles import rebuild as _rebuild

__version__ = "0.2.0"
__all__ = [
    "Bias",
    "Evicted",
    "FormatError",
    "Found",
    "FrozenError",
    "HashMap",
    "Indexer",
    "Merged",
    "Penalties",
    "Popped",
    "PriorityQueue",
    "Sampled",
    "TopK",
    "Usage",
    "Verified",
    "filter_logits",
    "filter_probs",
    "group_topk",
    "group_topk_mask",
    "load",
    "merge",
    "merge_by_key",
    "pack",
    "sample",
    "sample_logits",
    "save",
    "segment_sample",
    "segment_topk",
    "segment_topk_mask",
    "topk",
    "unique",
    "unpack",
    "verify_drafts",
]

_allow_in_torch_load(_rebuild)
_guard_forks(_compiler_locks)
for _public in map(globals().get, __all__):
    if isinstance(_public, _FunctionType):
        vars(_public)["__prepare_scriptable__"] = _refuse_torchscript

if _typing.TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept every misspelt name.
    from keysift import distributed as distributed
    from keysift import jax as jax
    from keysift import nn as nn
else:

    def __getattr__(name: str) -> _ModuleType:
        """These modules import their library, so they are loaded at first use."""
        if name in ("distributed", "jax", "nn"):
            return _importlib.import_module(f"keysift.{name}")
        raise AttributeError(f"module 'keysift' has no attribute {name!r}")
