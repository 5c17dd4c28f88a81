"""Brings every layout of rows to one form on the CPU, an int64 array of their starts and one of their ends."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import BFLOAT16, INT64
from keysift.core.operation import Buffer, ceil_div
from keysift.cpu import pool
from keysift.cpu.jit import helper

Positions = NDArray[np.int64]


def counts_of(buffer: Buffer, limit: int, places: Any = slice(None)) -> Positions:
    """Returns numbers of any dtype as int64. The kernel clamps them; those that int64 cannot hold are clamped here."""
    if buffer.dtype is BFLOAT16:
        numbers = (buffer.bits[places].astype(np.uint32) << 16).view(np.float32)
    else:
        numbers = buffer.view(buffer.dtype.name)[places]
    if buffer.dtype.is_float:
        numbers = np.fmin(np.fmax(numbers.astype(np.float64), 0), limit)
    elif not INT64.holds(buffer.dtype):
        numbers = np.minimum(numbers, np.uint64(limit))
    return np.asarray(numbers, np.int64)


def spans_of(row_ptr: Buffer, rows: Buffer | None, edges: int) -> tuple[Positions, Positions]:
    """Reads no more of `row_ptr` than the wanted rows need. An invalid row is empty."""
    if rows is None:
        bounds = counts_of(row_ptr, edges)
        return bounds[:-1], bounds[1:]
    numbers = rows.numbers.astype(np.int64, copy=False)
    valid = numbers.view(np.uint64) < row_ptr.size - 1
    numbers = numbers * valid
    return counts_of(row_ptr, edges, numbers), counts_of(row_ptr, edges, numbers + valid)


@helper
def span(spans: Any, row: int) -> Any:
    """Returns a row's start and length. Whatever its bounds, it lies among the edges."""
    begins, ends, edges = spans
    begin = min(max(begins[row], 0), edges)
    return begin, min(max(ends[row], begin), edges) - begin


def lengths_of(begins: Positions, ends: Positions, edges: int) -> Positions:
    lengths: Positions = ends.clip(0, edges) - begins.clip(0, edges)
    return lengths.clip(0)


@functools.lru_cache(maxsize=64)
def _one_part(rows: int) -> Positions:
    return np.array([0, rows], np.int64)


def share_out(begins: Positions, ends: Positions, edges: int, width: int, grain: int) -> Positions:
    """Returns the rows at which parts begin and end. No part has much more than its share of rows, or of edges."""
    rows = begins.size
    if rows * (edges + width) < 2 * grain:
        return _one_part(rows)
    if ends.base is begins.base is not None:  # Both are views of `row_ptr`, which is its own running sum.
        first, through = int(begins[0]), ends
    else:
        first, through = 0, lengths_of(begins, ends, edges).cumsum()
    total = min(max(int(through[-1]) - first, 0), rows * edges)
    parts = pool.parts_for(total + rows * width, grain)
    if parts == 1:
        return _one_part(rows)
    by_edges = through.searchsorted([first + total * part // parts for part in range(1, parts)], "right").tolist()
    splits = {0, rows, *by_edges}
    for start, stop in itertools.pairwise(sorted(splits)):
        splits.update(range(start, stop, ceil_div(2 * rows, parts)))
    return np.array(sorted(splits), np.int64)
