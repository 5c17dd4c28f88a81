"""Converts the sampling calls' parameters, each to an array or to one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keysift.backends import Array, Backend, as_integer, is_literal, literals
from keysift.backends.base import row_stride
from keysift.core.dtypes import FLOAT32, FLOAT64, INT32

_SCALARS = (int, float, np.generic, str, type(None))
_OFF = {
    "top_k": 0, "top_p": 1.0, "temperature": 1.0, "min_p": 0.0, "repetition": 1.0, "frequency": 0.0, "presence": 0.0,
}  # fmt: skip
"""What `None` stands for."""
_HUGE = 2**200
"""It is infinite in float32, and still converts to a Python float."""


def rows_in_place(backend: Backend, values: Any, name: str) -> tuple[Array, int, int, int]:
    """Returns the values, and the `stride`, `inner` and `outer_stride` of their rows. It copies only if it must."""
    if isinstance(values, (list, tuple)):
        values = backend.asarray(values, name, FLOAT64)
    if getattr(values, "ndim", 0) > 2 and (strides := backend.strides(values)):
        shape = tuple(values.shape)
        for axis in range(1, len(shape) - 1) if row_stride(shape, strides) is None else ():
            outer = row_stride((*shape[:axis], shape[-1]), (*strides[:axis], strides[-1]))
            if outer is not None and (stride := row_stride(shape[axis:], strides[axis:])) is not None:
                return values, stride, math.prod(shape[axis:-1]), outer
    values, stride = backend.as_rows(values, name)
    return values, stride, 0, 0


def spread(backend: Backend, array: Array | None, batch: tuple[int, ...], trailing: int = 0) -> Array | None:
    """Broadcasts an array that has length 1 along some of the batch's axes, but not all. Others stay as they are."""
    if array is None or array.ndim != len(batch) + trailing:
        return array
    shape = tuple(array.shape)
    leading = shape[: len(batch)]
    if leading == batch or math.prod(leading) == 1 or not broadcasts(leading, batch):
        return array
    return backend.broadcast(array, batch + shape[len(batch) :])


def broadcasts(shape: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    return len(shape) == len(batch) and all([own == 1 or own == length for own, length in zip(shape, batch)])  # noqa: B905, C419


def take_top_k(backend: Backend, value: Any) -> tuple[Array | None, int]:
    """Returns an array of 4 or 8-byte integers, or one number."""
    if isinstance(value, _SCALARS):
        return None, _as_k(value, "top_k")
    if isinstance(value, (list, tuple, range)):
        return backend.asarray(_map_lists(_as_k, value, "top_k"), "top_k", backend.index_dtype), 0
    return widened(backend, backend.asarray(value, "top_k"), "top_k"), 0


def widened(backend: Backend, array: Array, name: str) -> Array:
    """Returns integers in a dtype of 4 or 8 bytes."""
    dtype = backend.dtype(array)
    if not dtype.is_integer:
        raise TypeError(f"{name} must hold integers, got {dtype}")
    return array if dtype.size >= 4 else backend.cast(array, INT32)


def _as_k(value: Any, name: str) -> int:
    number: int = value if type(value) is int else as_integer(_or_off(value, name), name)
    return number if -(2**63) <= number < 2**63 else 0


def _or_off(value: Any, name: str) -> Any:
    return _OFF.get(name) if value is None else value


def _map_lists(convert: Callable[[Any, str], Any], value: Any, name: str, depth: int = 0) -> Any:
    if isinstance(value, (list, tuple, range)):
        literals.require_shallow(depth, name)
        return [_map_lists(convert, item, name, depth + 1) for item in value]
    return convert(value, name)


def floats(backend: Backend, value: Any, name: str) -> tuple[Array | None, float]:
    """Returns a parameter as an array of float32 or float64, or as one number."""
    if type(value) is not float:
        value = _map_lists(_or_off, value, name)
        if not isinstance(value, _SCALARS):
            array = backend.asarray(value, name, FLOAT32 if is_literal(value) else None)
            dtype = backend.dtype(array)
            if not dtype.is_number:
                raise TypeError(f"{name} must hold numbers, got {dtype}")
            return array if dtype is FLOAT32 or dtype is FLOAT64 else backend.cast(array, FLOAT32), 0.0
        if isinstance(value, (bool, np.bool_, str)):
            raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
        value = float(max(-_HUGE, min(value, _HUGE))) if type(value) is int else float(value)  # type: ignore[arg-type]
    if value != value:
        raise ValueError(f"{name} must be a number, got NaN")
    return None, value
