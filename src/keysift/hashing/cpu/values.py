"""CPU kernels that reduce a batch's values into their cells: chain the positions of each key, then fold each chain."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu import half, jit
from keysift.cpu.intrinsics import bit_cast, prefetch_at
from keysift.cpu.memory import load, read, store, write
from keysift.cpu.order import Order, ordered
from keysift.hashing.cpu import table as t
from keysift.hashing.cpu.table import NONE, Source, Table
from keysift.hashing.tuning import CPU_AHEAD as AHEAD

Array = Any
LAST, FIRST, LEAST, ADD_INTEGER, ADD_FLOAT16, ADD_BFLOAT16, ADD_FLOAT32, ADD_FLOAT64 = range(8)


@jit.parallel
def chain(part: int, parts: int, table: Table, where: Array, following: Array, follows: Array) -> None:
    """Links each position to the next with the same key. Both outputs start as zeros. A part owns runs of cells.

    A cell's mark is the latest position with its key. One left by an earlier call cannot pass for that: had this batch
    an earlier position with the key, it would have replaced the mark.
    """
    for i in range(len(where)):
        if i + AHEAD < len(where) and _owner(where[i + AHEAD] >> 1, parts) == part:
            prefetch_at(table.marks + (where[i + AHEAD] >> 1) * table.mark_step)
        cell = where[i] >> 1
        if cell != NONE and _owner(cell, parts) == part:
            mark = table.marks + cell * table.mark_step
            latest = load(mark, np.uint32)
            if latest < i and where[i] & 1 == 0 and where[latest] >> 1 == cell:
                following[latest], follows[i] = i, True
            store(mark, np.uint32, i)


@jit.helper
def _owner(cell: int, parts: int) -> int:
    return (cell >> 8 & 255) * parts >> 8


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


@jit.parallel
def fold(
    part: int, parts: int, table: Table, where: Array, following: Array, follows: Array, values: Source, rule: int,
    order: Order, won: Array,
) -> None:  # fmt: skip
    """A part owns the chains that begin in its share. `order` is for values at the top of 64 bits.

    `won` starts as all false, or is empty.
    """
    begin, end = t.share(len(where), part, parts)
    width, size = table.value_width, table.value_size
    held, shift = np.empty(width, np.int64), 64 - 8 * size
    for head in range(begin, end):
        if head + AHEAD < end:
            prefetch_at(t.value_in(table, where[head + AHEAD] >> 1))
        if where[head] == NONE or follows[head]:
            continue
        cell, fresh, winner = t.value_in(table, where[head] >> 1), where[head] & 1, NONE
        for k in range(width):
            held[k] = _widen(read(cell, k, size), rule)
        i = head
        while True:
            takes_all = (rule == LAST and following[i] == 0) or (fresh and i == head and rule <= LEAST)
            for k in range(width if takes_all or rule >= LEAST else 0):
                value = t.element_of(values, i * width + k, size)
                if rule > LEAST:
                    held[k] = _add(held[k], _widen(value, rule), rule)
                elif takes_all or ordered(np.uint64(value << shift), order) < ordered(
                    np.uint64(held[k] << shift), order
                ):
                    held[k], winner = value, i
            i = following[i]
            if i == 0 or rule == FIRST:
                break
        for k in range(width):
            write(cell, k, size, _narrow(held[k], rule))
        if len(won) and winner != NONE:
            won[winner] = True
