"""A backend is an array library on a device. Families handle arrays through one, and never import a library.

All libraries' arrays also share `shape`, `ndim`, `reshape`, slicing, and comparisons of int32 and int64.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from keysift.backends import columns, literals, remedies
from keysift.backends.torch.hooks import untraced
from keysift.core.dtypes import INT64, DType
from keysift.core.operation import Buffer, Operation, Spec

EMPTY_ADDRESS = 4096
"""Stands for an array without elements whose library gives it address 0, which means "absent". It is never read."""

Array: TypeAlias = Any

_MAX_PREPARED = 4096
_prepared: dict[tuple[Any, ...], tuple[Sequence[Any], Sequence[Spec | None]]] = {}
"""Holds the outputs' allocators and all specs, for each set of shapes that `run_on_host` has met."""


class Backend(ABC):
    library: str
    device: Any
    on_gpu = False
    index_dtype = INT64
    compiles_scalars = False
    """Whether each new value of an operation's scalars costs a compile, so that arrays are cheaper."""
    stages_calls = False
    """Whether a surrounding `jit` would stage even a call on concrete arrays, unless `Library.eagerly` stops it."""
    flushes_subnormals = False
    """Whether the library's arithmetic reads subnormal floats as zero."""
    has_own_dtypes = False
    """Whether the library has dtypes that NumPy cannot hold, even with `ml_dtypes`."""

    # Arguments

    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        """Returns an argument as a contiguous array here, converted to `dtype` without loss. It may be `value` itself.

        Only its elements' own alignment is certain.
        """
        if literals.is_literal(value):
            return self._from_literal(literals.to_array(value, name, dtype), name, dtype)
        array = self._adopt(value, name)
        if dtype is None or (given := self.dtype(array)) is dtype:
            return array
        if given.is_float and not dtype.is_float:
            columns.refuse_nulls(value, name, dtype)
        return self._convert(array, name, dtype)

    def _convert(self, array: Array, name: str, dtype: DType | None) -> Array:
        if dtype is None or (given := self.dtype(array)) is dtype:
            return array
        if not dtype.holds(given):
            remedy = remedies.for_dtype(given.native, f"convert it to {dtype} first")
            raise TypeError(f"{name} is {given}, which {dtype} cannot hold without loss; {remedy}")
        return self.cast(array, dtype)

    def is_ready(self, value: Any) -> bool:
        """Returns true only for an array of a known dtype that `asarray` would return as it is.

        Small calls ask this first, to skip their conversions. A backend need not say so of any.
        """
        return False

    def as_rows(self, value: Any, name: str) -> tuple[Array, int]:
        """Works like `asarray`, but leaves evenly spaced rows where they are. Also returns their stride in elements."""
        array = self.asarray(value, name)
        return array, array.shape[-1] if array.ndim else 1

    def strides(self, value: Any) -> Sequence[int] | None:
        """Returns an argument's strides in elements, if `run` may take it where it lies."""
        return None

    def is_array(self, value: Any) -> bool:
        """Returns whether an argument that lives here is an array, and not a list or column that is read as one."""
        return True

    def plain(self, array: Array, name: str) -> Array:
        """Returns the plain array that an argument living here stands for, in any layout. It is not fit for `run`."""
        return array

    def unrounded(self, value: Any, name: str, dtype: DType) -> Any:
        """Returns `value`, but raises if it is an array of integers that `asarray` would round to a float `dtype`."""
        return value

    def as_seed(self, value: Any, name: str, shape: tuple[int, ...]) -> Array:
        """Works like `asarray` on one seed or a `shape` of them, PRNG keys included. The result is only for `run`."""
        return self.asarray(value, name)

    @abstractmethod
    def _adopt(self, value: Any, name: str) -> Array:
        """Returns any library's array as a contiguous one here, in its own dtype."""

    def _from_literal(self, array: NDArray[Any], name: str, dtype: DType | None) -> Array:
        adopted = self._adopt(array, name)
        return adopted if dtype is None else self.cast(adopted, dtype)

    @abstractmethod
    def dtype(self, array: Array) -> DType: ...

    @abstractmethod
    def native(self, dtype: DType) -> Any:
        """Returns the library's own object for a dtype."""

    def spec(self, array: Array) -> Spec:
        return Spec(tuple(array.shape), self.dtype(array))

    # Operations

    @abstractmethod
    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        """Runs an operation on arrays from `asarray`, and return its new outputs. No gradient passes through it.

        `options` is part of the key under which plans are cached; `scalars` (floats and signed 64-bit integers)
        may change from call to call at no cost.
        """

    def update(
        self,
        operation: Operation,
        state: list[Array],
        inputs: Sequence[Array | None] = (),
        options: Any = (),
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        """Runs an operation whose first inputs, `state`, it changes in place.

        A library with immutable arrays replaces the list's entries instead, so keep the list and not its arrays.
        """
        return self.run(operation, (*state, *inputs), options, scalars)

    # New arrays

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns an uninitialised array, aligned to 64 bytes on the CPU and to 256 on a GPU."""

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """Returns a function that makes an output of this form on the host. Only its elements need be aligned."""
        return functools.partial(self.empty, shape, dtype)

    @abstractmethod
    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        """Returns a filled array, aligned as `empty`'s are. It does not wait."""

    @abstractmethod
    def copy(self, array: Array) -> Array: ...

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """Converts by value, without checks. It may return `array` itself."""

    @abstractmethod
    def view(self, array: Array, dtype: DType) -> Array:
        """Returns the same bits as another dtype. If the widths differ, the last axis changes its length."""

    @abstractmethod
    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Returns a contiguous array of the given shape."""

    @abstractmethod
    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array: ...

    @abstractmethod
    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array: ...

    @abstractmethod
    def select(self, array: Array, index: Array, axis: int = 0) -> Array:
        """Returns the slices of `array` at a flat list of valid positions along an axis. Differentiable."""

    @abstractmethod
    def put_rows(self, table: Array, rows: Array, values: Array, accumulate: bool) -> Array:
        """Does `table[rows] = values` for distinct rows, or `+=` for any, in place where arrays can change.

        Returns the table. Differentiable.
        """

    def row_max(self, array: Array) -> Array:
        """Returns the largest entries along the last axis, which stays with length 1."""
        return array.max(-1, keepdims=True)

    def ignoring_overflow(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which arithmetic on this library's arrays gives no warnings."""
        return contextlib.nullcontext()

    @abstractmethod
    def argsort(self, array: Array) -> Array:
        """Returns the stable order of a flat array of signed integers."""

    @abstractmethod
    def nonzero(self, flags: Array) -> Array:
        """Returns the positions at which a flat bool array is true. Waits."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Waits for the device, and returns a host array that may share this one's memory."""

    # Gradients

    def tracks_gradient(self, array: Array) -> bool:
        return False

    def detach(self, array: Array) -> Array:
        return array

    def link_gradient(self, result: Array, source: Array, index: Array, axis: int) -> Array:
        """Returns `result`, made differentiable in `source`, from which an operation took it along an axis (0 or more).

        `index` has the shape of `result`, or of its leading axes up to `axis`; `-1` marks padding.
        """
        return result

    # The caller's circumstances

    def is_traced(self, array: Array) -> bool:
        """Returns whether the array stands for data that a compiler will supply later."""
        return False

    def is_capturing(self) -> bool:
        """Returns whether the current stream is being captured in a CUDA graph."""
        return False

    def is_deterministic(self) -> bool:
        """Returns whether the caller asked for floating-point sums in a fixed order."""
        return False

    @abstractmethod
    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        """Returns a fresh (seed, offset) from a generator or the library's default one.

        The seed is a number, of which 64 bits count; or a 0-d int64 array, where each replay of a graph must draw anew.
        """

    def wait_stream(self, previous: Any, state: Callable[[], Sequence[Array]]) -> Any:
        """Orders the current stream after the one that last used `state()`. Returns the next call's `previous`."""
        return None


@untraced
def run_on_host(
    operation: Operation, options: Any, arrays: Sequence[Array | None], scalars: Sequence[Any], backend: Backend,
    address: Callable[[Array], int],
) -> list[Array]:  # fmt: skip
    """Does the work of `Backend.run` for arrays in host memory."""
    key = [operation, options, backend]
    for array in arrays:
        key += (None,) if array is None else (array.dtype, array.shape)
    if (prepared := _prepared.get(tuple(key))) is None:
        specs = [None if array is None else backend.spec(array) for array in arrays]
        results = operation.results(options, *specs)
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        allocators = [spec and backend.allocator(*spec) for spec in results]
        prepared = _prepared[tuple(key)] = allocators, (*specs, *results)
    outputs = [allocate and allocate() for allocate in prepared[0]]
    pairs = zip((*arrays, *outputs), prepared[1])  # noqa: B905 (`strict` would show in a small call's time)
    operation.cpu(options, *[spec and Buffer(address(array), spec) for array, spec in pairs], *scalars)
    return outputs


def row_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """Returns the elements from one row to the next, if rows are dense, evenly spaced and in rising order."""
    if not shape or 0 in shape or (shape[-1] > 1 and strides[-1] != 1):
        return None
    axes = [(length, stride) for length, stride in zip(shape[:-1], strides[:-1], strict=True) if length > 1]
    if any(outer != length * inner for (_, outer), (length, inner) in itertools.pairwise(axes)):
        return None
    stride = axes[-1][1] if axes else shape[-1]
    return stride if stride >= 0 else None
