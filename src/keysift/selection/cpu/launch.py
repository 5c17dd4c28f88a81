"""Launches top-k on the CPU. Every input is brought to one form, so that few kernels are compiled."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import INT64, DType
from keysift.core.operation import Buffer, Spec
from keysift.cpu import pool
from keysift.cpu.order import Order, order_of
from keysift.selection.cpu import kernels
from keysift.selection.cpu.spans import Positions, counts_of, lengths_of, share_out, spans_of
from keysift.selection.ops import Options, dense_layout, padding_bits
from keysift.selection.tuning import CPU_GRAIN, CPU_GROUPING_PARTS, CPU_SCORES_PER_WINNER, CPU_SHORT_ROW

_NONE = np.empty(0, np.int64)
_NO_MASK = np.empty(0, np.uint8)


class _Job(NamedTuple):
    """One head's rows, and where their results go. The arrays that a job has no use for are empty."""

    scores: NDArray[Any]
    begins: Positions
    ends: Positions
    k: int
    row_k: Positions
    values: NDArray[Any]
    indices: Positions
    mask: NDArray[np.uint8]
    origin: Positions  # It holds each score's position in the caller's array, unless that is its own.
    from_row_start: bool
    is_sorted: bool
    width: int
    head: int
    heads: int


_FIRST_RESULT = _Job._fields.index("values")


def select_dense(options: Options, scores: Buffer, lengths: Buffer | None, out: Buffer, indices: Buffer) -> None:
    if out.size == 0:
        return
    rows, length, stride, extent = dense_layout(options, scores.shape)
    bounds = np.arange(0, rows * stride + 1, stride) if stride else np.zeros(rows + 1, np.int64)
    begins, ends = bounds[:-1], bounds[1:]
    if lengths is not None or stride != length:
        ends = begins + (length if lengths is None else counts_of(lengths, length).clip(0, length))
    table = (scores.bits if stride == length else scores.view(f"u{scores.dtype.size}", extent))[:, None]
    _select(options, (begins, ends), table, _NONE, True, None, out, indices, scores.dtype)


def select_rows(
    options: Options, row_ptr: Buffer, scores: Buffer, row_k: Buffer | None, rows: Buffer | None, out: Buffer,
    indices: Buffer | None,
) -> None:  # fmt: skip
    if out.size == 0:
        return
    if options.joined:
        _select_joined(options, row_ptr, scores, row_k, out, indices)
        return
    table, origin = _table(scores), _NONE
    begins, ends = spans_of(row_ptr, rows, len(table))
    if rows is not None and table.shape[1] > 1:  # Each head is copied, so only the wanted rows are kept.
        lengths = lengths_of(begins, ends, len(table))
        bounds = np.concatenate([[0], lengths.cumsum()])
        origin = np.arange(bounds[-1]) + (begins.clip(0, len(table)) - bounds[:-1]).repeat(lengths)
        table, begins, ends = table.take(origin, 0), bounds[:-1], bounds[1:]
    _select(options, (begins, ends), table, origin, False, row_k, out, indices, scores.dtype)


def _select_joined(
    options: Options, row_ptr: Buffer, scores: Buffer, row_k: Buffer | None, out: Buffer, indices: Buffer | None
) -> None:
    graphs, edges, *heads = scores.shape
    starts = edges * np.arange(graphs)[:, None]
    bounds = starts + counts_of(row_ptr, edges).clip(0, edges).reshape(-1, row_ptr.shape[-1])
    spans, table = (bounds[:, :-1].flatten(), bounds[:, 1:].flatten()), scores.bits.reshape(-1, math.prod(heads))
    among_all = np.empty((graphs, out.size // graphs if indices else 0), np.int64)
    wide = indices and Buffer(among_all.ctypes.data, Spec(indices.shape, INT64))
    _select(options, spans, table, _NONE, False, row_k, out, wide, scores.dtype)
    if indices:
        among_all -= starts
        np.maximum(among_all.ravel(), -1, out=indices.numbers, casting="unsafe")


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
    _select(options, (bounds[:-1], bounds[1:]), table.take(origin, 0), origin, False, row_k, out, indices, scores.dtype)


def _table(scores: Buffer) -> NDArray[Any]:
    return scores.bits.reshape(scores.shape[0], math.prod(scores.shape[1:]))


def _select(
    options: Options, spans: tuple[Positions, Positions], table: NDArray[Any], origin: Positions, from_row_start: bool,
    row_k: Buffer | None, out: Buffer, indices: Buffer | None, dtype: DType,
) -> None:  # fmt: skip
    """Selects from `table`, which has the shape `[edges, heads]`."""
    edges, heads = table.shape
    if indices is None:
        mask, values, positions = out.bits, np.empty(0, table.dtype), _NONE
        mask[:] = 0
    else:
        mask, values = _NO_MASK, out.bits
        positions = indices.numbers if indices.dtype is INT64 else np.empty(indices.size, np.int64)
    ks = min(options.k, edges), _NONE if row_k is None else counts_of(row_k, edges)
    results = values, positions, mask, origin, from_row_start, options.sorted and indices is not None, options.width
    for head in range(heads):
        job = _Job._make((table.ravel() if heads == 1 else table[:, head].copy(), *spans, *ks, *results, head, heads))
        _run_with_long_rows(job, dtype, options.largest)
    if indices is not None and indices.dtype is not INT64:
        indices.numbers[:] = positions


def _run_with_long_rows(job: _Job, dtype: DType, largest: bool) -> None:
    """A row that is more than a thread's share is cut in pieces, whose winners are then selected from as one row.

    One thread takes that last step, so the winners are kept far fewer than a piece's scores.
    """
    edges = job.scores.size
    splits = share_out(job.begins, job.ends, edges, job.width, CPU_GRAIN)
    # Such a row is the first of a part.
    long_rows = []
    if (parts := pool.parts_for(edges, CPU_GRAIN)) > 1:
        firsts = splits[:-1]
        lengths = lengths_of(job.begins[firsts], job.ends[firsts], edges)
        for row, length in zip(firsts.tolist(), lengths.tolist(), strict=True):
            k = int(job.row_k[row]) if job.row_k.size else job.k
            if (
                k > 0
                and (pieces := min(length * parts // edges, math.isqrt(length // (CPU_SCORES_PER_WINNER * k)))) > 1
            ):
                long_rows.append((row, length, k, pieces))
    if not long_rows:
        return _run(job, splits, dtype, largest)
    ends = job.ends.copy()
    ends[[row for row, *_ in long_rows]] = 0
    _run(job._replace(ends=ends), share_out(job.begins, ends, edges, job.width, CPU_GRAIN), dtype, largest)
    for row, length, k, pieces in long_rows:
        begin = max(int(job.begins[row]), 0)
        bounds = begin + np.arange(pieces + 1) * length // pieces
        values, places = np.empty(pieces * k, job.scores.dtype), np.empty(pieces * k, np.int64)
        cut = _Job(
            job.scores, bounds[:-1], bounds[1:], k, _NONE, values, places, _NO_MASK, _NONE, False, False, k, 0, 1
        )
        _run(cut, np.arange(pieces + 1), dtype, largest)
        first, bounds = row * job.width * job.heads, np.array([0, values.size], np.int64)
        winners = job._replace(
            scores=values, begins=bounds[:1], ends=bounds[1:], k=k, row_k=_NONE, values=job.values[first:],
            indices=job.indices[first:],
            origin=job.origin[places] if job.origin.size else places - begin * job.from_row_start,
        )  # fmt: skip
        _run(winners, np.arange(2), dtype, largest)
    return None


def _run(job: _Job, splits: Positions, dtype: DType, largest: bool) -> None:
    # With -1 no row is short, which leaves one kernel to compile where the other would have little to do.
    short_row = CPU_SHORT_ROW if dtype.size <= 4 and job.k <= 4 else -1
    rows = (job.begins, job.ends, job.scores.size), job.k, job.row_k, short_row
    order, padding = _order_and_padding(dtype, largest)
    call = splits.size - 1, splits, rows, job.scores, order, (*job[_FIRST_RESULT:], padding)
    if short_row >= 0:
        pool.run(kernels.select_short, *call, others := np.zeros(1, np.bool_))
    if short_row < 0 or others[0]:
        pool.run(kernels.select_others, *call)


@functools.cache
def _order_and_padding(dtype: DType, largest: bool) -> tuple[Order, Any]:
    return order_of(dtype, largest), np.dtype(f"u{dtype.size}").type(padding_bits(dtype, largest))
