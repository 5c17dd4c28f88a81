"""A plan lists the launches of one operation on one set of shapes, with symbols for what changes between calls.

A planner reads like CUDA host code, but it runs once, and nothing that it asks for happens until the plan is replayed.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple, NoReturn, TypeAlias

from keysift.core.dtypes import to_signed
from keysift.core.operation import Layout, Operation, Spec
from keysift.cuda.gpu import Gpu, Kernel

STREAM, WORKSPACE, FIRST_ARRAY = range(3)
"""A replay's sources are the stream, the workspace, the inputs, the outputs and then the scalars."""


class Symbol:
    """Stands for one of a replay's sources, plus a constant."""

    __slots__ = ("offset", "source")

    def __init__(self, source: int, offset: int = 0) -> None:
        self.source, self.offset = source, offset


class Address(Symbol):
    """An address in device memory. Adding a number moves it by that many bytes."""

    __slots__ = ()

    def __add__(self, nbytes: int) -> Address:
        return Address(self.source, self.offset + nbytes)


class DeviceArray(Address):
    """An input or output as a planner gets it: a symbolic address with a known shape and dtype."""

    __slots__ = ("dtype", "nbytes", "shape", "size")

    def __init__(self, source: int, spec: Spec) -> None:
        self.source, self.offset = source, 0
        self.shape, self.dtype = spec
        self.size = spec.size
        self.nbytes = self.size * self.dtype.size


class Scalar(Symbol):
    """One of an operation's scalars. A planner passes it on, and cannot branch on it."""

    __slots__ = ()

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("a plan serves every value of a scalar, so it cannot read one; make it an option")

    __eq__ = __bool__

    def as_float(self) -> FloatScalar:
        """Declares that callers give a float, which the kernel gets as an `f64`."""
        return FloatScalar(self.source)


class FloatScalar(Scalar):
    __slots__ = ()


Pointer: TypeAlias = Address | None
"""`None` is the null pointer."""
Word: TypeAlias = int | Symbol


class Launch(NamedTuple):
    kernel: Kernel
    arguments: list[Word]
    grid: tuple[int, int]
    block: int
    shared: int
    cluster: int
    cooperative: bool
    pdl: bool
    planes: int = 1
    """The grid's third axis, which only a batch has."""


class Fill(NamedTuple):
    target: Address
    byte: int
    nbytes: int


class Copy(NamedTuple):
    target: Address
    source: Address
    nbytes: int


class Plan:
    def __init__(self, gpu: Gpu, operation: Operation, options: Any, *inputs: Spec | None) -> None:
        self.gpu = gpu
        self.outputs = operation.results(options, *inputs)
        self.steps: list[Launch | Fill | Copy] = []
        self._layout = Layout()
        arrays = [spec and DeviceArray(at, spec) for at, spec in enumerate((*inputs, *self.outputs), FIRST_ARRAY)]
        scalars = [Scalar(FIRST_ARRAY + len(arrays) + number) for number in range(operation.scalars)]
        operation.cuda(self, options, *arrays, *scalars)

    @property
    def workspace(self) -> int:
        """The bytes of scratch memory that a replay needs."""
        return self._layout.nbytes

    def scratch(self, nbytes: int) -> Address:
        """Reserves uninitialised memory for the call, aligned to 256 bytes, right after what was last reserved."""
        return Address(WORKSPACE, self._layout.add(nbytes))

    def launch(
        self, kernel: Kernel, arguments: tuple[Any, ...], grid: int | tuple[int, int], block: int, *, shared: int = 0,
        cluster: int = 1, cooperative: bool = False, pdl: bool = False,
    ) -> None:  # fmt: skip
        """Adds a launch of a kernel on its one argument, a `struct`. A grid of no blocks launches nothing.

        `shared` is the bytes of `dynamic_shared`. `cluster` groups blocks along x, and needs `arch >= 90`.
        A `cooperative` grid is resident all at once, as `grid_sync` needs. With `pdl` (programmatic dependent launch)
        the kernel may start before the previous one ends, and must call `pdl_wait` before it touches global memory.
        """
        words, grid = _flatten(arguments, []), grid if isinstance(grid, tuple) else (grid, 1)
        if kernel.argument_bytes not in (8 * len(words), None):
            raise TypeError(f"{type(arguments).__name__} has {8 * len(words)} bytes, not {kernel.argument_bytes}")
        if 0 not in grid:
            self.steps.append(
                Launch(kernel, words, grid, block, shared, cluster, cooperative, pdl and self.gpu.arch >= 90)
            )

    def fill(self, target: Address, byte: int, nbytes: int) -> None:
        if nbytes:
            self.steps.append(Fill(target, byte, nbytes))

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        if nbytes:
            self.steps.append(Copy(target, source, nbytes))


def float_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def evaluate(word: Word, sources: tuple[Any, ...]) -> int:
    """Returns a word's value in a call with these sources."""
    if isinstance(word, FloatScalar):
        return float_bits(sources[word.source])
    return sources[word.source] + word.offset if isinstance(word, Symbol) else word


def _flatten(fields: tuple[Any, ...], words: list[Word]) -> list[Word]:
    for field in fields:
        if (type(field) is int and field < 2**63) or isinstance(field, Symbol):
            words.append(field)
        elif isinstance(field, tuple):
            _flatten(field, words)
        else:
            words.append(float_bits(field) if isinstance(field, float) else to_signed(field or 0))
    return words
