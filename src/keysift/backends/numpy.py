"""NumPy arrays, and all that counts as one."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.backends import columns, literals, remedies
from keysift.backends.base import Array, Backend, row_stride, run_on_host
from keysift.backends.library import Library
from keysift.backends.registry import backend_of
from keysift.backends.torch.hooks import untraced
from keysift.core import dtypes
from keysift.core.dtypes import DType
from keysift.core.operation import Operation

_ALIGNMENT, _ALIGNED_FROM = 64, 1 << 16
"""Smaller outputs than this many bytes stay in the cache, where aligning them costs more than it saves."""
_PLAIN = {np.dtype(name): dtype for name, dtype in dtypes.BY_NAME.items() if dtype is not dtypes.BFLOAT16}
_DATA_OFFSET, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


@functools.cache
def dtype_of(native: np.dtype[Any]) -> DType:
    return dtypes.BY_NAME.get(native.name) or dtypes.opaque(native, native.itemsize)


@functools.cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if isinstance(dtype.native, np.dtype):
        return dtype.native
    if dtype.name not in np.sctypeDict:
        try:
            import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16 and the 8-bit floats)
        except ImportError as error:
            raise TypeError(f"NumPy has no {dtype} by itself: install it with `pip install ml_dtypes`") from error
    return np.dtype(dtype.name)


@untraced
def to_host(value: Any, name: str) -> NDArray[Any]:
    """Returns any library's array as a contiguous, aligned NumPy array in this machine's byte order."""
    array: NDArray[Any] = value if type(value) is np.ndarray else _as_ndarray(value, name)
    if array.dtype.hasobject:
        remedy = remedies.for_object(array.flat[0] if array.size else 0)
        raise TypeError(f"{name} must hold numbers, got Python objects; {remedy}")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _as_ndarray(value: Any, name: str) -> NDArray[Any]:
    backend = backend_of(value, name)
    if backend.library != "numpy":
        if backend.is_traced(value):
            raise TypeError(f"{name} is being traced and has no data, but this call needs it as a NumPy array")
        return backend.to_numpy(backend.plain(value, name))
    if isinstance(value, np.ma.MaskedArray) and _has_masked(value):
        raise TypeError(f"{name} has masked entries, which would be read as data; fill or drop them first")
    if isinstance(value, collections.deque | collections.UserList):
        return literals.to_array(list(value), name, None)
    if (array := columns.read(value, name)) is not None:
        return array
    array = np.asarray(value)
    is_foreign = array.dtype.hasobject and not isinstance(value, np.ndarray)
    if array.ndim == 0 and (is_foreign or not (hasattr(value, "shape") or isinstance(value, complex))):
        raise TypeError(
            f"{name} must be an array, a list or a number, got {type(value).__name__}; {remedies.for_object(value)}"
        )
    return array


def _has_masked(array: Any) -> bool:
    """A structured array's mask has a byte for each field."""
    return bool(np.ascontiguousarray(np.ma.getmask(array)).view(np.uint8).any())


def cast_on_host(array: Any, dtype: DType) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(numpy_dtype(dtype), copy=False)


def address_of(array: NDArray[Any]) -> int:
    """Reads what NumPy's C interface calls `PyArray_DATA`, in a tenth of the time that `array.ctypes.data` takes."""
    return _word_at(id(array) + _DATA_OFFSET).value if type(array) is np.ndarray else array.ctypes.data


class NumpyBackend(Backend):
    library = "numpy"
    device = "cpu"

    @untraced
    def is_ready(self, value: Any) -> bool:
        return (
            type(value) is np.ndarray
            and value.dtype in _PLAIN
            and (flags := value.flags).c_contiguous
            and flags.aligned
        )

    @untraced
    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        if type(value) is np.ndarray and (given := _PLAIN.get(value.dtype)) and (dtype is None or given is dtype):
            flags = value.flags
            if flags.c_contiguous and flags.aligned:
                return value
        return super().asarray(value, name, dtype)

    @untraced
    def as_rows(self, value: Any, name: str) -> tuple[Array, int]:
        if (strides := self.strides(value)) and (stride := row_stride(value.shape, strides)) is not None:
            return value, stride
        return super().as_rows(value, name)

    def strides(self, value: Any) -> Sequence[int] | None:
        if type(value) is np.ndarray and value.flags.aligned and value.dtype.isnative and self.dtype(value).is_number:
            return [step // value.itemsize for step in value.strides]
        return None

    def is_array(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def plain(self, array: Array, name: str) -> Array:
        return array if isinstance(array, np.ndarray) and array.dtype.isnative else self.asarray(array, name)

    def _adopt(self, value: Any, name: str) -> Array:
        return to_host(value, name)

    def dtype(self, array: Array) -> DType:
        return dtype_of(array.dtype)

    def native(self, dtype: DType) -> Any:
        return numpy_dtype(dtype)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        return run_on_host(operation, options, inputs, scalars, self, address_of)

    @untraced
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        raw = np.empty(math.prod(shape) * dtype.size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, numpy_dtype(dtype), raw, -address_of(raw) % _ALIGNMENT)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        if math.prod(shape) * dtype.size >= _ALIGNED_FROM:
            return super().allocator(shape, dtype)
        return functools.partial(np.empty, shape, numpy_dtype(dtype))

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array[...] = value if value or dtype.kind != "o" else np.zeros((), array.dtype)
        return array

    def copy(self, array: Array) -> Array:
        if array.nbytes < _ALIGNED_FROM:
            return np.array(array, order="C")
        copied = self.empty(array.shape, self.dtype(array))
        copied[...] = array
        return copied

    def cast(self, array: Array, dtype: DType) -> Array:
        return cast_on_host(array, dtype)

    def view(self, array: Array, dtype: DType) -> Array:
        return np.asarray(array).view(numpy_dtype(dtype))

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return np.asarray(np.broadcast_to(array, shape), order="C")

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(arrays, axis)

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return np.where(condition, chosen, otherwise)

    def select(self, array: Array, index: Array, axis: int = 0) -> Array:
        return np.take(array, index, axis)

    def put_rows(self, table: Array, rows: Array, values: Array, accumulate: bool) -> Array:
        if accumulate:
            np.add.at(table, rows, values)
        else:
            table[rows] = values
        return table

    def ignoring_overflow(self) -> Any:
        return np.errstate(all="ignore")

    def argsort(self, array: Array) -> Array:
        return np.argsort(array, kind="stable")

    def nonzero(self, flags: Array) -> Array:
        return np.flatnonzero(flags)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        if generator is None:
            generator = np.random
        elif not isinstance(generator, np.random.Generator | np.random.RandomState):
            raise TypeError(f"generator must be a numpy.random.Generator for NumPy input, got {type(generator)}")
        return int.from_bytes(generator.bytes(8), "little", signed=True), 0


BACKEND: Backend = NumpyBackend()


class Numpy(Library):
    name, array_class = "numpy", "ndarray"

    def backend_of(self, value: Any, name: str) -> Backend:
        if type(value) is not np.ndarray and hasattr(type(value), "__cuda_array_interface__"):
            raise TypeError(
                f"{name} must be a NumPy, PyTorch, JAX or CuPy array, got {type(value)}; "
                "`torch.from_dlpack` or `cupy.asarray` shares its memory"
            )
        return BACKEND

    def backend_on(self, device: Any) -> Backend:
        return BACKEND
