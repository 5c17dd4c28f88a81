"""The LSM tree's sorted runs of (sort key, slot) pairs, for CPU kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.queueing.geometry import RUNS

Runs = tuple[Array, Array, Array, Array]
"""The header, where each level starts, the sort keys and the slots."""

_HALF, _BEGIN, _END = RUNS, RUNS + 1, RUNS + 2
_FEW = 48


@jit.helper
def _room(runs: Runs, level: int) -> int:
    room: int = (runs[1][level + 1] - runs[1][level]) // 2
    return room


@jit.helper
def _span(runs: Runs, level: int) -> tuple[int, int]:
    """Returns where a level's run begins and ends."""
    header = runs[0]
    base = runs[1][level] + header[_HALF + 3 * level] * _room(runs, level)
    return base + header[_BEGIN + 3 * level], base + header[_END + 3 * level]


@jit.helper
def _length(runs: Runs, level: int) -> int:
    begin, end = _span(runs, level)
    length: int = end - begin
    return length


@jit.helper
def sort(sort_keys: Array, slots: Array, count: int, counts: Array) -> int:
    """Radix-sorts the first `count` pairs stably, into either half of the arrays. Returns where they begin."""
    differing, in_order = np.uint64(0), True
    for i in range(1, count):
        differing |= np.uint64(sort_keys[i] ^ sort_keys[0])
        in_order &= sort_keys[i - 1] <= sort_keys[i]
    if in_order:
        return 0
    if count <= _FEW:
        for i in range(1, count):
            sort_key, slot, at = sort_keys[i], slots[i], i
            while at and sort_keys[at - 1] > sort_key:
                sort_keys[at], slots[at] = sort_keys[at - 1], slots[at - 1]
                at -= 1
            sort_keys[at], slots[at] = sort_key, slot
        return 0
    source, target = 0, len(sort_keys) // 2
    for shift in range(0, 64, 8):
        if np.uint8(differing >> shift):
            for digit in range(256):
                counts[digit] = 0
            for i in range(source, source + count):
                counts[np.uint8(sort_keys[i] >> shift)] += 1
            total = target
            for digit in range(256):
                counts[digit], total = total, total + counts[digit]
            for i in range(source, source + count):
                byte = np.uint8(sort_keys[i] >> shift)
                sort_keys[counts[byte]], slots[counts[byte]] = sort_keys[i], slots[i]
                counts[byte] += 1
            source, target = target, source
    return source


@jit.helper
def _absorb(runs: Runs, level: int, new_sort_keys: Array, new_slots: Array) -> None:
    """Merges newer sorted pairs with a level's run, into its other half. Unsigned indices need no wrap-around."""
    header, starts, sort_keys, slots = runs
    begin, end = _span(runs, level)
    half = 1 - header[_HALF + 3 * level]
    old, old_end, one = np.uint64(begin), np.uint64(end), np.uint64(1)
    at = np.uint64(starts[level] + half * _room(runs, level))
    for new in range(len(new_sort_keys) + 1):
        last = new == len(new_sort_keys)
        sort_key = new_sort_keys[new - last]
        while old < old_end and (last or sort_keys[old] <= sort_key):
            sort_keys[at], slots[at] = sort_keys[old], slots[old]
            at, old = at + one, old + one
        if not last:
            sort_keys[at], slots[at] = sort_key, new_slots[new]
            at += one
    header[_HALF + 3 * level], header[_BEGIN + 3 * level] = half, 0
    header[_END + 3 * level] = end - begin + len(new_sort_keys)


@jit.helper
def add(runs: Runs, new_sort_keys: Array, new_slots: Array) -> None:
    """Adds sorted pairs to the last level that can hold them. They are the newest, so it empties later levels."""
    header, starts, sort_keys, slots = runs
    level = len(starts) - 2 if len(new_sort_keys) else -1
    while level >= 0:
        target, newer = level, (new_sort_keys, new_slots)
        if _length(runs, level) + len(new_sort_keys) <= _room(runs, level):
            level = -1
        elif _length(runs, level) == 0:
            level -= 1
            continue
        else:
            target -= 1
            while target and _length(runs, target) + _length(runs, target + 1) > _room(runs, target):
                target -= 1
            begin, end = _span(runs, target + 1)
            newer = sort_keys[begin:end], slots[begin:end]
            header[_BEGIN + 3 * (target + 1)] = header[_END + 3 * (target + 1)]
        _absorb(runs, target, *newer)


@jit.helper
def worst_sort_key(runs: Runs) -> Any:
    """Returns the highest sort key, or 0 if there is none."""
    worst = np.uint64(0)
    for level in range(len(runs[1]) - 1):
        begin, end = _span(runs, level)
        if begin < end:
            worst = max(worst, np.uint64(runs[2][end - 1]))
    return worst


@jit.helper
def drop_worst(runs: Runs) -> int:
    """Removes the worst entry, the newest among equals, and returns its slot."""
    header, starts, sort_keys, slots = runs
    worst, worst_level = -1, 0
    for level in range(len(starts) - 1):
        begin, end = _span(runs, level)
        if begin < end and (worst < 0 or sort_keys[end - 1] >= sort_keys[worst]):
            worst, worst_level = end - 1, level
    header[_END + 3 * worst_level] -= 1
    slot: int = slots[worst]
    return slot


@jit.helper
def take_best(runs: Runs, limit: int, taken: Array, heads: Array, ends: Array, remove: bool) -> int:
    """Lists the slots of the best entries up to `limit`, and counts them. `heads` and `ends` are scratch."""
    header, _, sort_keys, slots = runs
    for level in range(len(heads)):
        heads[level], ends[level] = _span(runs, level)
    count = 0
    while count < len(taken):
        best, second, best_level = limit, limit, -1
        for level in range(len(heads) - 1, -1, -1):
            if heads[level] < ends[level]:
                head = sort_keys[np.uint64(heads[level])]
                second = min(second, max(best, head))
                if head <= best:
                    best, best_level = head, level
        if best_level < 0:
            break
        # The best run goes on while it is ahead of the others.
        first, length = heads[best_level], 1
        most = min(ends[best_level] - first, len(taken) - count)
        taken[np.uint64(count)] = slots[np.uint64(first)]
        while length < most and sort_keys[np.uint64(first + length)] < second:
            taken[np.uint64(count + length)] = slots[np.uint64(first + length)]
            length += 1
        heads[best_level] += length
        count += length
    if remove:
        for level in range(len(heads)):
            header[_BEGIN + 3 * level] = header[_END + 3 * level] - (ends[level] - heads[level])
    return count
