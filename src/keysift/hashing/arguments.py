"""Checks the arguments of a table's calls, and brings them to its backend and dtypes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keysift.backends import Array, Backend, as_shape, is_literal, is_number, literals, require_numbers, scalar_bits
from keysift.core.dtypes import BOOL, FLOAT16, FLOAT32, SIGNED, UINT8, DType
from keysift.hashing.ops import LONGEST_WRITE, batch_shape
from keysift.hashing.table import Source

Shape = tuple[int, ...]
_REDUCTIONS = ("last", "first", "sum", "min", "max")


def as_item_shape(value: Any, name: str) -> Shape:
    if type(value) is tuple and not value:
        return value
    shape = as_shape(value, name)
    if 0 in shape:
        raise ValueError(f"each length in {name} must be 1 or more, got {shape}")
    return shape


def require_storable(dtype: DType, name: str) -> None:
    if dtype is not BOOL:
        require_numbers(dtype, name)


def take_keys(backend: Backend, keys: Any, dtype: DType | None, key_shape: Shape) -> Array:
    """Keys to store, converted without loss."""
    if dtype is not None and dtype.is_float:
        keys = backend.unrounded(keys, "keys", dtype)
    taken = backend.asarray(keys, "keys", dtype)
    if dtype is None:
        dtype = backend.dtype(taken)
        require_storable(dtype, "keys")
    if dtype is BOOL:
        taken = _as_zeros_and_ones(backend, taken)
    if taken is keys or not is_literal(keys):
        return taken
    if dtype.is_float:
        literals.require_unrounded(keys, "keys", dtype)
    return taken.reshape(0, *key_shape) if key_shape and taken.shape == (0,) else taken


def dtype_of_queries(backend: Backend, keys: Any, key_shape: Shape) -> DType:
    """Returns a key dtype in which to look for `keys` while none is settled."""
    try:
        return backend.dtype(take_keys(backend, keys, None, key_shape))
    except ValueError:
        if not is_literal(keys):
            raise
        return FLOAT32  # Any number may be looked for among floats.


def take_queries(backend: Backend, keys: Any, dtype: DType, key_shape: Shape) -> tuple[Array, Array | None]:
    """Keys to look for, and a mask that is false for integers that `dtype` cannot hold, or `None`."""
    if is_literal(keys):
        return _take_literal_queries(backend, keys, dtype, key_shape)
    argument, keys = keys, backend.asarray(keys, "keys")
    given = backend.dtype(keys)
    if given is dtype:
        return _as_zeros_and_ones(backend, keys) if dtype is BOOL else keys, None
    if dtype.holds(given):
        return backend.asarray(keys, "keys", dtype), None
    if not (given.is_integer and dtype.is_integer):
        taken = backend.asarray(argument, "keys", dtype)  # This raises unless the array is weakly typed.
        return taken, _for_whole_keys(_are_exact(keys, dtype), key_shape) if given.is_integer else None
    # An unsigned key that reads as negative is too large for any dtype that does not hold all of its kind.
    signed = SIGNED[given.size]
    numbers = backend.view(keys, signed)
    lowest, highest = max(dtype.lowest, given.lowest), min(dtype.highest, signed.highest)
    fits = (numbers >= lowest) & (numbers <= highest)
    return backend.asarray(backend.cast(numbers, dtype), "keys"), backend.asarray(
        _for_whole_keys(fits, key_shape), "keys"
    )


def _take_literal_queries(backend: Backend, keys: Any, dtype: DType, key_shape: Shape) -> tuple[Array, Array | None]:
    try:
        return take_keys(backend, keys, dtype, key_shape), None
    except ValueError:
        numbers = literals.as_objects(keys, "keys")
        if not all(isinstance(number, (int, float) if dtype.is_float else int) for number in numbers.flat):
            raise
    if dtype.is_float:
        fits = np.array([not literals.is_rounded(number, dtype) for number in numbers.flat]).reshape(numbers.shape)
    else:
        fits = np.asarray((numbers >= dtype.lowest) & (numbers <= dtype.highest), bool)
    held = backend.asarray(np.where(fits, numbers, 0).tolist(), "keys", dtype)
    return held, backend.asarray(_for_whole_keys(fits, key_shape), "keys")


def _as_zeros_and_ones(backend: Backend, flags: Array) -> Array:
    """Tables compare bytes, and a bool array that views other data may hold any of them."""
    return backend.asarray(backend.view(flags, UINT8) != 0, "keys")


def _are_exact(numbers: Array, dtype: DType) -> Array:
    """Returns which signed integers a float dtype holds, from the span between their highest and lowest set bits."""
    magnitude = abs(numbers)
    fits = (magnitude <= 0) | (magnitude >> dtype.digits < magnitude & -magnitude)
    return fits & (numbers < 2**16) & (numbers > -(2**16)) if dtype is FLOAT16 else fits


def _for_whole_keys(fits: Array, key_shape: Shape) -> Array:
    batch_shape(fits.shape, key_shape)
    for _ in key_shape:
        fits = fits.all(-1)
    return fits


def length_of_write(batch: Shape) -> int:
    length = math.prod(batch)
    if length > LONGEST_WRITE:
        raise ValueError(f"keys holds {length} keys, but one write takes at most {LONGEST_WRITE}; split the batch")
    return length


def take_source(backend: Backend, value: Any, name: str, dtype: DType | None) -> Source:
    """Values or a default. A number of a known dtype needs no array."""
    if dtype is not None and is_number(value):
        return None, scalar_bits(value, dtype, name)
    array = backend.asarray(value, name, dtype)
    if dtype is None:
        require_storable(backend.dtype(array), name)
    return array, 0


def value_shape_of(values: Array | None, batch: Shape, known: Shape | None) -> Shape:
    """The shape of one value: the `known` one, which `values` must agree with, or else what `values` implies."""
    if values is None or values.ndim == 0:
        return known or ()
    shape = tuple(values.shape)
    value_shape = shape[len(batch) :] if known is None else known
    if shape != batch + value_shape:
        expected = f"the batch's shape {batch}" + (f" followed by the value shape {known}" if known else "")
        raise ValueError(f"values must be a scalar or have {expected}, got shape {shape}")
    if 0 in value_shape:
        raise ValueError(f"values must hold at least one number for each key, got shape {shape}")
    return value_shape


def check_reduce(reduce: Any, return_won: bool, dtype: DType, value_shape: Shape) -> None:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        kind = ValueError if isinstance(reduce, str) else TypeError
        raise kind(f"reduce must be one of {', '.join(map(repr, _REDUCTIONS))}; got {reduce!r}")
    if reduce == "sum" and dtype is BOOL:
        raise TypeError('reduce="sum" needs numbers, but the values are bool; "max" gives their logical or')
    if return_won and (reduce == "sum" or (reduce in ("min", "max") and value_shape)):
        of = "" if reduce == "sum" else f" of values of shape {value_shape}"
        raise ValueError(f"return_won needs one entry to win, and reduce={reduce!r}{of} has none; leave it out")


def take_default(backend: Backend, default: Any, dtype: DType) -> Source:
    """What a missing key reads as."""
    if default is not None:
        return take_source(backend, default, "default", dtype)
    if dtype.is_float:
        return None, dtype.infinity_bits | dtype.infinity_bits >> 1
    return None, 0 if dtype is BOOL else -1


def take_ids(backend: Backend, ids: Any) -> Array:
    """Integers of any width, in the backend's index dtype; one too large for it comes out negative."""
    if is_literal(ids):
        numbers, fits = _take_literal_queries(backend, ids, backend.index_dtype, ())
    elif (given := backend.dtype(ids := backend.asarray(ids, "ids"))).is_integer:
        numbers, fits = take_queries(backend, ids, backend.index_dtype, ())
    else:
        raise TypeError(f"ids must be integers, got {given}")
    return numbers if fits is None else backend.where(fits, numbers, backend.full((), -1, backend.index_dtype))


def saved_length(backend: Backend, array: Array, name: str, dtype: DType | None, item_shape: Shape) -> int:
    """The entries in a saved array, once it is seen to agree with the saved settings."""
    if backend.dtype(array) is not dtype or array.ndim == 0 or tuple(array.shape[1:]) != item_shape:
        raise ValueError(
            f"the saved {name} should be {dtype} entries of shape {item_shape}, "
            f"got {backend.dtype(array)} of shape {tuple(array.shape)}"
        )
    return int(array.shape[0])
