"""The top-k kernels for the CPU. A score's key is its place in the order: the less, the better.

They avoid branches on the scores, which a processor cannot predict. Indices are unsigned in the inner loops, since
Numba tests signed ones for being negative.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.runtime.jit import helper, kernel
from keysift.runtime.order import ordered

_u: Any = np.uint64
_REGISTER_ROW = 255  # The longest row whose four best are kept in registers.
_COUNTED = 32  # The most keys that are sorted by counting.
_SHORTEST_RUN = 32


@helper
def _best_four(scores: Any, begin: int, length: int, order: Any, places: Any) -> None:
    """For keys of up to 32 bits, each of which fits in one word with its position."""
    first = second = third = fourth = ~_u(0)
    for i in range(_u(length)):
        entry = _u(ordered(scores[_u(begin) + i], order)) << _u(8) | i
        fourth = min(fourth, max(third, entry))
        third = min(third, max(second, entry))
        second = min(second, max(first, entry))
        first = min(first, entry)
    places[0], places[1], places[2], places[3] = first & _u(255), second & _u(255), third & _u(255), fourth & _u(255)


@helper
def _keep_best(keys: Any, places: Any, count: int, k: int, spare: Any) -> Any:
    """Move the `k` best to the front, in the order that they had, and return the worst of them. A quickselect."""
    for i in range(_u(count)):
        spare[i] = keys[i]
    left, ties, random = _u(count), k, _u(count)
    while True:
        random = random * _u(6364136223846793005) + _u(1442695040888963407)
        pivot = spare[(random >> _u(20)) % left]
        below = through = 0
        for i in range(left):
            below += spare[i] < pivot
            through += spare[i] <= pivot
        if ties > through:
            ties -= through
        elif ties > below:
            ties -= below
            break
        else:
            through = -1
        kept = _u(0)
        for i in range(left):
            key = spare[kept] = spare[i]
            kept += _u((key != pivot) & ((key < pivot) == (through < 0)))
        left = kept
    kept = _u(0)
    for i in range(_u(count)):
        key = keys[kept] = keys[i]
        places[kept] = places[i]
        ties -= key == pivot
        kept += _u((key < pivot) | ((key == pivot) & (ties >= 0)))
    return pivot


@helper
def _sort(keys: Any, places: Any, count: int, spare_keys: Any, spare_places: Any) -> None:
    """Put `places` in the stable order of `keys`: short runs by counting, and those by merging."""
    one, size = _u(1), _u(count)
    for start in range(_u(0), size, _u(_COUNTED)):
        stop = min(start + _u(_COUNTED), size)
        for i in range(start, stop):
            key, rank = keys[i], start
            for j in range(start, stop):
                rank += _u((keys[j] < key) | ((keys[j] == key) & (j < i)))
            spare_keys[rank], spare_places[rank] = key, places[i]
    width = _u(_COUNTED)
    while True:
        for i in range(size):
            keys[i], places[i] = spare_keys[i], spare_places[i]
        if width >= size:
            break
        for start in range(_u(0), size, width + width):
            a, middle, stop = start, min(start + width, size), min(start + width + width, size)
            b = middle
            for i in range(start, stop):
                from_b = (b < stop) & ((a >= middle) | (keys[min(b, stop - one)] < keys[a]))
                source = b if from_b else a
                spare_keys[i], spare_places[i] = keys[source], places[source]
                a, b = a + _u(not from_b), b + _u(from_b)
        width += width


@helper
def _shortlist(scores: Any, begin: int, length: int, order: Any, k: int, run: int, scratch: Any) -> Any:
    """List the scores that may win, and count them. They lie in the `k` runs whose own best scores are best."""
    keys, places, spare_keys, spare_places = scratch
    runs = (length + run - 1) // run
    for number in range(runs):
        start = _u(begin + number * run)
        best = ordered(scores[start], order)
        for i in range(_u(min(run, length - number * run))):
            best = min(best, ordered(scores[start + i], order))
        keys[number], spare_places[number] = best, number * run
    last = _keep_best(keys, spare_places, runs, k, spare_keys)
    count = _u(0)
    for number in range(k):
        for i in range(_u(spare_places[number]), _u(min(spare_places[number] + run, length))):
            key = keys[count] = ordered(scores[_u(begin) + i], order)
            places[count] = i
            count += _u(key <= last)
    return np.int64(count)


@helper
def _first_row(part: int, parts: int, bounds: Any, edges: int, row_cost: int) -> int:
    """Shares out rows by their scores and results. It rises with `part` even if `bounds` are unsound."""
    low, high = 0, int(bounds.size) - 1
    origin = min(max(bounds[0], 0), edges)
    target = (max(min(bounds[high], edges), origin) - origin + high * row_cost) * part // parts
    while low < high:
        middle = (low + high) // 2
        if part == parts or (part > 0 and max(min(bounds[middle], edges), 0) - origin + middle * row_cost < target):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def select(
    part: int, parts: int, bounds: Any, scores: Any, order: Any, k: int, row_k: Any, origin: Any, from_row_start: bool,
    head: int, heads: int, padding: Any, values: Any, indices: Any, mask: Any,
) -> None:  # fmt: skip
    """One head's results for a share of the rows. `row_k`, `origin` and the unwanted outputs are empty."""
    row_cost = 4 if mask.size else 4 + k
    row = _first_row(part, parts, bounds, scores.size, row_cost)
    last_row = _first_row(part + 1, parts, bounds, scores.size, row_cost)
    room = 1024
    while row < last_row:
        keys, spare_keys = np.empty(room, scores.dtype), np.empty(room, scores.dtype)
        places, spare_places = np.empty(room, np.int64), np.empty(room, np.int64)
        while row < last_row:
            begin = min(max(bounds[row], 0), scores.size)
            length = min(max(bounds[row + 1], begin), scores.size) - begin
            wanted = min(max(row_k[row] if row_k.size else k, 0), length)
            if wanted <= 4 and length <= _REGISTER_ROW and scores.itemsize <= 4:
                _best_four(scores, begin, length, order, places)
            elif wanted:
                run = 0
                if length >= 2 * _SHORTEST_RUN * wanted:
                    run = _SHORTEST_RUN * (1 + int(np.sqrt(length / wanted)) // _SHORTEST_RUN)
                needed = max(length // run + 1, wanted * run) if run else length
                if needed > room:
                    room = max(needed, 2 * room)
                    break
                count = length
                if run:
                    scratch = keys, places, spare_keys, spare_places
                    count = _shortlist(scores, begin, length, order, wanted, run, scratch)
                else:
                    for i in range(_u(length)):
                        keys[i], places[i] = ordered(scores[_u(begin) + i], order), i
                if count > max(wanted, _COUNTED // 2):
                    _keep_best(keys, places, count, wanted, spare_keys)
                    count = wanted
                if count > wanted or not mask.size:
                    _sort(keys, places, count, spare_keys, spare_places)

            for rank in range(wanted if mask.size else k):
                position = _u(begin + places[_u(rank)]) if rank < wanted else _u(0)
                edge = origin[position] if origin.size else np.int64(position)
                if mask.size:
                    mask[_u(edge * heads + head)] = 1
                else:
                    slot = _u((row * k + rank) * heads + head)
                    values[slot] = scores[position] if rank < wanted else padding
                    indices[slot] = edge - begin * from_row_start if rank < wanted else -1
            row += 1


@kernel
def count_groups(part: int, parts: int, ids: Any, counts: Any) -> None:
    """Each part counts its own range of groups."""
    low, high = counts.size * part // parts, counts.size * (part + 1) // parts
    for group in ids:
        if _u(group - low) < _u(high - low):
            counts[_u(group)] += 1


@kernel
def list_groups(part: int, parts: int, ids: Any, starts: Any, origin: Any) -> None:
    """Each part lists the positions of its own range of groups, in order, and moves `starts` along."""
    low, high = starts.size * part // parts, starts.size * (part + 1) // parts
    for edge in range(ids.size):
        group = ids[edge]
        if _u(group - low) < _u(high - low):
            origin[_u(starts[_u(group)])] = edge
            starts[_u(group)] += 1
