"""Launches top-k on the CPU. Every input is brought to one form, so that few kernels are compiled."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import BFLOAT16, INT64
from keysift.core.operation import Buffer, ceil_div
from keysift.cpu import pool
from keysift.cpu.order import order_of
from keysift.selection.cpu import kernels
from keysift.selection.ops import Options, padding_bits
from keysift.selection.tuning import CPU_GRAIN, CPU_GROUPING_PARTS, CPU_SHORT_ROW

_NONE = np.empty(0, np.int64)


def select_rows(
    options: Options, row_ptr: Buffer | None, scores: Buffer, row_k: Buffer | None, out: Buffer, indices: Buffer | None
) -> None:
    if out.size == 0:
        return
    if row_ptr is None:
        bounds = np.arange(math.prod(scores.shape[:-1]) + 1) * scores.shape[-1]
        table = scores.bits.reshape(-1, 1)
    else:
        bounds = _counts(row_ptr, scores.shape[0])
        table = _table(scores)
    _select(options, bounds, table, _NONE, row_ptr is None, scores, row_k, out, indices)


def select_groups(
    options: Options, groups: Buffer, scores: Buffer, row_k: Buffer | None, out: Buffer, indices: Buffer | None
) -> None:
    if out.size == 0:
        return
    ids, table = groups.numbers.astype(np.int64, copy=False), _table(scores)
    parts = min(pool.parts_for(ids.size, CPU_GRAIN), CPU_GROUPING_PARTS)
    bounds = np.zeros(options.num_groups + 1, np.int64)
    pool.run(kernels.count_groups, parts, ids, bounds[1:])
    np.cumsum(bounds, out=bounds)
    origin = np.empty(bounds[-1], np.int64)
    pool.run(kernels.list_groups, parts, ids, bounds[:-1].copy(), origin)
    _select(options, bounds, table.take(origin, 0), origin, False, scores, row_k, out, indices)


def _table(scores: Buffer) -> NDArray[Any]:
    return scores.bits.reshape(scores.shape[0], math.prod(scores.shape[1:]))


def _counts(buffer: Buffer, limit: int) -> NDArray[np.int64]:
    """Returns numbers of any dtype as int64. The kernel clamps them; those that int64 cannot hold are clamped here."""
    if buffer.dtype is BFLOAT16:
        numbers = (buffer.bits.astype(np.uint32) << 16).view(np.float32)
    else:
        numbers = buffer.view(buffer.dtype.name)
    if buffer.dtype.is_float:
        numbers = np.fmin(np.fmax(numbers.astype(np.float64), 0), limit)
    elif not INT64.holds(buffer.dtype):
        numbers = np.minimum(numbers, np.uint64(limit))
    return numbers.astype(np.int64, copy=False)


def _select(
    options: Options, bounds: NDArray[np.int64], table: NDArray[Any], origin: NDArray[np.int64], from_row_start: bool,
    scores: Buffer, row_k: Buffer | None, out: Buffer, indices: Buffer | None,
) -> None:  # fmt: skip
    """Selects from `table`, which has the shape `[edges, heads]` and holds the rows one after another."""
    k, largest = options.k, options.largest
    edges, heads = table.shape
    if indices is None:
        width, mask, values, positions = 0, out.bits, np.empty(0, table.dtype), _NONE
        mask[:] = 0
    else:
        width, mask, values = k, np.empty(0, np.uint8), out.bits
        positions = indices.numbers if indices.dtype is INT64 else np.empty(indices.size, np.int64)
    # With -1 no row is short, which leaves one kernel to compile where the other would have little to do.
    short_row = CPU_SHORT_ROW if table.itemsize <= 4 and k <= 4 else -1
    rows = bounds, min(k, edges), _NONE if row_k is None else _counts(row_k, edges), short_row
    order, padding = order_of(scores.dtype, largest), table.dtype.type(padding_bits(scores.dtype, largest))
    splits = np.array(_share_out(bounds, pool.parts_for(edges + values.size // heads, CPU_GRAIN)), np.int64)
    for head in range(heads):
        results = values, positions, mask, origin, from_row_start, width, head, heads, padding
        job = len(splits) - 1, splits, rows, np.ascontiguousarray(table[:, head]), order, results
        others = np.array([short_row < 0])
        if short_row >= 0:
            pool.run(kernels.select_short, *job, others)
        if others[0]:
            pool.run(kernels.select_others, *job)
    if indices is not None and indices.dtype is not INT64:
        indices.numbers[:] = positions


def _share_out(bounds: NDArray[np.int64], parts: int) -> list[int]:
    """Returns the rows at which parts begin and end. No part has much more than its share of rows, or of edges."""
    rows = bounds.size - 1
    if parts == 1:
        return [0, rows]
    first, edges = int(bounds[0]), int(bounds[-1]) - int(bounds[0])
    by_edges = bounds[:-1].searchsorted([first + edges * part // parts for part in range(parts)]).tolist()
    splits = {rows, *by_edges}
    for start, stop in itertools.pairwise([0, *sorted(splits)]):
        splits.update(range(start, stop, ceil_div(2 * rows, parts)))
    return sorted(splits)
