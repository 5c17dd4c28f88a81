"""Lays out a queue, which is an LSM tree, in two arrays: the header and the storage.

An entry's key and values stay in one record, in a slot of a pool. Only (sort key, slot) pairs move, where the sort key
is an unsigned integer that compares as the key does. They form one sorted run on each of a few levels. Level 0 is the
largest, and each further one is a fraction of the one before. Every entry is older than those on later levels, so
stable merges keep equal keys in order of arrival, with no counter.

A push writes to the last level, and a level that is out of room is first merged into the one before it. That costs
O(log n) moves an entry, amortised. A pop takes from the runs' heads; a full queue drops from their tails.
"""

from __future__ import annotations

import functools
import itertools
from typing import Final, NamedTuple

from keysift.core.dtypes import UINT32, UINT64, DType, encode
from keysift.core.operation import Layout, Spec, ceil_div
from keysift.queueing.tuning import FANOUT, MAX_CHUNK, SPARE_BYTES

MAX_CAPACITY = 2**32 - 1 - MAX_CHUNK
MAX_LEVELS: Final = 8

# These are the header's 32-bit words. All zeros is an empty queue.
SIZE: Final = 0  # It takes two words.
SLOTS_USED: Final = 2  # Slots from here on were never used. The others that hold no entry are on the free stack.
OVERFLOWED: Final = 3
RUNS: Final = 4  # Three words for each level say which of its halves holds the run, and where that begins and ends.
HEADER_WORDS: Final = 64  # The second half is for the CUDA kernels' counters.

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
    key_shape: tuple[int, ...] = ()
    """It is `(2,)` for pairs, and otherwise empty."""
    max_chunk: int = MAX_CHUNK

    @property
    def fields(self) -> Leaves:
        """The shape and dtype of a key, and then of each leaf."""
        return (self.key_shape, self.key_dtype), *self.leaves


class Geometry:
    """Offsets and sizes in the storage. Fields are the key and then the leaves."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.padding_bits = encode(form.key_dtype.lowest if form.largest else form.key_dtype.highest, form.key_dtype)
        self.field_bytes = [Spec(*field).nbytes for field in form.fields]
        self.sort_key_dtype = UINT64 if self.field_bytes[0] == 8 else UINT32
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
        self.sort_keys_at = layout.add(self.starts[-1] * self.sort_key_dtype.size)
        self.slots_at = layout.add(self.starts[-1] * 4)
        self.free_at = layout.add(self.slots * 4)
        self.records_at = layout.add(self.slots * self.record_bytes)
        self.words = layout.nbytes // 4

    def copies_from(self, old: Geometry) -> list[tuple[int, int, int]]:
        """Returns the copies, as (target, source, bytes), that bring a smaller queue's entries into this storage."""
        copies = [
            (self.free_at, old.free_at, old.slots * 4),
            (self.records_at, old.records_at, old.slots * old.record_bytes),
        ]
        arrays = (self.sort_keys_at, old.sort_keys_at, self.sort_key_dtype.size), (self.slots_at, old.slots_at, 4)
        for (level, room), half, (target, source, width) in itertools.product(enumerate(old.rooms), (0, 1), arrays):
            target += (self.starts[level] + half * self.rooms[level]) * width
            source += (old.starts[level] + half * room) * width
            copies.append((target, source, room * width))
        return copies


@functools.lru_cache(maxsize=256)
def geometry_of(form: Form) -> Geometry:
    return Geometry(form)


def _pack(sizes: list[int]) -> tuple[list[int], int]:
    """Returns offsets, and a record's length, that align each field for the widest moves that its size allows."""
    units = [min(16, size & -size) for size in sizes]
    offsets, end = [0] * len(sizes), 0
    for field in sorted(range(len(sizes)), key=lambda field: -units[field]):
        offsets[field], end = end, end + sizes[field]
    return offsets, ceil_div(end, max(units)) * max(units)
