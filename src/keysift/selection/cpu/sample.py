"""`segment_sample` on the CPU, with the same bits as `cuda/floyd.cuh` and `cuda/cdf.cuh`, which describe it."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.core.dtypes import BFLOAT16, INT64
from keysift.core.operation import Buffer
from keysift.cpu import pool
from keysift.cpu.half import as_float32, widen_bfloat16, widen_float16
from keysift.cpu.intrinsics import leading_zeros
from keysift.cpu.jit import helper, parallel
from keysift.cpu.select import keep_least
from keysift.selection.cpu.random import race_key, random_below, stream_of
from keysift.selection.cpu.spans import share_out, span, spans_of
from keysift.selection.ops import SampleOptions, last_position
from keysift.selection.tuning import CPU_DRAW_GRAIN, CPU_FLOYD_ROWS, FLOYD_REGISTER_K

_u: Any = np.uint64


def sample_rows(
    options: SampleOptions, row_ptr: Buffer, rows: Buffer | None, weights: Buffer | None, seeds: Buffer | None,
    offsets: Buffer | None, out: Buffer, seed: int, offset: int,
) -> None:  # fmt: skip
    if out.size == 0:
        return
    edges = last_position(out.dtype) if weights is None else weights.size
    begins, ends = spans_of(row_ptr, rows, edges)
    random = _words(seeds, seed), _words(offsets, offset), bool(seeds and seeds.shape)
    positions = (out.numbers if out.dtype is INT64 else np.empty(out.size, np.int64)).reshape(out.shape)
    job, parts = ((begins, ends, edges), random, options.replace, positions), pool.parts_for(out.size, CPU_DRAW_GRAIN)
    if weights is not None:
        # One of the three arrays holds the weights, so that one kernel serves all dtypes.
        forms = [weights.view(kind, weights.size * (weights.dtype.size == int(kind[1]))) for kind in ("u2", "f4", "f8")]
        splits = share_out(begins, ends, edges, options.k, CPU_DRAW_GRAIN)
        pool.run(_draw_by_weight, splits.size - 1, splits, (*forms, weights.dtype is BFLOAT16), *job)
    elif options.replace or options.k <= FLOYD_REGISTER_K:
        # A vector holds twice as many picks of 32 bits, and AVX2 has a minimum only for those.
        pool.run(_draw_side_by_side, parts, *job, np.empty(0, np.int32 if ends.max() < 2**31 else np.int64))
    else:
        pool.run(_draw_with_set, parts, *job[:2], positions)
        positions.view(np.uint64).sort()  # -1 sorts last.
    if out.dtype is not INT64:
        out.numbers[:] = positions.reshape(-1)


def _words(array: Buffer | None, number: int) -> Any:
    return np.array([number], np.int64) if array is None else array.numbers.astype(np.int64, copy=False)


@parallel
def _draw_side_by_side(part: int, parts: int, spans: Any, random: Any, replace: bool, out: Any, like: Any) -> None:
    """Takes each step of Floyd's algorithm, and of an insertion sort, for many rows at once, in vector instructions."""
    rows, k = out.shape
    picks = np.zeros((0 if replace else k, CPU_FLOYD_ROWS), like.dtype)
    for first in range(rows * part // parts, rows * (part + 1) // parts, CPU_FLOYD_ROWS):
        count = min(CPU_FLOYD_ROWS, rows * (part + 1) // parts - first)
        if not replace:
            _draw_distinct(spans, random, first, count, picks)
        for lane in range(count):
            begin, length = span(spans, first + lane)
            results = out[first + lane]
            if replace and length:
                stream = stream_of(random, first + lane)
                for i in range(k):
                    results[i] = begin + random_below(stream, i, length)
            elif length > k:
                for i in range(k):
                    results[i] = begin + length - k + picks[i, lane]
            else:
                for i in range(k):
                    results[i] = begin + i if i < length else -1


@helper
def _draw_distinct(spans: Any, random: Any, first: int, count: int, picks: Any) -> None:
    """A column of `picks` is a row. Picks count from `length - k`, so that step i's own j is i in every row."""
    k = len(picks)
    for lane in range(count):
        stream, spare = stream_of(random, first + lane), max(span(spans, first + lane)[1] - k, 0)
        for i in range(k):
            picks[i, lane] = random_below(stream, i, spare + i + 1) - spare
    for i in range(k):
        new, own = picks[i], picks.dtype.type(i)
        for step in range(i):
            old = picks[step]
            for lane in range(CPU_FLOYD_ROWS):
                a, b = old[lane], new[lane]
                old[lane], new[lane] = min(a, b), own if a == b else max(a, b)


@parallel
def _draw_with_set(part: int, parts: int, spans: Any, random: Any, out: Any) -> None:
    """Runs Floyd's algorithm with a hash set, and leaves each row unsorted."""
    rows, k = out.shape
    shift = leading_zeros(_u(4 * k))
    taken = np.empty(1 << (64 - np.int64(shift)), np.int64)
    for row in range(rows * part // parts, rows * (part + 1) // parts):
        begin, length = span(spans, row)
        if length <= k:
            for i in range(k):
                out[row, i] = begin + i if i < length else -1
            continue
        stream = stream_of(random, row)
        taken[:] = -1
        for i in range(k):
            pick = random_below(stream, i, length - k + i + 1)
            if not _add(taken, shift, pick):
                pick = length - k + i
                _add(taken, shift, pick)
            out[row, i] = begin + pick


@helper
def _add(taken: Any, shift: Any, pick: int) -> bool:
    slot = np.int64(_u(pick) * _u(0x9E3779B97F4A7C15) >> _u(shift))
    while taken[slot] >= 0:
        if taken[slot] == pick:
            return False
        slot = (slot + 1) & (taken.size - 1)
    taken[slot] = pick
    return True


@helper
def _weight(weights: Any, i: int) -> Any:
    halves, singles, doubles, is_bfloat = weights
    if halves.size:
        bits = np.int64(halves[i])
        return np.float64(as_float32(widen_bfloat16(bits) if is_bfloat else np.int64(widen_float16(bits))))
    return np.float64(singles[i]) if singles.size else doubles[i]


@parallel
def _draw_by_weight(
    part: int, parts: int, splits: Any, weights: Any, spans: Any, random: Any, replace: bool, out: Any
) -> None:
    k, room = out.shape[1], 0
    for row in range(splits[part], splits[part + 1]):
        room = max(room, span(spans, row)[1])
    keys, spare, positions = np.empty(room, np.uint64), np.empty(room, np.uint64), np.empty(room, np.int64)
    for row in range(splits[part], splits[part + 1]):
        (begin, length), stream = span(spans, row), stream_of(random, row)
        count, largest = 0, 0.0
        for i in range(length):
            weight = _weight(weights, begin + i)
            if weight > 0:
                if not replace:
                    keys[count] = race_key(weight, stream, i)
                positions[count], largest = begin + i, max(largest, weight)
                count += 1
        if replace and count:
            scale, total = np.float64(1 << (np.int64(leading_zeros(_u(length))) - 2)), _u(0)
            lift = 2.0**600 if largest < 2.0**-500 else 1.0
            factor = scale / (largest * lift)
            for i in range(count):
                weight = _weight(weights, positions[i])
                mass = scale if weight == largest else weight * lift * factor
                keys[i] = total = total + _u(mass)
            for i in range(k):
                target, low, left = _u(random_below(stream, i, total)), 0, count
                while left:
                    low += (left - left // 2) * (keys[low + left // 2] <= target)
                    left //= 2
                out[row, i] = positions[low]
        else:
            if count > k:
                keep_least(keys, positions, _u(count), _u(k), spare)
            for i in range(k):
                out[row, i] = positions[i] if i < count else -1
