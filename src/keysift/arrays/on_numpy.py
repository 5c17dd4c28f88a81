"""NumPy arrays, and all that counts as one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.arrays.place import Array, Place, row_stride, run_on_host, untraced
from keysift.runtime import dtypes
from keysift.runtime.dtypes import DType
from keysift.runtime.operation import Operation

_ALIGNMENT = 64


@functools.cache
def dtype_of(native: np.dtype[Any]) -> DType:
    return dtypes.BY_NAME.get(native.name) or dtypes.opaque(native, native.itemsize)


@functools.cache
def native_dtype(dtype: DType) -> np.dtype[Any]:
    if isinstance(dtype.native, np.dtype):
        return dtype.native
    if not hasattr(np, dtype.name):
        try:
            import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16 and the 8-bit floats)
        except ImportError as error:
            raise TypeError(f"NumPy has no {dtype} by itself: install it with `pip install ml_dtypes`") from error
    return np.dtype(dtype.name)


@untraced
def to_host(value: Any, name: str) -> NDArray[Any]:
    """Any library's array as a contiguous, aligned NumPy array in this machine's byte order."""
    if type(value) is not np.ndarray:
        from keysift.arrays.locate import place_of

        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise TypeError(f"{name} has masked entries, which would be read as data; fill or drop them first")
        if getattr(value, "hasnans", False) and getattr(value.dtype, "kind", "") in "iub":
            raise ValueError(f"{name} has missing entries, which integers cannot hold; fill or drop them first")
        given, value = value, place_of(value, name).to_numpy(value)
        if value.ndim == 0 and not hasattr(given, "shape") and not isinstance(given, complex):
            raise TypeError(f"{name} must be an array, a list or a number, got {type(given).__name__}")
    array: NDArray[Any] = value
    if array.dtype.hasobject:
        raise TypeError(f"{name} must hold numbers, got Python objects; convert it to a numeric dtype first")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


class NumpyPlace(Place):
    library = "numpy"
    device = "cpu"

    @untraced
    def take_rows(self, value: Any, name: str) -> tuple[Array, int]:
        if type(value) is np.ndarray and value.flags.aligned and value.dtype.isnative and self.dtype(value).is_number:
            stride = row_stride(value.shape, [step // value.itemsize for step in value.strides])
            if stride is not None:
                return value, stride
        return super().take_rows(value, name)

    def _adopt(self, value: Any, name: str) -> Array:
        return to_host(value, name)

    def dtype(self, array: Array) -> DType:
        return dtype_of(array.dtype)

    def native(self, dtype: DType) -> Any:
        return native_dtype(dtype)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        return run_on_host(operation, options, inputs, scalars, self, address_of)

    @untraced
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        raw = np.empty(math.prod(shape) * dtype.size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, native_dtype(dtype), raw, -address_of(raw) % _ALIGNMENT)

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array[...] = value if value or dtype.kind != "o" else np.zeros((), array.dtype)
        return array

    def copy(self, array: Array) -> Array:
        copied = self.empty(array.shape, self.dtype(array))
        copied[...] = array
        return copied

    def cast(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(array).astype(native_dtype(dtype), copy=False)

    def view(self, array: Array, dtype: DType) -> Array:
        return np.asarray(array).view(native_dtype(dtype))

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


PLACE: Place = NumpyPlace()


def place_of(value: Any, name: str) -> Place:
    if hasattr(type(value), "__cuda_array_interface__"):
        raise TypeError(
            f"{name} must be a NumPy, PyTorch or JAX array, got {type(value)}; `torch.from_dlpack` shares its memory"
        )
    return PLACE
