"""The top-k kernels for the CPU. The best score has the least sort key.

They avoid branches on the scores, which a processor cannot predict. Indices are unsigned in the inner loops, since
Numba tests signed ones for being negative.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.intrinsics import bit_cast
from keysift.cpu.jit import helper, parallel
from keysift.cpu.order import ordered
from keysift.cpu.select import keep_least
from keysift.selection.cpu.sorts import BLOCK, MOST_BITS, enumeration_sort, radix_sort
from keysift.selection.cpu.spans import span
from keysift.selection.tuning import (
    CPU_CHUNKED_SHARE,
    CPU_ENUMERATED,
    CPU_INSERTED,
    CPU_SAMPLED_ROW,
    CPU_SHORTEST_CHUNK,
    CPU_WINDOW,
)

_u: Any = np.uint64
_TWO_TO_THE_52 = _u(0x433 << 52)


@helper
def _row(rows: Any, row: int) -> Any:
    """Returns a row's start, its length, how many winners it has, and whether `select_short` does it."""
    spans, k, row_k, short_row = rows
    begin, length = span(spans, row)
    wanted = min(max(row_k[row] if row_k.size else k, 0), length)
    return _u(begin), _u(length), _u(wanted), wanted <= 4 and length <= short_row


@helper
def _write(out: Any, row: int, scores: Any, begin: Any, positions: Any, wanted: Any) -> None:
    """Writes a row's results. `origin` is empty if scores are in the caller's order, and so are unwanted outputs."""
    values, indices, mask, origin, from_row_start, _, width, head, heads, padding = out
    slot = _u(row * width * heads + head)
    for rank in range(wanted):
        at = begin + _u(positions[rank])
        edge = _u(origin[at]) if origin.size else _u(positions[rank]) if from_row_start else at
        if width:
            values[slot], indices[slot] = scores[at], edge
        else:
            mask[edge * _u(heads) + _u(head)] = 1
        slot += _u(heads)
    for _ in range(wanted, _u(width)):
        values[slot], indices[slot] = padding, -1
        slot += _u(heads)


@parallel
def select_short(part: int, parts: int, splits: Any, rows: Any, scores: Any, order: Any, out: Any, others: Any) -> None:
    """Does the short rows with up to four winners, and sets `others[0]` if there are others. Keys have up to 32 bits.

    A key and its position in the window make one float64 from 2^52 up: only floats have a minimum without a branch.
    """
    start = stop = _u(0)
    window, positions = np.empty(CPU_WINDOW, np.float64), np.empty(4, np.uint64)
    left_some, begins, is_sorted = False, rows[0][0], out[5]
    for row in range(splits[part], splits[part + 1]):
        begin, length, wanted, is_short = _row(rows, row)
        if not is_short:
            left_some = True
            continue
        if begin < start or begin + length > stop:
            start, stop = begin, begin + length
            if begins[min(row + 1, begins.size - 1)] == np.int64(stop):
                stop = _u(min(np.int64(begin) + window.size, scores.size))
            for i in range(stop - start):
                entry = _TWO_TO_THE_52 | _u(ordered(scores[start + i], order)) << _u(16) | i
                window[i] = bit_cast(entry, np.float64)
        a = b = c = d = np.inf
        for i in range(begin - start, begin - start + length):
            new = window[i]
            d, c, b, a = _median(c, new, d), _median(b, new, c), _median(a, new, b), a if a < new else new
        for rank, best in enumerate((a, b, c, d)):
            positions[rank] = (bit_cast(best, np.uint64) & _u(0xFFFF)) + start - begin
        for rank in range(1, 0 if is_sorted or not out[0].size else np.int64(wanted)):
            for i in range(rank, 0, -1):
                x, y = positions[i - 1], positions[i]
                positions[i - 1], positions[i] = min(x, y), max(x, y)
        _write(out, row, scores, begin, positions, wanted)
    if left_some:
        others[0] = True


@helper
def _median(low: float, new: float, high: float) -> float:
    new = low if low > new else new
    return high if high < new else new


@helper
def _chunk_maxima(scores: Any, begin: Any, length: Any, order: Any, chunk: Any, keys: Any, positions: Any) -> Any:
    """Lists the best key and the start of each chunk of scores, and counts the chunks."""
    count = _u(0)
    for start in range(_u(0), length, chunk):
        best = ordered(scores[begin + start], order)
        for i in range(start, min(start + chunk, length)):
            key = ordered(scores[begin + i], order)
            best = key if key < best else best
        keys[count], positions[count] = best, start
        count += _u(1)
    return count


@helper
def _chunk_length(length: Any, wanted: Any) -> Any:
    """Returns the length of the chunks that a row is read in, or 0 if it is too short for that."""
    chunk = _u(CPU_SHORTEST_CHUNK)
    if not _u(0) < _u(CPU_CHUNKED_SHARE) * chunk * wanted <= length:
        return _u(0)
    while _u(2) * chunk * chunk * wanted < length:
        chunk += chunk
    return chunk


@helper
def _sample_bound(scores: Any, begin: Any, length: Any, order: Any, wanted: Any, buffers: Any) -> Any:
    """Returns a key that a few more than `wanted` of the row's keys most likely reach."""
    keys, positions, spare_keys, spare_positions, counts = buffers
    count = _u(2 * np.sqrt(length))
    step, expected = length // count, np.float64(wanted) * count / length
    for i in range(count):
        keys[i] = ordered(scores[begin + i * step + (i * _u(0x9E3779B9) & _u(0xFFFFFFFF)) * step // _u(2**32)], order)
    rank = min(_u(expected + 2 * np.sqrt(expected) + 2), count)
    if count > _u(CPU_ENUMERATED):
        return keep_least(keys, positions, count, rank, spare_keys)
    enumeration_sort(keys, positions, count, spare_keys, spare_positions, counts)
    return spare_keys[rank - _u(1)]


@helper
def _filter(scores: Any, begin: Any, start: Any, stop: Any, order: Any, worst: Any, count: Any, buffers: Any) -> Any:
    """Appends the keys that reach `worst` to the `count` listed ones. A loop of its own makes them, in vectors."""
    keys, positions, window = buffers[:3]
    for first in range(start, stop, _u(CPU_WINDOW)):
        size = min(_u(CPU_WINDOW), stop - first)
        for i in range(size):
            window[i] = ordered(scores[begin + first + i], order)
        for i in range(size):
            key = keys[count] = window[i]
            positions[count] = first + i
            count += _u(key <= worst)
    return count


@helper
def _insert_best(scores: Any, begin: Any, length: Any, order: Any, wanted: Any, keys: Any, positions: Any) -> None:
    """Keeps a few winners in order by an insertion sort. It branches, but few scores beat the last winner."""
    for i in range(length):
        key, at = ordered(scores[begin + i], order), min(i, wanted - _u(1))
        if i < wanted or key < keys[at]:
            while at and key < keys[at - _u(1)]:
                keys[at], positions[at] = keys[at - _u(1)], positions[at - _u(1)]
                at -= _u(1)
            keys[at], positions[at] = key, i


@parallel
def select_others(part: int, parts: int, splits: Any, rows: Any, scores: Any, order: Any, out: Any) -> None:
    """Does the rows that `select_short` leaves.

    A long row's k best scores lie in the k chunks whose own best scores are best, so only those are read twice.
    Where k is too large for that, a sample gives a bound, and the row is read again if too few scores reach it.
    """
    room: Any = BLOCK
    for row in range(splits[part], splits[part + 1]):
        _, length, wanted, _ = _row(rows, row)
        if wanted:
            chunk = _chunk_length(length, wanted)
            room = max(room, BLOCK + np.int64(length // chunk + chunk * wanted if chunk else length))
    keys, spare_keys = np.empty(room, scores.dtype), np.empty(room, scores.dtype)
    positions, spare_positions = np.empty(room, np.uint64), np.empty(room, np.uint64)
    counts, is_sorted = np.empty(1 << MOST_BITS, np.uint64), out[5]
    buffers = keys, positions, spare_keys, spare_positions, counts
    for row in range(splits[part], splits[part + 1]):
        begin, length, wanted, is_short = _row(rows, row)
        if is_short:
            continue
        count, chunk = _u(0), _chunk_length(length, wanted)
        if scores.itemsize == 8 and not chunk and _u(0) < wanted <= _u(CPU_INSERTED if is_sorted else 1):
            _insert_best(scores, begin, length, order, wanted, keys, positions)
            _write(out, row, scores, begin, positions, wanted)
            continue
        if chunk:
            chunks = _chunk_maxima(scores, begin, length, order, chunk, keys, spare_positions)
            worst = keep_least(keys, spare_positions, chunks, wanted, spare_keys)
            for number in range(wanted):
                start = spare_positions[number]
                count = _filter(scores, begin, start, min(start + chunk, length), order, worst, count, buffers)
        elif wanted and length >= _u(CPU_SAMPLED_ROW) and _u(2) * wanted <= length:
            worst = _sample_bound(scores, begin, length, order, wanted, buffers)
            count = _filter(scores, begin, _u(0), length, order, worst, count, buffers)
        if count < wanted:
            for i in range(length):
                keys[i], positions[i] = ordered(scores[begin + i], order), i
            count = length
        if count > wanted and (not is_sorted or count > max(_u(2) * wanted, _u(CPU_ENUMERATED))):
            keep_least(keys, positions, count, wanted, spare_keys)
            count = wanted
        in_spare = is_sorted
        if is_sorted and count > _u(CPU_ENUMERATED):
            in_spare = radix_sort(keys, positions, count, spare_keys, spare_positions, counts, order)
        elif is_sorted:
            enumeration_sort(keys, positions, count, spare_keys, spare_positions, counts)
        _write(out, row, scores, begin, spare_positions if in_spare else positions, wanted)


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
