"""The numbers of the packing kernels."""

from typing import Final

THREADS: Final = 256
TILE_BYTES = 8192
"""A block moves all leaves of this much of the words, so that those stay in the cache until they are complete."""
LEAVES_PER_LAUNCH: Final = 16
