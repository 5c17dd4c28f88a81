"""Merge Path on the CPU. Each thread finds where its share of the flat output begins, and merges that share alone."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import INT32, INT64
from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.order import Order, order_of, ordered
from keysift.merging.ops import ByKeyOptions, MergeOptions
from keysift.merging.tuning import CPU_BYTES_PER_PART, CPU_KEYS_PER_PART

Array: TypeAlias = NDArray[Any]

_SCAN_BLOCK = 1024
_NO_INT32, _NO_INT64 = np.empty(0, np.int32), np.empty(0, np.int64)


@jit.parallel
def _merge(
    part: int, parts: int, a: Array, b: Array, n: int, m: int, order: Order, keys: Array, index32: Array, index64: Array
) -> None:
    """Positions are flat, so that `a[i]` or `b[j]` becomes `keys[i + j]`. An index that is not wanted is empty."""
    start, end = len(keys) * part // parts, len(keys) * (part + 1) // parts
    row = start // (n + m)
    i, high = max(row * n, start - (row + 1) * m), min((row + 1) * n, start - row * m)
    while i < high:
        middle = (i + high) >> 1
        if ordered(b[start - 1 - middle], order) < ordered(a[middle], order):
            high = middle
        else:
            i = middle + 1
    j = start - i
    a_end, b_end = (row + 1) * n, (row + 1) * m
    for at in range(start, end):
        if i < a_end and j < b_end:
            x, y = a[np.uint64(i)], b[np.uint64(j)]
        else:
            if i == a_end and j == b_end:
                a_end, b_end = a_end + n, b_end + m
            x = a[np.uint64(i)] if i < a_end else b[np.uint64(j)]
            y = b[np.uint64(j)] if j < b_end else x
        # Masks stand in for a branch, which would be a coin toss.
        from_b = int((ordered(y, order) < ordered(x, order)) | (i == a_end))
        keys[np.uint64(at)] = x ^ ((x ^ y) & -from_b)
        position = n + (((i - a_end) & (from_b - 1)) | ((j - b_end + m) & -from_b))
        if len(index64):
            index64[np.uint64(at)] = position
        elif len(index32):
            index32[np.uint64(at)] = position
        i, j = i + 1 - from_b, j + from_b


@jit.parallel
def _move(part: int, parts: int, a: Array, b: Array, n: int, m: int, units: int, index: Array, merged: Array) -> None:
    """Reads both sides and keeps one, since a branch would be a coin toss. Neither side may be empty."""
    start, end = len(index) * part // parts, len(index) * (part + 1) // parts
    for row in range(start // (n + m), (end + n + m - 1) // (n + m)):
        for at in range(max(start, row * (n + m)), min(end, (row + 1) * (n + m))):
            position = index[np.uint64(at)]
            from_b = -np.int64(position >= n)
            i, j = (row * n + position) * units & ~from_b, (row * m + position - n) * units & from_b
            for unit in range(units):
                x, y = a[np.uint64(i + unit)], b[np.uint64(j + unit)]
                merged[np.uint64(at * units + unit)] = x ^ ((x ^ y) & from_b)


@jit.parallel
def _find_disorder(part: int, parts: int, keys: Array, row_length: int, order: Order, firsts: Array) -> None:
    """A block is first scanned with no early exit, which lets the compiler use vector instructions."""
    end = len(keys) * (part + 1) // parts
    for start in range(max(1, len(keys) * part // parts), end, _SCAN_BLOCK):
        stop, falls = min(start + _SCAN_BLOCK, end), False
        for i in range(start, stop):
            falls |= ordered(keys[np.uint64(i)], order) < ordered(keys[np.uint64(i - 1)], order)
        for i in range(start, stop if falls else start):
            if ordered(keys[i], order) < ordered(keys[i - 1], order) and i % row_length:
                firsts[part] = i
                return


def _merge_keys(descending: bool, a: Buffer, b: Buffer, keys: Buffer, index32: Array, index64: Array) -> None:
    if keys.size:
        parts, order = pool.parts_for(keys.size, CPU_KEYS_PER_PART), order_of(a.dtype, descending)
        pool.run(_merge, parts, a.bits, b.bits, a.shape[-1], b.shape[-1], order, keys.bits, index32, index64)


def merge(options: MergeOptions, a: Buffer, b: Buffer, keys: Buffer, *index: Buffer) -> None:
    index32 = index[0].numbers if options.index_dtype is INT32 else _NO_INT32
    index64 = index[0].numbers if options.index_dtype is INT64 else _NO_INT64
    _merge_keys(options.descending, a, b, keys, index32, index64)


def merge_by_key(options: ByKeyOptions, a: Buffer, b: Buffer, *buffers: Buffer) -> None:
    keys, leaves = options.split(buffers)
    index = np.empty(keys.size, np.int64)
    _merge_keys(options.descending, a, b, keys, _NO_INT32, index)
    for a_leaf, b_leaf, target in leaves:
        if nbytes := target.size * target.dtype.size:
            entry_bytes = nbytes // keys.size
            unit = math.gcd(8, entry_bytes, a_leaf.address, b_leaf.address, target.address)
            x, y, merged = (buffer.view(f"u{unit}") for buffer in (a_leaf, b_leaf, target))
            if not (len(x) and len(y)):
                merged[:] = x if len(x) else y
                continue
            parts = pool.parts_for(nbytes + index.nbytes, CPU_BYTES_PER_PART)
            pool.run(_move, parts, x, y, a.shape[-1], b.shape[-1], entry_bytes // unit, index, merged)


def find_disorder(descending: bool, keys: Buffer, first: Buffer) -> None:
    parts = pool.parts_for(keys.size * keys.dtype.size, CPU_BYTES_PER_PART)
    firsts = np.full(parts, 2**64 - 1, np.uint64)
    pool.run(_find_disorder, parts, keys.bits, keys.shape[-1], order_of(keys.dtype, descending), firsts)
    first.view(np.uint64)[0] = firsts.min()
