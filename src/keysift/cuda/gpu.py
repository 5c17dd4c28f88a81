"""What a CUDA planner may ask of a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

Launch = Callable[..., None]
"""`launch(stream, *arguments)`. Every argument is a signed 64-bit integer: an address, a number or a float's bits.

So each parameter of a kernel is a pointer, an `i64` or a `u64`, or a struct of those, which takes one argument
per field.
"""


def is_empty(grid: int | tuple[int, int]) -> bool:
    return 0 in grid if isinstance(grid, tuple) else grid == 0


class Kernel(ABC):
    @abstractmethod
    def configure(
        self,
        grid: int | tuple[int, int],
        block: int,
        *,
        shared: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
        overlap: bool = False,
    ) -> Launch:
        """Fix the shape of a launch. A grid of no blocks launches nothing.

        `shared` is the bytes of `dynamic_shared`. `cluster` groups blocks along x, and needs `arch >= 90`.
        A `cooperative` grid is resident all at once, as `grid_sync` needs. With `overlap`, the kernel may start
        before the previous one has ended, and must call `await_previous_kernel` before it touches global memory.
        """

    @abstractmethod
    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        """How many blocks of this shape the whole GPU holds at once."""


class Gpu(ABC):
    arch: int
    """The compute capability that kernels are compiled for, such as 90."""
    multiprocessors: int
    max_shared: int
    """The most shared memory that one block may use, in bytes."""
    l2_bytes: int

    @abstractmethod
    def load(self, path: str, *kernels: str) -> tuple[Kernel, ...]:
        """Kernels such as `"scan<f32, 4>"` from a `.cuh` file, named from the package's root; compiled once."""

    @abstractmethod
    def fill(self, stream: int, address: int, byte: int, nbytes: int) -> None:
        """Queue a memset."""

    @abstractmethod
    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        """Queue a copy within the device's memory."""
