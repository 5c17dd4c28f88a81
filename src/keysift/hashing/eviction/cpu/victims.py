"""Exact LRU and LFU victims from a sorted queue with lazy deletion. This is the twin of victims.cuh.

An entry is a pair of int64, high word first. Young entries wait in order of time until they are idle, and then move
to a binary heap.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import prefetch, trailing_zeros
from keysift.hashing.eviction.layout import MAX_USES
from keysift.hashing.eviction.tuning import CPU_SORT_BITS, QUEUE_FILL, SAMPLED_ROWS, VICTIMS_AHEAD

Array = Any
Entry = tuple[int, int]
CLOCK, REFILLED_AT, LIMIT_HIGH, LIMIT_LOW, CURSOR, LENGTH, COMPLETE, WAITING_BEGIN, WAITING_END, HEAP_SIZE = range(10)
"""These are the words of the header. If `WAITING_END` exceeds the room, some young entries were lost."""
LOW_WORD = 2**32 - 1


class Queue(NamedTuple):
    """Each array but the header has two words for each of its items."""

    header: Array
    usage: Array
    entries: Array
    spare: Array
    waiting: Array
    heap: Array
    by_uses: bool
    min_idle: int


@jit.helper
def _get(pairs: Array, i: int) -> Entry:
    return pairs[np.uint64(2 * i)], pairs[np.uint64(2 * i + 1)]


@jit.helper
def _put(pairs: Array, i: int, pair: Entry) -> None:
    pairs[np.uint64(2 * i)], pairs[np.uint64(2 * i + 1)] = pair


@jit.helper
def _precedes(a: Entry, b: Entry) -> Any:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


@jit.helper
def _pack(uses: int, last_used: int, row: int) -> Entry:
    return uses << 32 | last_used >> 31, (last_used & 0x7FFFFFFF) << 32 | row


@jit.helper
def _entry_of(queue: Queue, row: int) -> Entry:
    last_used, uses = _get(queue.usage, row)
    entry: Entry = _pack(min(uses, MAX_USES) * queue.by_uses, last_used, row)
    return entry


@jit.helper
def _is_idle(queue: Queue, entry: Entry) -> Any:
    return ((entry[0] & LOW_WORD) << 31 | entry[1] >> 32) <= queue.header[CLOCK] - queue.min_idle


@jit.helper
def _add_young(queue: Queue, entry: Entry) -> None:
    if 2 * queue.header[WAITING_END] < len(queue.waiting):
        _put(queue.waiting, queue.header[WAITING_END], entry)
    queue.header[WAITING_END] += 1


@jit.helper
def set_uses(queue: Queue, row: int, uses: int) -> None:
    """Marks a row as used now. The limit is older than the clock, so the uses alone say whether it is young."""
    _put(queue.usage, row, (queue.header[CLOCK], uses))
    if uses < queue.header[LIMIT_HIGH] >> 32:
        _add_young(queue, _pack(uses, queue.header[CLOCK], row))


@jit.helper
def _rise(heap: Array, at: int, entry: Entry) -> None:
    while at and _precedes(entry, _get(heap, (at - 1) >> 1)):
        _put(heap, at, _get(heap, (at - 1) >> 1))
        at = (at - 1) >> 1
    _put(heap, at, entry)


@jit.helper
def _drop_top(heap: Array, size: int) -> None:
    """Leaves `size` entries. The gap sinks to a leaf, from which the last entry rises."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + _precedes(_get(heap, 2 * at + 2), _get(heap, 2 * at + 1))
        _put(heap, at, _get(heap, child))
        at = child
    _rise(heap, at, _get(heap, size))


@jit.kernel
def take(queue: Queue, rows: Array, uses: Array, chosen: int) -> tuple[int, bool]:
    """Fills `rows` with victims from `chosen` on. Returns how far it got, and whether a refill may find more."""
    header, heap = queue.header, queue.heap
    is_fresh = header[REFILLED_AT] == header[CLOCK]  # No young entry is idle then.
    if not is_fresh:
        if 2 * header[WAITING_END] > len(queue.waiting):
            return chosen, True
        for waiting in range(header[WAITING_BEGIN], header[WAITING_END]):
            if not _is_idle(queue, _get(queue.waiting, waiting)):
                break
            _rise(heap, header[HEAP_SIZE], _get(queue.waiting, waiting))
            header[HEAP_SIZE] += 1
            header[WAITING_BEGIN] += 1
    while chosen < len(rows):
        cursor = header[CURSOR]
        if header[HEAP_SIZE] and (cursor == header[LENGTH] or _precedes(_get(heap, 0), _get(queue.entries, cursor))):
            entry = _get(heap, 0)
            header[HEAP_SIZE] -= 1
            _drop_top(heap, header[HEAP_SIZE])
        elif cursor == header[LENGTH]:
            return chosen, not (is_fresh and header[COMPLETE])
        else:
            entry = _get(queue.entries, cursor)
            if not _is_idle(queue, entry):
                break
            header[CURSOR] += 1
            if cursor + VICTIMS_AHEAD < header[LENGTH]:
                prefetch(queue.usage, 2 * (_get(queue.entries, cursor + VICTIMS_AHEAD)[1] & LOW_WORD))
        row = entry[1] & LOW_WORD
        if not _precedes(entry, _entry_of(queue, row)):
            rows[chosen] = row
            set_uses(queue, row, uses[chosen])
            chosen += 1
    return chosen, False


@jit.helper
def _sort(entries: Array, spare: Array, length: int, high_bits: int, low_bits: int, counts: Array) -> None:
    """Sorts stably by the given bits, with an LSD radix sort that skips those in which all entries agree."""
    last_digit = len(counts) - 1
    for word in (1, 0):
        varying: Any = 0
        for i in range(length):
            varying |= entries[2 * i + word] ^ entries[word]
        varying &= low_bits if word else high_bits
        while varying:
            shift = np.int64(trailing_zeros(np.uint64(varying)))
            varying &= ~(last_digit << shift)
            for digit in range(len(counts)):
                counts[digit] = 0
            for i in range(length):
                _put(spare, i, _get(entries, i))
                counts[entries[2 * i + word] >> shift & last_digit] += 1
            start = 0
            for digit in range(len(counts)):
                counts[digit], start = start, start + counts[digit]
            for i in range(length):
                digit = spare[2 * i + word] >> shift & last_digit
                _put(entries, counts[digit], _get(spare, i))
                counts[digit] += 1


def digit_counts() -> Array:
    """Returns the scratch memory of `refill`."""
    return np.empty(1 << CPU_SORT_BITS, np.int64)


@jit.kernel
def refill(queue: Queue, counts: Array) -> None:
    """Scans all rows. Under LFU the queue gets only idle ones, and the others within the limit are young.

    The limit is a quantile of a sample. One that lets in too many rows is followed by another.
    """
    header, entries = queue.header, queue.entries
    rows, room, random = len(queue.usage) // 2, len(entries) // 2, header[CLOCK]
    limit = highest = _pack(MAX_USES * queue.by_uses, header[CLOCK] - 1, LOW_WORD)
    length = room + 1
    while length > room:
        if rows > room:
            sampled = min(SAMPLED_ROWS, room)
            for i in range(sampled):
                random = random * 6364136223846793005 + 1442695040888963407
                entry = _entry_of(queue, (random >> 24 & (2**40 - 1)) % rows)
                is_out = _precedes(limit, entry) or (queue.by_uses and not _is_idle(queue, entry))
                _put(entries, i, limit if is_out else entry)
            _sort(entries, queue.spare, sampled, -1, -1, counts)
            limit = _get(entries, int(QUEUE_FILL * sampled * room / rows))
        length = header[WAITING_END] = 0
        for row in range(rows):
            entry = _entry_of(queue, row)
            within = not _precedes(limit, entry)
            if queue.by_uses and not _is_idle(queue, entry):
                if within:
                    _add_young(queue, entry)
                continue
            if length < room:
                _put(entries, length, entry)
            length += within
    _sort(entries, queue.spare, length, -1, ~LOW_WORD, counts)
    _sort(queue.waiting, queue.spare, min(header[WAITING_END], len(queue.waiting) // 2), LOW_WORD, ~LOW_WORD, counts)
    header[REFILLED_AT], header[COMPLETE] = header[CLOCK], not _precedes(limit, highest)
    header[LIMIT_HIGH], header[LIMIT_LOW] = limit
    header[LENGTH] = length
    header[CURSOR] = header[WAITING_BEGIN] = header[HEAP_SIZE] = 0
