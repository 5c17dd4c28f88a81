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

LONG_PUSH_CHUNKS = 3
"""A push of more chunks than this is sorted whole, by three kernels."""
LARGE_POP_CHUNKS = 32
"""A pop of more entries than this many chunks merges by Merge Path, and not by rank."""
LONGEST_SORT_CHUNKS = 4096
"""A still longer push goes in parts of this many chunks, which bounds its scratch memory."""
SELECT_CHUNKS = 8
"""Sorting fewer chunks than this is quicker than selecting among them first."""
LONG_THREADS: Final = 512
LONG_BLOCKS_PER_SM: Final = 2
LONG_MAX_BLOCKS: Final = 512
LONG_SCRATCH_BYTES: Final = 32 << 10
CPU_BLOCK = 128
"""On the CPU, a full beam skips this many keys at once if none of them beats its worst."""
