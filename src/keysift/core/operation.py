"""The one form that every operation has, whichever array library calls it."""

from __future__ import annotations

import ctypes
import importlib
import math
from collections.abc import Callable, Container, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import BY_NAME, DType
from keysift.core.interrupts import atomic

_MEMORY = memoryview((ctypes.c_char * 2**62).from_address(1)).cast("B")
"""Stands for all addresses from 1 on. An offset into it is the quickest way to make an array at an address."""
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_NUMBERS = {dtype: _BITS[2] if dtype.cuda.endswith("f16") else np.dtype(name) for name, dtype in BY_NAME.items()}


class Spec(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Buffer:
    """A row-major array in host memory, as a CPU launcher gets it. It is valid until the launcher returns."""

    __slots__ = ("address", "dtype", "shape", "size")

    def __init__(self, address: int, spec: Spec) -> None:
        self.address = address
        self.shape, self.dtype = spec
        self.size = math.prod(self.shape)

    @property
    def bits(self) -> NDArray[Any]:
        """Returns the elements as flat unsigned integers: one Numba signature serves every dtype of a width."""
        return self.view(_BITS[self.dtype.size], self.size)

    @property
    def numbers(self) -> NDArray[Any]:
        """Returns the elements, flat, in their own type; 16-bit floats, which Numba lacks, as their bits."""
        return self.view(_NUMBERS[self.dtype], self.size)

    def view(self, dtype: Any, count: int | None = None) -> NDArray[Any]:
        """Returns the memory as a flat array of a NumPy dtype: all of it, or `count` elements from its start."""
        if count is None:
            count = self.size * self.dtype.size // np.dtype(dtype).itemsize
        return np.ndarray(count, dtype, _MEMORY, self.address - 1) if count else np.empty(0, dtype)


class Layout:
    """Carves a workspace into aligned parts."""

    def __init__(self) -> None:
        self.nbytes = 0

    def add(self, nbytes: int) -> int:
        """Reserves `nbytes` and returns their offset."""
        offset = self.nbytes
        self.nbytes += ceil_div(nbytes, 256) * 256
        return offset


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Folded(NamedTuple):
    """Says how a batch of calls becomes one call with more rows."""

    options: Any
    shapes: Sequence[tuple[int, ...] | None]
    """Each input has or broadcasts to this shape, and then gets the batch's axis in front. Rows share one of `None`."""
    shareable: Container[int] = ()
    """The inputs at these positions stay as they are if the elements share them."""


class Operation:
    """Three functions of the same `options` (anything constant and hashable) and inputs (`None` where absent).

    - `results(options, *input_specs)` gives the outputs' specs. It may raise for bad shapes and dtypes, and
      runs once per set of shapes. Under a compiler, lengths may be symbolic.
    - `cpu(options, *input_buffers, *output_buffers, *scalars)` does the work on the host.
    - `cuda(plan, options, *input_arrays, *output_arrays, *scalars)` lists the launches that do it on a GPU.

    `cpu` and `cuda` are given as `"module:function"` and imported at first use. `scalars` is their number.

    Every operation can be batched (see batching.py). One whose rows are independent does that fastest with
    `fold(options, *input_specs)`. It returns `None` if a batch is not just more rows. Otherwise it says how.
    """

    named: ClassVar[dict[str, Operation]] = {}

    def __init__(
        self, name: str, results: Callable[..., Sequence[Spec | None]], *, cpu: str, cuda: str, scalars: int = 0,
        fold: Callable[..., Folded | None] | None = None,
    ) -> None:  # fmt: skip
        self.name = name
        self.results = results
        self.scalars = scalars
        self.fold = fold
        self._cpu = cpu
        self._cuda = cuda
        if self.named.setdefault(name, self)._cpu != cpu:
            raise ValueError(f"two operations are named {name}")

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def cpu(self) -> Callable[..., None]:
        return _resolve(self._cpu)

    @property
    def cuda(self) -> Callable[..., None]:
        return _resolve(self._cuda)


@cache
@atomic  # Neither Ctrl-C nor a fork may leave Numba half imported.
def _resolve(path: str) -> Callable[..., None]:
    module, name = path.split(":")
    function: Callable[..., None] = getattr(importlib.import_module(module), name)
    return function
