"""A mark in a state that says what it is the state of.

All states are int32 arrays, so a library that restores a pytree by its leaves' shapes and dtypes cannot tell a map of
integers from one of floats. The stamp is the last two words of the 256-byte header with which every state begins.
Kernels do not read it. A state without one, as version 0.1.0 made them, is taken on trust.
"""

from __future__ import annotations

import zlib
from typing import Any

import jax
import numpy as np

from keysift.backends import Array
from keysift.backends.jax.backend import in_shard_map, looking_at_once

_START, _END = 62, 64
_MAGIC = int.from_bytes(b"sift", "little")


def digest(layout: Any) -> int:
    return zlib.crc32(repr(layout).encode()) >> 1


def write(leaf: Array, stamp: int) -> Array:
    """Stamps a new or cleared state, whose words are zeros. They lend the stamp their sharding."""
    return jax.lax.dynamic_update_slice(leaf, leaf[_START:_END] | np.array([_MAGIC, stamp], np.int32), (_START,))


def is_foreign(leaf: Any, stamp: int) -> bool:
    """Returns whether a state's first leaf, or a batch of them, is seen to have another stamp. Waits for the device."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    if leaf.dtype != np.int32 or not leaf.ndim or leaf.shape[-1] < _END or in_shard_map():
        return False
    if isinstance(leaf, np.ndarray):
        words = leaf[..., _START:_END]
    elif leaf.is_deleted() or not (shards := leaf.addressable_shards) or shards[0].data.shape[-1] != leaf.shape[-1]:
        return False
    else:
        with looking_at_once():
            words = jax.device_get(jax.lax.slice_in_dim(shards[0].data, _START, _END, axis=-1))
    return bool(((words[..., 0] == _MAGIC) & (words[..., 1] != stamp)).any())
