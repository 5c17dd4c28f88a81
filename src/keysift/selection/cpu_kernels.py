"""The top-k kernels for the CPU. A score's key is its place in the order: the less, the better.

They avoid branches on the scores, which a processor cannot predict. Indices are unsigned in the inner loops, since
Numba tests signed ones for being negative.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.intrinsics import bit_cast
from keysift.cpu.jit import helper, parallel
from keysift.cpu.order import ordered

_u: Any = np.uint64
_TWO_TO_THE_52 = _u(0x433 << 52)
_COUNTED = 32  # The most keys that are sorted by counting.
_SHORTEST_RUN = 32
_WINDOW = 1024


@helper
def _row(rows: Any, row: int, edges: int) -> Any:
    """A row's start, its length, how many winners it has, and whether `select_short` does it."""
    bounds, k, row_k, short_row = rows
    begin = min(max(bounds[row], 0), edges)
    length = min(max(bounds[row + 1], begin), edges) - begin
    wanted = min(max(row_k[row] if row_k.size else k, 0), length)
    return _u(begin), _u(length), _u(wanted), wanted <= 4 and length <= short_row


@helper
def _write(out: Any, row: int, scores: Any, begin: Any, places: Any, wanted: Any) -> None:
    """`origin` is empty where scores are in the caller's order, and so are the outputs that are not wanted."""
    values, indices, mask, origin, from_row_start, width, head, heads, padding = out
    slot = _u(row * width * heads + head)
    for rank in range(wanted):
        position = begin + _u(places[rank])
        edge = _u(origin[position]) if origin.size else _u(places[rank]) if from_row_start else position
        if width:
            values[slot], indices[slot] = scores[position], edge
        else:
            mask[edge * _u(heads) + _u(head)] = 1
        slot += _u(heads)
    for _ in range(wanted, _u(width)):
        values[slot], indices[slot] = padding, -1
        slot += _u(heads)


@parallel
def select_short(part: int, parts: int, cuts: Any, rows: Any, scores: Any, order: Any, out: Any, others: Any) -> None:
    """Do the short rows with up to four winners, and set `others[0]` if there are others. Keys have up to 32 bits.

    A key and its position in the window make one float64 from 2^52 up: only floats have a minimum without a branch.
    """
    start = stop = _u(0)
    window, places = np.empty(_WINDOW, np.float64), np.empty(4, np.uint64)
    left_some = False
    for row in range(cuts[part], cuts[part + 1]):
        begin, length, wanted, is_short = _row(rows, row, scores.size)
        if not is_short:
            left_some = True
            continue
        if begin < start or begin + length > stop:
            start, stop = begin, _u(min(np.int64(begin) + window.size, scores.size))
            for i in range(stop - start):
                entry = _TWO_TO_THE_52 | _u(ordered(scores[start + i], order)) << _u(16) | i
                window[i] = bit_cast(entry, np.float64)
        a = b = c = d = np.inf
        for i in range(begin - start, begin - start + length):
            new = window[i]
            d, c, b, a = _median(c, new, d), _median(b, new, c), _median(a, new, b), a if a < new else new
        for rank, best in enumerate((a, b, c, d)):
            places[rank] = (bit_cast(best, np.uint64) & _u(0xFFFF)) + start - begin
        _write(out, row, scores, begin, places, wanted)
    if left_some:
        others[0] = True


@helper
def _median(low: float, new: float, high: float) -> float:
    new = low if low > new else new
    return high if high < new else new


@helper
def _keep_best(keys: Any, places: Any, count: Any, k: Any, spare: Any) -> Any:
    """Move the `k` best to the front, in the order that they had, and return the worst of them. A quickselect."""
    for i in range(count):
        spare[i] = keys[i]
    left, ties, random = count, np.int64(k), count
    while True:
        random = random * _u(6364136223846793005) + _u(1442695040888963407)
        pivot = spare[(random >> _u(20)) % left]
        below = through = 0
        for i in range(left):
            below += spare[i] < pivot
            through += spare[i] <= pivot
        goes_up = ties > through
        if goes_up:
            ties -= through
        elif ties > below:
            ties -= below
            break
        kept = _u(0)
        for i in range(left):
            key = spare[kept] = spare[i]
            kept += _u((key != pivot) & ((key > pivot) == goes_up))
        left = kept
    kept = _u(0)
    for i in range(count):
        key = keys[kept] = keys[i]
        places[kept] = places[i]
        ties -= key == pivot
        kept += _u((key < pivot) | ((key == pivot) & (ties >= 0)))
    return pivot


@helper
def _sort(keys: Any, places: Any, size: Any, spare_keys: Any, spare_places: Any) -> None:
    """Put `places` in the stable order of `keys`: short runs by counting, and those by merging."""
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
                from_b = (b < stop) & ((a >= middle) | (keys[min(b, stop - _u(1))] < keys[a]))
                source = b if from_b else a
                spare_keys[i], spare_places[i] = keys[source], places[source]
                a, b = a + _u(not from_b), b + _u(from_b)
        width += width


@helper
def _summarize(scores: Any, begin: Any, length: Any, order: Any, run: Any, keys: Any, places: Any) -> Any:
    """List the best key and the start of each run of scores, and count the runs."""
    count = _u(0)
    for start in range(_u(0), length, run):
        best = ordered(scores[begin + start], order)
        for i in range(start, min(start + run, length)):
            key = ordered(scores[begin + i], order)
            best = key if key < best else best
        keys[count], places[count] = best, start
        count += _u(1)
    return count


@helper
def _run_for(length: Any, wanted: Any) -> Any:
    """The length of the runs that a row is read in; 0 if it is too short for that."""
    run = _u(_SHORTEST_RUN)
    if not _u(0) < _u(2) * run * wanted <= length:
        return _u(0)
    while _u(2) * run * run * wanted < length:
        run += run
    return run


@parallel
def select_others(part: int, parts: int, cuts: Any, rows: Any, scores: Any, order: Any, out: Any) -> None:
    """Do the rows that `select_short` leaves.

    A long row's k best scores lie in the k runs whose own best scores are best, so only those are read twice.
    """
    room: Any = 0
    for row in range(cuts[part], cuts[part + 1]):
        _, length, wanted, _ = _row(rows, row, scores.size)
        if wanted:
            run = _run_for(length, wanted)
            room = max(room, np.int64(length // run + run * wanted if run else length))
    keys, spare_keys = np.empty(room, scores.dtype), np.empty(room, scores.dtype)
    places, spare_places = np.empty(room, np.uint64), np.empty(room, np.uint64)
    for row in range(cuts[part], cuts[part + 1]):
        begin, length, wanted, is_short = _row(rows, row, scores.size)
        if is_short:
            continue
        count, run = _u(0), _run_for(length, wanted)
        if run:
            runs = _summarize(scores, begin, length, order, run, keys, spare_places)
            worst = _keep_best(keys, spare_places, runs, wanted, spare_keys)
            for number in range(wanted):
                for i in range(spare_places[number], min(spare_places[number] + run, length)):
                    key = keys[count] = ordered(scores[begin + i], order)
                    places[count] = i
                    count += _u(key <= worst)
        elif wanted:
            for i in range(length):
                keys[i], places[i] = ordered(scores[begin + i], order), i
            count = length
        if count > wanted and count > _u(_COUNTED // 2):
            _keep_best(keys, places, count, wanted, spare_keys)
            count = wanted
        if count > wanted or out[0].size:
            _sort(keys, places, count, spare_keys, spare_places)
        _write(out, row, scores, begin, places, wanted)


@parallel
def count_groups(part: int, parts: int, ids: Any, counts: Any) -> None:
    """Each part counts its own range of groups."""
    low, high = counts.size * part // parts, counts.size * (part + 1) // parts
    for group in ids:
        if _u(group - low) < _u(high - low):
            counts[_u(group)] += 1


@parallel
def list_groups(part: int, parts: int, ids: Any, starts: Any, origin: Any) -> None:
    """Each part lists the positions of its own range of groups, in order, and moves `starts` along."""
    low, high = starts.size * part // parts, starts.size * (part + 1) // parts
    for edge in range(ids.size):
        group = ids[edge]
        if _u(group - low) < _u(high - low):
            origin[_u(starts[_u(group)])] = edge
            starts[_u(group)] += 1
