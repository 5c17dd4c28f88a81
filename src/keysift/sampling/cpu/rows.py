"""Passes over one float32 row, and over lists of its tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keysift.backends import Array
from keysift.cpu import jit
from keysift.cpu.half import as_float32, widen_bfloat16, widen_float16
from keysift.cpu.intrinsics import call, prefetch, trailing_zeros
from keysift.cpu.weighted_select import weighted_select
from keysift.sampling.cpu.weights import INFINITY, Scale, holds, index_of, key_of, value_of, weight_of
from keysift.sampling.layout import INDEX_BITS
from keysift.sampling.tuning import CPU_SPAN, CPU_STRETCH

_ONE = np.uint64(1)


@intrinsic
def _reaching(typing: Any, row: Any, start: Any, least: Any) -> Any:
    """Returns a bit for each of `row[start : start + CPU_SPAN]`, which says whether it is at least `least`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, word = ir.VectorType(ir.FloatType(), CPU_SPAN), ir.IntType(32)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        values = builder.load(builder.bitcast(builder.gep(data, [arguments[1]]), floats.as_pointer()), align=4)
        first = builder.insert_element(floats(ir.Undefined), arguments[2], word(0))
        bounds = builder.shuffle_vector(first, first, ir.VectorType(word, CPU_SPAN)(None))
        return builder.bitcast(builder.fcmp_ordered(">=", values, bounds), ir.IntType(CPU_SPAN))

    return types.uint64(row, types.intp, types.float32), generate


@jit.helper
def _hits(row: Array, start: int, least: Any) -> Any:
    """Does what `_reaching` does, but where the row ends within the span, it sets the bit of every token left."""
    rest = len(row) - start
    return _reaching(row, start, least) if rest >= CPU_SPAN else (_ONE << np.uint64(rest)) - _ONE


@jit.helper
def widen(source: Array, start: int, is_bfloat16: bool, row: Array) -> None:
    halves = source[start:]
    if is_bfloat16:
        for i in range(len(row)):
            row[i] = as_float32(widen_bfloat16(halves[i]))
    else:
        for i in range(len(row)):
            row[i] = as_float32(widen_float16(halves[i]))


class Source(NamedTuple):
    """Holds the rows' memory, as float32 or as the bits of 16-bit floats. Kernels take it as a plain tuple."""

    floats: Array
    halves: Array
    is_bfloat16: bool
    vocab: int
    editor: Array
    """It is empty, or holds the address of `edit_row` and then what that reads."""
    buffer_length: int
    """A thread needs so many floats to load a row: none if rows are read in place."""


@jit.kernel  # A helper cannot return a slice.
def load_row(source: Source, start: int, number: int, buffer: Array) -> Any:
    """Returns a draw's edited row. The editor is called by address, so that it is compiled once for all kernels."""
    row = source.floats[start : start + source.vocab]
    if len(source.halves):
        row = buffer[: source.vocab]
        widen(source.halves, start, source.is_bfloat16, row)
    if len(source.editor):
        call(source.editor[0], (source.editor.ctypes.data, number, row.ctypes.data, buffer.ctypes.data, len(row)))
        row = buffer[: source.vocab]
    return row


@jit.helper
def group_maxima(row: Array, maxima: Array) -> None:
    """Deals the row's tokens out to `maxima`, and keeps the largest number that each gets."""
    for i in range(len(maxima)):
        maxima[i] = -INFINITY
    for start in range(0, len(row), len(maxima) or 1):
        part = row[start : start + len(maxima)]
        for line in range(0, len(maxima), 16):  # The hardware does not prefetch across a page by itself.
            prefetch(row, start + 1024 + line)
        for i in range(len(part)):
            maxima[i] = part[i] if part[i] > maxima[i] else maxima[i]


@jit.helper
def list_best(row: Array, threshold: int, k: int, keys: Array, spare: Array) -> int:
    """Lists, in any order, the best `k` tokens within a threshold, and counts them.

    The threshold rises as the list fills, so room for `2 * k + CPU_SPAN` is enough.
    """
    count, least = 0, value_of(threshold)
    for start in range(0, len(row), CPU_SPAN):
        hits = _hits(row, start, least)
        while hits:
            index = start + trailing_zeros(hits)
            hits &= hits - _ONE
            if holds(threshold, row[index], index):
                keys[count] = key_of(row[index], index)
                count += 1
        if count > (2 * k if start + CPU_SPAN < len(row) else k):
            for i in range(count):
                spare[i] = 1
            count = weighted_select(keys, spare, count, k)
            threshold = keys[k - 1]
            least = value_of(threshold + (1 << INDEX_BITS))  # A later token loses a tie.
    return count


@jit.helper
def mass_of(row: Array, scale: Scale, threshold: int) -> int:
    """Returns the mass within a threshold, and is quick where that holds few tokens."""
    mass = 0
    for start in range(0, len(row), CPU_SPAN):
        hits = _hits(row, start, value_of(threshold))
        while hits:
            index = start + trailing_zeros(hits)
            hits &= hits - _ONE
            if holds(threshold, row[index], index):
                mass += weight_of(scale, row[index])
    return mass


@jit.helper
def weigh_list(scale: Scale, threshold: int, keys: Array, weights: Array, count: int) -> tuple[int, int]:
    """Drops a list's tokens beyond a threshold, and weighs the others. Returns their number and their mass."""
    kept, mass = 0, 0
    for i in range(count):
        if keys[i] >= threshold:
            keys[kept] = keys[i]
            weights[kept] = weight_of(scale, value_of(keys[i]))
            mass += weights[kept]
            kept += 1
    return kept, mass


@jit.helper
def _weigh_part(row: Array, scale: Scale, threshold: int, start: int, length: int) -> int:
    """Returns the mass within a threshold of up to `length` tokens from `start` on."""
    value, next_value = value_of(threshold), value_of(threshold + (1 << INDEX_BITS))
    part, last_tie, mass = row[start : start + length], index_of(threshold) - start, 0
    for i in range(len(part)):
        weight = weight_of(scale, part[i])
        mass += weight if part[i] >= (value if i <= last_tie else next_value) else 0
    return mass


@jit.helper
def weigh_row(row: Array, scale: Scale, threshold: int, sums: Array) -> int:
    """Returns the mass within a threshold, and writes that of each stretch to `sums`."""
    total = 0
    for number in range(len(sums)):
        sums[number] = _weigh_part(row, scale, threshold, number * CPU_STRETCH, CPU_STRETCH)
        total += sums[number]
    return total


@jit.helper
def token_at(row: Array, scale: Scale, threshold: int, sums: Array, point: int) -> Any:
    """Returns the token that covers a point of the mass that `weigh_row` added up, in order of index."""
    number = 0
    while point >= sums[number]:
        point -= sums[number]
        number += 1
    index = number * CPU_STRETCH - 1
    while index + CPU_SPAN + 1 < len(row):
        mass = _weigh_part(row, scale, threshold, index + 1, CPU_SPAN)
        if point < mass:
            break
        point, index = point - mass, index + CPU_SPAN
    while point >= 0 and index + 1 < len(row):
        index += 1
        if holds(threshold, row[index], index):
            point -= weight_of(scale, row[index])
    return key_of(row[index], index)
