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
from keysift.cpu.select import ENUMERATED, keep_least, sort_pairs
from keysift.selection.tuning import CPU_SHORTEST_CHUNK, CPU_WINDOW

_u: Any = np.uint64
_TWO_TO_THE_52 = _u(0x433 << 52)


@helper
def _row(rows: Any, row: int, edges: int) -> Any:
    """Returns a row's start, its length, how many winners it has, and whether `select_short` does it."""
    bounds, k, row_k, short_row = rows
    begin = min(max(bounds[row], 0), edges)
    length = min(max(bounds[row + 1], begin), edges) - begin
    wanted = min(max(row_k[row] if row_k.size else k, 0), length)
    return _u(begin), _u(length), _u(wanted), wanted <= 4 and length <= short_row


@helper
def _write(out: Any, row: int, scores: Any, begin: Any, positions: Any, wanted: Any) -> None:
    """Writes a row's results. `origin` is empty if scores are in the caller's order, and so are unwanted outputs."""
    values, indices, mask, origin, from_row_start, width, head, heads, padding = out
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
    left_some = False
    for row in range(splits[part], splits[part + 1]):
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
            positions[rank] = (bit_cast(best, np.uint64) & _u(0xFFFF)) + start - begin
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
    if not _u(0) < _u(2) * chunk * wanted <= length:
        return _u(0)
    while _u(2) * chunk * chunk * wanted < length:
        chunk += chunk
    return chunk


@parallel
def select_others(part: int, parts: int, splits: Any, rows: Any, scores: Any, order: Any, out: Any) -> None:
    """Does the rows that `select_short` leaves.

    A long row's k best scores lie in the k chunks whose own best scores are best, so only those are read twice.
    """
    room: Any = 0
    for row in range(splits[part], splits[part + 1]):
        _, length, wanted, _ = _row(rows, row, scores.size)
        if wanted:
            chunk = _chunk_length(length, wanted)
            room = max(room, np.int64(length // chunk + chunk * wanted if chunk else length))
    keys, spare_keys = np.empty(room, scores.dtype), np.empty(room, scores.dtype)
    positions, spare_positions = np.empty(room, np.uint64), np.empty(room, np.uint64)
    for row in range(splits[part], splits[part + 1]):
        begin, length, wanted, is_short = _row(rows, row, scores.size)
        if is_short:
            continue
        count, chunk = _u(0), _chunk_length(length, wanted)
        if chunk:
            chunks = _chunk_maxima(scores, begin, length, order, chunk, keys, spare_positions)
            worst = keep_least(keys, spare_positions, chunks, wanted, spare_keys)
            for number in range(wanted):
                for i in range(spare_positions[number], min(spare_positions[number] + chunk, length)):
                    key = keys[count] = ordered(scores[begin + i], order)
                    positions[count] = i
                    count += _u(key <= worst)
        elif wanted:
            for i in range(length):
                keys[i], positions[i] = ordered(scores[begin + i], order), i
            count = length
        if count > wanted and count > _u(ENUMERATED // 2):
            keep_least(keys, positions, count, wanted, spare_keys)
            count = wanted
        if count > wanted or out[0].size:
            sort_pairs(keys, positions, count, spare_keys, spare_positions)
        _write(out, row, scores, begin, positions, wanted)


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
