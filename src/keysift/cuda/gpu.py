"""What a CUDA planner may ask of a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod


class Kernel(ABC):
    argument_bytes: int | None = None
    """The size of the kernel's one parameter, where it is known."""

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
