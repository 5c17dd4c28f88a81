"""The numbers of the packing kernels."""

from typing import Final

THREADS: Final = 256
TILE_BYTES = 8192
"""A block, or a CPU thread, moves all leaves of this much of the words, which stay in the cache until complete."""
LEAVES_PER_LAUNCH: Final = 16
CPU_GRAIN = 1 << 18
"""A CPU thread is worth starting for this many bytes of words."""
