"""Python numbers and lists, which have no dtype of their own and are taken by value."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.runtime.dtypes import INT64, UINT64, DType, encode, to_signed

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def is_literal(value: Any) -> bool:
    return isinstance(value, (*_NUMBERS, list, tuple, range))


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def is_empty_list(value: Any) -> bool:
    """Whether it is a literal without a number, and so without a dtype."""
    return isinstance(value, list | tuple | range) and (not value or all(map(is_empty_list, value)))


def scalar_bits(value: Any, dtype: DType, name: str) -> int:
    """The bits of one number in `dtype`, in the form that an operation's scalars take."""
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = value.item() if isinstance(value, np.generic) else value
    if not dtype.is_float:
        require_fit(number, dtype, name)
    return to_signed(encode(number, dtype))


def to_array(value: Any, name: str, dtype: DType | None) -> NDArray[Any]:
    """A literal as an array: exactly in `dtype` if that is bool or an integer; else for the caller to round."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got nested lists of unequal lengths") from error
    if dtype is not None and dtype.kind == "o":
        if isinstance(dtype.native, np.dtype) and dtype.native.kind in "USV" and not np.can_cast(array, dtype.native):
            raise TypeError(f"{name} is {array.dtype}, which {dtype} cannot hold without loss")
        return array
    # NumPy rounds large integers that share a list with floats, or that no single integer type holds.
    if array.dtype == object or (array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any()):
        array = _exact(value, name, dtype)
    if array.dtype.kind in "USMmc":
        if dtype is None:
            return array
        raise TypeError(f"{name} must hold {dtype} numbers, got {array.dtype}")
    if dtype is None or dtype.is_float:
        return array
    if array.dtype.kind == "f" and (fractions := array[array != np.floor(array)]).size:
        require_fit(fractions[0].item(), dtype, name)
    for end in (array.min(), array.max()) if array.size else ():
        require_fit(end.item(), dtype, name)
    return array.astype(dtype.name)


def _exact(value: Any, name: str, dtype: DType | None) -> NDArray[Any]:
    objects = np.asarray(value, dtype=object)
    for item in objects.flat:
        if not isinstance(item, _NUMBERS):
            raise TypeError(f"{name} must hold numbers, got {type(item).__name__}")
    numbers = [item.item() if isinstance(item, np.generic) else item for item in objects.flat]
    if dtype.is_float if dtype else any(isinstance(number, float) for number in numbers):
        if any(isinstance(number, int) and abs(number) >= 2**1023 for number in numbers):
            raise ValueError(f"{name} holds an integer that is too large for any dtype")
        return objects.astype(np.float64)
    if dtype is None:
        dtype = UINT64 if min(numbers) >= 0 and max(numbers) > INT64.highest else INT64
    for number in numbers:
        require_fit(number, dtype, name)
    return np.array([int(number) for number in numbers], dtype.name).reshape(objects.shape)


def require_fit(number: int | float, dtype: DType, name: str) -> None:
    if not (dtype.lowest <= number <= dtype.highest and number == int(number)):
        raise ValueError(
            f"{name} holds {number}, but {dtype} holds only whole numbers from {dtype.lowest} to {dtype.highest}"
        )
