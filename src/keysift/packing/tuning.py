"""The numbers of the packing kernels. Those for the GPU were tuned on an NVIDIA H200."""

from typing import Final

THREADS: Final = 128
TILE_WORDS: Final = 2048
BLOCKS_PER_SM = 8
"""Tiles are shorter where a multiprocessor would otherwise get fewer than this many."""
LOADS: Final = 8
"""A thread has this many loads in flight."""
LEAVES_PER_LAUNCH: Final = 16
CPU_TILE_BYTES = 8192
"""A CPU thread moves all leaves of this much of the words, which stay in the cache until they are complete."""
CPU_GRAIN = 1 << 18
"""A CPU thread is worth starting for this many bytes of words."""
