"""Merge Path on the CPU. Each thread finds where its share of the flat output begins, and merges that share alone."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import INT32, INT64
from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.entries import copy_entry
from keysift.cpu.order import Order, order_of, ordered
from keysift.merging.ops import ByKeyOptions, MergeOptions
from keysift.merging.tuning import CPU_BYTES_PER_PART, CPU_KEYS_PER_PART

Array: TypeAlias = NDArray[Any]

_u: Any = np.uint64  # An unsigned index needs no wrap-around.
_STRIDE = 32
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
    while i + j < end:
        if i == a_end and j == b_end:
            a_end, b_end = a_end + n, b_end + m
        a_left, b_left = min(a_end - i, end - i - j), min(b_end - j, end - i - j)
        a_shift, b_shift = n - a_end, n + m - b_end  # These make flat positions into those of the index.
        # A long run of one side is found a stride at a time, and copied.
        from_a, from_b = a_left if b_left == 0 else 0, b_left if a_left == 0 else 0
        if a_left and b_left:
            x, y = ordered(a[_u(i)], order), ordered(b[_u(j)], order)
            while from_a + _STRIDE <= a_left and ordered(a[_u(i + from_a + _STRIDE - 1)], order) <= y:
                from_a += _STRIDE
            while not from_a and from_b + _STRIDE <= b_left and ordered(b[_u(j + from_b + _STRIDE - 1)], order) < x:
                from_b += _STRIDE
        if from_a or from_b:
            side, first, shift = (a, i, a_shift) if from_a else (b, j, b_shift)
            for k in range(from_a + from_b):
                keys[_u(i + j + k)] = side[_u(first + k)]
            for k in range(from_a + from_b if len(index64) else 0):
                index64[_u(i + j + k)] = first + shift + k
            for k in range(from_a + from_b if len(index32) else 0):
                index32[_u(i + j + k)] = first + shift + k
            i, j = i + from_a, j + from_b
            continue
        stop = min(end, i + j + _STRIDE)
        while (i < a_end) & (j < b_end) & (i + j < stop):
            x, y = a[_u(i)], b[_u(j)]
            # Masks stand in for a branch, which would be a coin toss.
            is_b = int(ordered(y, order) < ordered(x, order))
            keys[_u(i + j)] = x ^ ((x ^ y) & -is_b)
            position = (i + a_shift) & (is_b - 1) | (j + b_shift) & -is_b
            if len(index64):
                index64[_u(i + j)] = position
            elif len(index32):
                index32[_u(i + j)] = position
            i, j = i + 1 - is_b, j + is_b


@jit.parallel
def _move(part: int, parts: int, a: int, b: int, n: int, m: int, size: int, index: Array, merged: int) -> None:
    """Copies entries of `size` bytes between addresses. A mask picks the side, since a branch would be a coin toss."""
    start, end = len(index) * part // parts, len(index) * (part + 1) // parts
    for row in range(start // (n + m), (end + n + m - 1) // (n + m)):
        a_row, b_row = a + row * n * size, b + (row * m - n) * size
        for at in range(max(start, row * (n + m)), min(end, (row + 1) * (n + m))):
            position = index[_u(at)]
            side = a_row + ((b_row - a_row) & -np.int64(position >= n))
            copy_entry(merged + at * size, side + position * size, size)


@jit.parallel
def _find_disorder(part: int, parts: int, keys: Array, row_length: int, order: Order, firsts: Array) -> None:
    """A block is first scanned with no early exit, which lets the compiler use vector instructions."""
    end = len(keys) * (part + 1) // parts
    for start in range(max(1, len(keys) * part // parts), end, _SCAN_BLOCK):
        stop, falls = min(start + _SCAN_BLOCK, end), False
        for i in range(start, stop):
            falls |= ordered(keys[_u(i)], order) < ordered(keys[_u(i - 1)], order)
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
            parts, size = pool.parts_for(nbytes + index.nbytes, CPU_BYTES_PER_PART), nbytes // keys.size
            pool.run(
                _move, parts, a_leaf.address, b_leaf.address, a.shape[-1], b.shape[-1], size, index, target.address
            )


def find_disorder(descending: bool, keys: Buffer, first: Buffer) -> None:
    parts = pool.parts_for(keys.size * keys.dtype.size, CPU_BYTES_PER_PART)
    firsts = first.view(np.uint64) if parts == 1 else np.empty(parts, np.uint64)
    firsts.fill(2**64 - 1)
    pool.run(_find_disorder, parts, keys.bits, keys.shape[-1], order_of(keys.dtype, descending), firsts)
    if parts > 1:
        first.view(np.uint64)[0] = firsts.min()
