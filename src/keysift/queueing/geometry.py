"""Where everything lies in a queue's two arrays, the header and the storage. `state.cuh` is its twin.

An entry's key and values stay in one record, in a slot of a pool. Only (rank, slot) pairs move, where the rank is
an unsigned integer that compares as the key does. They form one sorted run on each of a few levels. Level 0 is the
largest, and each further one is a fraction of the one before. Every entry is older than those on later levels, so
stable merges keep equal keys in order of arrival, with no counter.

A push writes to the last level, and a level that is out of room is first merged into the one before it. That costs
O(log n) moves an entry, amortised. A pop takes from the runs' heads; a full queue drops from their tails.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from keysift.core.dtypes import UINT32, UINT64, DType, encode
from keysift.core.operation import Layout, Spec, ceil_div

MAX_CHUNK = 16384
"""A batch is sorted and added in chunks of at most this many entries."""
MAX_CAPACITY = 2**32 - 1 - MAX_CHUNK
MAX_LEVELS = 8
FANOUT = 8
SPARE_BYTES = 4 << 20
"""A small fixed queue may use this much for the records of a chunk that it has yet to weed."""

# The header's 32-bit words. All zeros is an empty queue.
SIZE = 0  # Two words.
SLOTS_USED = 2  # Slots from here on were never used. The others that hold no entry are on the free stack.
OVERFLOWED = 3
RUNS = 4  # For each level: which of its two halves holds the run, and the run's begin and end in that half.
HEADER_WORDS = 64  # The second half is for the CUDA kernels' counters.

Leaves = tuple[tuple[tuple[int, ...], DType], ...]
"""The shape and dtype of each of one entry's values."""


class Form(NamedTuple):
    """All that is constant in a queue's state: the options of its operations."""

    capacity: int
    evicts: bool
    """Whether a push may bring more than there is room for."""
    largest: bool
    key_dtype: DType
    leaves: Leaves
    max_chunk: int = MAX_CHUNK


class Geometry:
    """Offsets and sizes in the storage. Fields are the key and then the leaves."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.padding_bits = encode(form.key_dtype.lowest if form.largest else form.key_dtype.highest, form.key_dtype)
        self.rank_dtype = UINT64 if form.key_dtype.size == 8 else UINT32
        self.field_bytes = [form.key_dtype.size, *(Spec(*leaf).nbytes for leaf in form.leaves)]
        self.field_offsets, self.record_bytes = _pack(self.field_bytes)

        spare = SPARE_BYTES // self.record_bytes if form.evicts else 0
        self.chunk = min(form.max_chunk, max(1, form.capacity, spare))
        self.slots = form.capacity + (self.chunk if form.evicts else 0)
        rooms = [max(1, form.capacity)]
        while rooms[-1] >= 4 * form.max_chunk * FANOUT:
            rooms.append(rooms[-1] // FANOUT)
        self.rooms = [*rooms, self.chunk]
        """The most entries on each level. It has two halves of that length, and a merge goes from one to the other."""
        self.starts = list(itertools.accumulate((2 * room for room in self.rooms), initial=0))

        layout = Layout()
        self.ranks_at = layout.add(self.starts[-1] * self.rank_dtype.size)
        self.slots_at = layout.add(self.starts[-1] * 4)
        self.free_at = layout.add(self.slots * 4)
        self.records_at = layout.add(self.slots * self.record_bytes)
        self.words = layout.nbytes // 4

    def copies_from(self, old: Geometry) -> list[tuple[int, int, int]]:
        """(target, source, length) in bytes: the copies that make a smaller queue's header true of this storage."""
        copies = [
            (self.free_at, old.free_at, old.slots * 4),
            (self.records_at, old.records_at, old.slots * old.record_bytes),
        ]
        arrays = (self.ranks_at, old.ranks_at, self.rank_dtype.size), (self.slots_at, old.slots_at, 4)
        for (level, room), half, (target, source, width) in itertools.product(enumerate(old.rooms), (0, 1), arrays):
            target += (self.starts[level] + half * self.rooms[level]) * width
            source += (old.starts[level] + half * room) * width
            copies.append((target, source, room * width))
        return copies


@functools.lru_cache(maxsize=256)
def geometry_of(form: tuple[Any, ...]) -> Geometry:
    return Geometry(Form(*form))


def _pack(sizes: list[int]) -> tuple[list[int], int]:
    """Offsets, and a record's length, that align each field for the widest moves that its size allows."""
    units = [min(16, size & -size) for size in sizes]
    offsets, end = [0] * len(sizes), 0
    for field in sorted(range(len(sizes)), key=lambda field: -units[field]):
        offsets[field], end = end, end + sizes[field]
    return offsets, ceil_div(end, max(units)) * max(units)
