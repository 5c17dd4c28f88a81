"""Checks of arguments that several families share."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from keysift.backends import columns, remedies
from keysift.backends.base import Array, Backend
from keysift.backends.literals import MAX_COUNT, is_literal
from keysift.backends.registry import backend_of
from keysift.core.dtypes import BOOL, DType


def as_integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {type(value).__name__} {value!r}")


def as_count(value: Any, name: str, sizes_memory: bool = True) -> int:
    count = value if type(value) is int else as_integer(value, name)
    if count < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    if count > MAX_COUNT and sizes_memory:
        raise ValueError(f"{name} must be at most {MAX_COUNT:,}, as no memory holds more; got {count:,}")
    return count


def as_flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | int) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def as_shape(value: Any, name: str) -> tuple[int, ...]:
    """Reads a tuple of lengths, or one length, as a shape."""
    lengths = value if isinstance(value, tuple | list) else (value,)
    shape = tuple(as_count(length, f"each length in {name}") for length in lengths)
    as_count(math.prod(shape), f"the product of {name}")
    return shape


def require_numbers(dtype: DType, name: str) -> None:
    if not dtype.is_number:
        remedy = remedies.for_dtype(dtype.native)
        raise TypeError(f"{name} must hold integers, float16, bfloat16, float32 or float64, got {dtype}; {remedy}")


def as_mask(backend: Backend, mask: Any, batch: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    given, mask = mask, backend.asarray(mask, "mask", BOOL if is_literal(mask) else None)
    if backend.dtype(mask) is not BOOL:
        columns.refuse_nulls(given, "mask", BOOL)
        raise TypeError(f"mask must be bool, got {backend.dtype(mask)}")
    if tuple(mask.shape) != batch:
        raise ValueError(f"mask must have the batch's shape {batch}, got shape {tuple(mask.shape)}")
    return mask


def wants_check(check: Any, data: Any, name: str) -> bool:
    """Returns whether to read and check `data`, as the caller gave it: `None` checks it only where it is in host
    memory.
    """
    if check is None:
        backend = backend_of(data, name)
        return not (backend.on_gpu or backend.is_traced(data))
    if not as_flag(check, "check"):
        return False
    if backend_of(data, name).is_traced(data):
        raise ValueError(f"check=True must read {name}, which is being traced; pass check=None or False")
    return True
