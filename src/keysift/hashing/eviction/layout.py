"""The layout of an evicting indexer's second array, which holds its clock, its usage and its queue of victims.

A row's **usage** is two 64-bit words: when it was last used, and how often. Readers clip the latter to `MAX_USES`.
An **entry** is a row with its usage at some moment, packed into 126 bits that compare in the order of eviction:
`uses` (zero under LRU), `last_used`, row. Using a row only raises its entry, so an old one is known to be **stale**.

The **queue** is the sorted result of a scan for the lowest entries, up to a **limit**. It serves many calls, which skip
its stale entries (lazy deletion), and it is refilled when it runs out. Under LRU a row that is used goes past the
limit. Under LFU it may not, and it then joins the **young** entries, which are merged with the queue as victims are
chosen. So each row whose entry is within the limit has that entry in the queue or among the young.

The clock and the usage are the contents. The rest is a cache, which is valid when its header is all zeros.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from keysift.core.operation import Layout, ceil_div
from keysift.hashing.eviction.tuning import EVICT_THREADS, ROWS_PER_QUEUED, SHORTEST_QUEUE

MAX_USES: Final = 2**31 - 1
MAX_ROWS = 2**32 - 1
"""An entry holds a row in 32 bits, and the highest number marks a slot that is being erased."""
ENTRY_BYTES: Final = 16
QUEUE_HEADER_BYTES: Final = 256
"""The header begins with the clock, as a 64-bit word."""


class UsageOffsets(NamedTuple):
    """Says where the parts of the array begin, in bytes."""

    usage: int
    queue: int
    spare: int
    young: int
    candidates: int
    flags: int
    end: int


class Policy(NamedTuple):
    by_uses: bool
    """This is true for LFU."""
    min_idle: int
    rows: int

    @property
    def queue_room(self) -> int:
        """The queue holds at most this many entries, and half as many may be young."""
        return max(SHORTEST_QUEUE, ceil_div(self.rows, ROWS_PER_QUEUED))

    @property
    def offsets(self) -> UsageOffsets:
        layout, queue = Layout(), self.queue_room * ENTRY_BYTES
        layout.add(QUEUE_HEADER_BYTES)
        sizes = self.rows * ENTRY_BYTES, queue, queue, self.by_uses * queue // 2, self.by_uses * queue
        usage, queue, spare, young, candidates = map(layout.add, sizes)
        return UsageOffsets(usage, queue, spare, young, candidates, layout.add(flag_bytes(self.rows)), layout.nbytes)


def flag_bytes(length: int) -> int:
    """Returns the scratch memory that a GPU needs to compact this many items."""
    return 4 * (EVICT_THREADS + ceil_div(length, 32))
