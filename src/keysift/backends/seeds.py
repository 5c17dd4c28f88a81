"""Takes the `seed`, `offset` and `generator` of a random call. Each becomes an array, or else one 64-bit word."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import literals
from keysift.backends.base import Array, Backend
from keysift.backends.checks import as_integer
from keysift.core.dtypes import to_signed


def take_seed(backend: Backend, seed: Any, generator: Any, rows: tuple[int, ...]) -> tuple[Array | None, int]:
    """Takes one seed, or one for each of a shape of `rows`. Without any, it draws one."""
    if seed is None:
        seed, position = backend.draw_seed(generator)
        if type(seed) is int:  # With the position in it, no `offset` of the caller's can lead back to a used one.
            seed = ((seed + position * 0x9E3779B97F4A7C15 + 2**63) & (2**64 - 1)) - 2**63
            if not backend.compiles_scalars:
                return None, seed
    elif generator is not None:
        raise ValueError("seed and generator were both given; pass one of them")
    return _take_words(backend, seed, "seed", rows)


def take_offset(backend: Backend, offset: Any) -> tuple[Array | None, int]:
    return _take_words(backend, offset, "offset", None)


def _take_words(backend: Backend, value: Any, name: str, rows: tuple[int, ...] | None) -> tuple[Array | None, int]:
    if type(value) is int and -(2**63) <= value < 2**63 and not backend.compiles_scalars:
        return None, value
    if isinstance(value, (int, float, np.generic, str, type(None))):
        word = _as_words(value, name)
        # Where scalars cost a compile, a loop over offsets would compile once for each step.
        return (backend.as_seed(word, name, ()), 0) if backend.compiles_scalars else (None, word)
    if isinstance(value, (list, tuple, range)):
        return backend.asarray(_as_words(value, name), name, backend.index_dtype), 0
    return backend.asarray(value, name) if rows is None else backend.as_seed(value, name, tuple(rows)), 0


def _as_words(value: Any, name: str, depth: int = 0) -> Any:
    if isinstance(value, (list, tuple, range)):
        literals.require_shallow(depth, name)
        return [_as_words(item, name, depth + 1) for item in value]
    number = as_integer(value, name)
    if -(2**63) <= number < 2**63:
        return number
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} must fit in 64 bits, got {number}")
    return to_signed(number)
