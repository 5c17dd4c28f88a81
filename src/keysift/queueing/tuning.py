"""The queue's tuned numbers. They were tuned on an NVIDIA H200."""

from typing import Final

MAX_CHUNK: Final = 16384
"""A batch is sorted and added in chunks of at most this many entries."""
FANOUT = 8
SPARE_BYTES = 4 << 20
"""A small fixed queue may use this much for the records of a chunk whose worst entries it has yet to drop."""

PUSH_THREADS: Final = 640
POP_THREADS: Final = 256
SORT_TILE: Final = 1024
"""A chunk is first sorted in tiles of this many entries."""
NARROW_SLICE: Final = 128
WIDE_SLICE: Final = 256
"""A block ranks a slice of a tile. Narrow ones are quicker, if they leave enough blocks for the flush beside them."""
SEARCHES: Final = 4
"""Each step of a binary search is a wait for memory, so a warp runs this many side by side."""
