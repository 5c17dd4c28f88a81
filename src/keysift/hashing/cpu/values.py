"""The CPU kernel that reduces a batch's values into their cells, in the batch's order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.cpu import half, jit
from keysift.cpu.intrinsics import bit_cast, copy_bytes, fetch_and_add, prefetch_at
from keysift.cpu.memory import load, read, store, write
from keysift.cpu.order import Order, ordered
from keysift.hashing.cpu import table as t
from keysift.hashing.cpu.table import NONE, Source, Table
from keysift.hashing.tuning import CPU_AHEAD as AHEAD
from keysift.hashing.tuning import CPU_BLOCK as BLOCK

Array = Any
LAST, FIRST, LEAST, ADD_INTEGER, ADD_FLOAT16, ADD_BFLOAT16, ADD_FLOAT32, ADD_FLOAT64 = range(8)


class WideSums(NamedTuple):
    """Holds the float32 sums of 16-bit values during a call. A cell's mark is its row here."""

    rows: Array
    cells: Array
    """This starts as zeros, and holds one more than each row's cell."""
    count: Array


@jit.helper
def _owner(table: Table, cell: int, parts: int) -> int:
    """Cells that share a cache line mostly have one owner."""
    return ((cell * table.value_step >> 8) * 40503 & 0xFFFF) * parts >> 16


@jit.helper
def _widen(bits: int, rule: int) -> Any:
    """16-bit floats are added as float32."""
    if rule == ADD_BFLOAT16:
        return half.widen_bfloat16(bits)
    return half.widen_float16(bits) if rule == ADD_FLOAT16 else bits


@jit.helper
def _narrow(bits: int, rule: int) -> Any:
    """Returns a finished sum in its own type, rounded to nearest even. A NaN is all ones but the sign."""
    if rule <= ADD_INTEGER:
        return bits
    if rule == ADD_FLOAT64:
        return 0x7FFFFFFFFFFFFFFF if bits & 0x7FFFFFFFFFFFFFFF > 0x7FF0000000000000 else bits
    if bits & 0x7FFFFFFF > 0x7F800000:
        return 0x7FFFFFFF if rule == ADD_FLOAT32 else 0x7FFF
    if rule == ADD_FLOAT32:
        return bits
    return half.narrow_bfloat16(bits) if rule == ADD_BFLOAT16 else half.narrow_float16(bits)


@jit.helper
def _add(a: int, b: int, rule: int) -> Any:
    if rule == ADD_INTEGER:
        return np.int64(np.uint64(a) + np.uint64(b))
    if rule == ADD_FLOAT64:
        return bit_cast(bit_cast(a, np.float64) + bit_cast(b, np.float64), np.int64)
    return half.bits_of_float32(half.as_float32(a) + half.as_float32(b))


@jit.helper
def _add_float32_row(to: int, source: int, width: int) -> None:
    """The most common sum has a loop of its own, which is vectorized."""
    for k in range(width):
        write(to, k, 4, _narrow(_add(read(to, k, 4), read(source, k, 4), ADD_FLOAT32), ADD_FLOAT32))


@jit.helper
def _add_widely(table: Table, cell: int, values: Source, i: int, rule: int, sums: WideSums) -> None:
    width, to, mark = table.value_width, t.value_in(table, cell), table.marks + cell * table.mark_step
    row = load(mark, np.uint32)
    if row >= len(sums.cells) or sums.cells[row] != cell + 1:
        row = fetch_and_add(sums.count, 0, 1)
        sums.cells[row] = cell + 1
        store(mark, np.uint32, row)
        for k in range(width):
            sums.rows[row, k] = _widen(read(to, k, 2), rule)
    for k in range(width):
        total = _add(np.int64(sums.rows[row, k]), _widen(t.element_of(values, i * width + k, 2), rule), rule)
        sums.rows[row, k] = total
        write(to, k, 2, _narrow(total, rule))


@jit.helper
def _crown(table: Table, where: Array, i: int, won: Array) -> None:
    """Makes a position its key's winner, in place of the one in the cell's mark.

    A mark left by an earlier call does no harm: a position that it names and that has this key is not the winner.
    """
    mark = table.marks + (where[i] >> 1) * table.mark_step
    beaten = load(mark, np.uint32)
    if beaten < i and where[beaten] >> 1 == where[i] >> 1:
        won[beaten] = False
    store(mark, np.uint32, i)
    won[i] = True


@jit.helper
def _keep(table: Table, where: Array, values: Source, i: int, rule: int, order: Order) -> Any:
    """Stores those of a position's values that take the place of the cell's. Returns whether there was one."""
    width, size, to = table.value_width, table.value_size, t.value_in(table, where[i] >> 1)
    shift, kept = 64 - 8 * size, rule == LAST or where[i] & 1 == 1
    if kept and width > 1 and values.period == len(where) * width:
        copy_bytes(to, values.data + i * width * size, width * size)
    elif kept:
        for k in range(width):
            write(to, k, size, t.element_of(values, i * width + k, size))
    elif rule == LEAST:
        for k in range(width):
            value, held = t.element_of(values, i * width + k, size), read(to, k, size)
            better = ordered(np.uint64(value << shift), order) < ordered(np.uint64(held << shift), order)
            write(to, k, size, value if better else held)
            kept |= better
    return kept


@jit.parallel
def fold(
    part: int, parts: int, table: Table, where: Array, repeats: bool, values: Source, rule: int, order: Order | None,
    won: Array, sums: WideSums | None,
) -> None:  # fmt: skip
    """If a key may repeat, each part scans the batch for the cells that it owns; otherwise it takes a share of it.

    `order` is for values at the top of 64 bits. `won` starts as all false. It and `sums` may be empty.
    A sum has no `order` and the other rules have no `sums`, so that each compiles only its own half.
    """
    at, end = (0, len(where)) if repeats else t.share(len(where), part, parts)
    width, size, owners = table.value_width, table.value_size, parts if repeats else 1
    own, dense = np.empty(BLOCK, np.uint64), values.period == len(where) * width
    while at < end:
        length = 0
        while at < end and length < BLOCK:
            own[length], cell = at, where[np.uint64(at)] >> 1
            length += (cell != NONE) & (owners == 1 or _owner(table, cell, owners) == part)
            at += 1
        for turn in range(length):
            prefetch_at(t.value_in(table, where[own[np.uint64(min(turn + AHEAD, length - 1))]] >> 1))
            i, cell = np.int64(own[turn]), where[own[turn]] >> 1
            to = t.value_in(table, cell)
            if order is not None and _keep(table, where, values, i, rule, order) and len(won):
                _crown(table, where, i, won)
            if sums is None:
                continue
            if rule == ADD_FLOAT32 and dense:
                _add_float32_row(to, values.data + 4 * i * width, width)
            elif repeats and len(sums.cells):
                _add_widely(table, cell, values, i, rule, sums)
            else:
                for k in range(width):
                    value = _widen(t.element_of(values, i * width + k, size), rule)
                    write(to, k, size, _narrow(_add(_widen(read(to, k, size), rule), value, rule), rule))
