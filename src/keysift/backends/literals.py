"""Python numbers and lists, which have no dtype of their own and are taken by value."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.backends import remedies
from keysift.backends.library import LIBRARIES
from keysift.core.dtypes import FLOAT16, FLOAT64, INT64, UINT64, DType, encode, to_signed

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_LISTS = (list, tuple, range)
_LITERALS = (*_NUMBERS, *_LISTS)
MAX_COUNT = 2**40
"""No memory holds an array with an axis this long."""
_MAX_AXES = 64
"""NumPy's limit. Lists that are nested deeper most likely contain themselves."""


def is_literal(value: Any) -> bool:
    return issubclass(type(value), _LITERALS)  # For an array, `isinstance` takes twice as long.


def is_number(value: Any) -> bool:
    return issubclass(type(value), _NUMBERS)


def is_empty_list(value: Any, depth: int = 0) -> bool:
    """Returns whether it is a literal without a number, and so without a dtype."""
    if not isinstance(value, _LISTS) or depth > _MAX_AXES:
        return False
    return not value or all(map(is_empty_list, value, itertools.repeat(depth + 1)))


def shape_of(value: Any) -> tuple[int, ...]:
    """Returns the shape of an array, a number or nested lists, in a way that a compiler can follow."""
    if isinstance(value, (list, tuple, range)):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def scalar_bits(value: Any, dtype: DType, name: str) -> int:
    """Returns the bits of one number in `dtype`, in the form that an operation's scalars take."""
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = value.item() if isinstance(value, np.generic) else value
    if not dtype.is_float:
        require_fit(number, dtype, name)
    return to_signed(encode(number, dtype))


def to_array(value: Any, name: str, dtype: DType | None) -> NDArray[Any]:
    """Returns a literal as an array: exactly in `dtype` if that is bool or an integer; else for the caller to round."""
    if isinstance(value, range) and value[MAX_COUNT:]:
        raise ValueError(f"{name} is a range that is too long for any memory")
    if isinstance(value, _LISTS) and _holds_arrays(value, name):
        value = _with_plain_arrays(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got nested lists of unequal lengths") from error
    if dtype is not None and dtype.kind == "o":
        if isinstance(dtype.native, np.dtype) and dtype.native.kind in "USV" and not np.can_cast(array, dtype.native):
            raise TypeError(f"{name} is {array.dtype}, which {dtype} cannot hold without loss")
        return array
    # NumPy rounds large integers that share a list with floats, or that no single integer type holds.
    # It also reads a masked element as NaN.
    is_doubtful = array.dtype == np.float64 and not (np.abs(array) < 2.0**53).all()
    if array.dtype == object or (is_doubtful and _types_at(value, array.ndim) != {float}):
        array = _exact(value, name, dtype)
    if array.dtype.kind in "USMmc":
        if dtype is None:
            return array
        remedy = remedies.for_dtype(array.dtype, "pass its real part")
        raise TypeError(f"{name} must hold {dtype} numbers, got {array.dtype}; {remedy}")
    if dtype is None or dtype.is_float:
        return array
    if array.dtype.kind == "f" and (fractions := array[array != np.floor(array)]).size:
        require_fit(fractions[0].item(), dtype, name)
    for end in (array.min(), array.max()) if array.size else ():
        require_fit(end.item(), dtype, name)
    return array.astype(dtype.name)


def _types_at(value: Any, depth: int) -> set[type]:
    """Returns the types of the items that lie `depth` lists deep."""
    items: Any = [value]
    for _ in range(depth):
        items = itertools.chain.from_iterable(items)
    return set(map(type, items))


def _holds_arrays(value: Any, name: str) -> bool:
    """Returns whether nested lists hold more than lists and numbers.

    Of the innermost items, only the first is looked at.
    """
    first, depth = value, 0
    while isinstance(first, _LISTS) and first:
        first, depth = first[0], depth + 1
        require_shallow(depth, name)
    if not isinstance(first, _LITERALS):
        return True
    return any(not _types_at(value, level).issubset(_LISTS) for level in range(1, depth))


def _with_plain_arrays(value: Any, name: str, depth: int = 0) -> Any:
    """Sends each array or column in nested lists the way that it would go alone, as NumPy would not."""
    if isinstance(value, list | tuple):
        require_shallow(depth, name)
        return [item if type(item) in _NUMBERS else _with_plain_arrays(item, name, depth + 1) for item in value]
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    return LIBRARIES["numpy"].backend_on("cpu").asarray(value, name)[()]


def require_shallow(depth: int, name: str) -> None:
    if depth > _MAX_AXES:
        raise ValueError(f"{name} contains itself, or is nested more than {_MAX_AXES} deep")


def may_round(array: NDArray[Any], dtype: DType) -> bool:
    """Returns whether some of these numbers lie where a float dtype no longer holds every integer."""
    return bool(((array >= 2**dtype.digits) | (array <= -(2**dtype.digits))).any())


def is_rounded(number: Any, dtype: DType) -> bool:
    """Returns whether it is an integer that a float dtype does not hold."""
    if not isinstance(number, int | np.integer) or not number:
        return False
    magnitude = abs(int(number))
    widest = 16 if dtype is FLOAT16 else 1024 if dtype is FLOAT64 else 128
    return magnitude.bit_length() > widest or (magnitude // (magnitude & -magnitude)).bit_length() > dtype.digits


def as_objects(value: Any, name: str) -> NDArray[Any]:
    """Returns a literal's numbers, unchanged, as an array of Python objects."""
    objects = np.array(_with_plain_arrays(value, name), dtype=object)
    for position, item in enumerate(objects.flat):
        if isinstance(item, np.integer | np.floating | np.bool_):
            objects.flat[position] = item.item()
    return objects


def require_unrounded(value: Any, name: str, dtype: DType) -> None:
    """Refuses a literal with an integer that would change in a float dtype."""
    if may_round(to_array(value, name, FLOAT64), dtype):
        for number in as_objects(value, name).flat:
            if is_rounded(number, dtype):
                raise _would_round(number, name, dtype)


def _would_round(number: int | float, name: str, dtype: DType) -> ValueError:
    return ValueError(
        f"{name} holds the integer {number}, which {dtype} would round; use integers alone, with `mask=` for missing "
        "ones where the call has it, or write it as a float if it may round"
    )


def _exact(value: Any, name: str, dtype: DType | None) -> NDArray[Any]:
    objects = as_objects(value, name)
    for item in objects.flat:
        if not isinstance(item, _NUMBERS):
            raise TypeError(f"{name} must hold numbers, got {type(item).__name__}; {remedies.for_object(item)}")
    numbers = list(objects.flat)
    if dtype.is_float if dtype else any(isinstance(number, float) for number in numbers):
        if any(isinstance(number, int) and abs(number) >= 2**1023 for number in numbers):
            raise ValueError(f"{name} holds an integer that is too large for any dtype")
        for number in () if dtype else numbers:  # Nobody asked for floats, and an integer of 64 bits may be an id.
            if is_rounded(number, FLOAT64) and INT64.lowest <= number <= UINT64.highest:
                raise _would_round(number, name, FLOAT64)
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
