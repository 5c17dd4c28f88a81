"""The numbers that decide only the speed of eviction. Those for the GPU were tuned on an NVIDIA H200."""

from typing import Final

ROWS_PER_QUEUED = 4
"""The queue has room for one in this many rows."""
SHORTEST_QUEUE = 64
SAMPLED_ROWS: Final = 512
"""A refill takes its limit from a sample of this many rows."""
QUEUE_FILL: Final = 0.8
"""It aims to fill this share of the queue's room, which leaves two to three standard errors to spare."""

EVICT_THREADS: Final = 512
"""A block has this many threads, and a grid has at most this many blocks."""
EVICT_BLOCKS_PER_SM: Final = 2
ROWS_PER_BLOCK = 8192
"""A short batch still gets a block for this many rows, up to one for each multiprocessor, so that refills are quick."""
SCAN_AHEAD: Final = 4
"""A thread of a compaction has this many loads in flight."""
LONG_PROBE: Final = 12
"""In a long cluster, a thread tests this many slots at once."""
CHEAP_WINDOW: Final = 1 << 16
"""Checking this many entries of the queue costs less than a second round would."""
MANY_MISSING: Final = 1 << 17
"""With more missing keys than this, a few go first and settle the frequent ones."""
REFILL_COST_PER_ROW: Final = 4
"""A refill costs as much as reading this many young entries for each row, and `REFILL_COST` more."""
REFILL_COST: Final = 1 << 22
SORT_COST: Final = 16
"""Sorting a candidate costs as much as reading this many."""

VICTIMS_AHEAD = 16
"""On the CPU, a row is prefetched this many turns before its use."""
CPU_SORT_BITS = 9
CPU_RESET_GRAIN = 1 << 15
"""A CPU thread is worth starting for this many numbers of new rows."""
