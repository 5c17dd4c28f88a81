"""Passes over one float32 row, and over lists of its tokens."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keysift.arrays import Array
from keysift.cpu import jit
from keysift.cpu.intrinsics import bit_cast, prefetch, trailing_zeros
from keysift.sampling.cpu_weights import INDEX_BITS, INFINITY, Scale, holds, index_of, rank_of, value_of, weight_of

SPAN = 64
"""The tokens that are compared at once."""
STRETCH = 512
"""The tokens that share one partial sum."""
_ONE = np.uint64(1)


@intrinsic
def _reaching(typing: Any, row: Any, start: Any, least: Any) -> Any:
    """A bit for each of `row[start : start + SPAN]`: whether it is at least `least`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, word = ir.VectorType(ir.FloatType(), SPAN), ir.IntType(32)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        values = builder.load(builder.bitcast(builder.gep(data, [arguments[1]]), floats.as_pointer()), align=4)
        first = builder.insert_element(floats(ir.Undefined), arguments[2], word(0))
        bounds = builder.shuffle_vector(first, first, ir.VectorType(word, SPAN)(None))
        return builder.bitcast(builder.fcmp_ordered(">=", values, bounds), ir.IntType(SPAN))

    return types.uint64(row, types.intp, types.float32), generate


@jit.helper
def _hits(row: Array, start: int, least: Any) -> Any:
    """Like `_reaching`; where the row ends first, a bit for each token that it has."""
    rest = len(row) - start
    return _reaching(row, start, least) if rest >= SPAN else (_ONE << np.uint64(rest)) - _ONE


@jit.helper
def widen(source: Array, start: int, is_bfloat16: bool, row: Array) -> None:
    halves = source[start:]
    if is_bfloat16:
        for i in range(len(row)):
            row[i] = bit_cast(np.uint32(halves[i] << 16), np.float32)
        return
    for i in range(len(row)):
        bits = np.int32(halves[i])
        magnitude = bits & 0x7FFF
        normal = bit_cast(np.int32((magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23)), np.float32)
        value = np.float32(np.int32(magnitude)) * np.float32(2.0**-24) if magnitude < 0x400 else normal
        row[i] = -value if bits & 0x8000 else value


@jit.helper
def fold(row: Array, tops: Array) -> None:
    """Deal the row's tokens out to `tops`, and keep the largest number that each gets."""
    for i in range(len(tops)):
        tops[i] = -INFINITY
    for start in range(0, len(row), len(tops) or 1):
        part = row[start : start + len(tops)]
        for line in range(0, len(tops), 16):  # A page ahead, which the hardware does not fetch by itself.
            prefetch(row, start + 1024 + line)
        for i in range(len(part)):
            tops[i] = part[i] if part[i] > tops[i] else tops[i]


@jit.helper
def select(ranks: Array, amounts: Array, count: int, needed: int) -> int:
    """Move to the front the fewest best tokens whose amounts reach `needed`, the worst of them last; count them."""
    low, high, noise = 0, count, 1
    while low < high:
        noise = (noise * 1664525 + 1013904223) & 0xFFFFFFFF
        chosen = low + (noise * (high - low) >> 32)
        pivot, own = ranks[chosen], amounts[chosen]
        ranks[chosen], amounts[chosen] = ranks[high - 1], amounts[high - 1]
        middle, better = low, 0
        for i in range(low, high - 1):
            rank, amount = ranks[i], amounts[i]
            ranks[i], amounts[i] = ranks[middle], amounts[middle]
            ranks[middle], amounts[middle] = rank, amount
            middle += rank > pivot
            better += amount * (rank > pivot)
        ranks[high - 1], amounts[high - 1] = ranks[middle], amounts[middle]
        ranks[middle], amounts[middle] = pivot, own
        if better >= needed:
            high = middle
        elif better + own >= needed:
            return middle + 1
        else:
            low, needed = middle + 1, needed - better - own
    return low


@jit.helper
def list_best(row: Array, cut: int, k: int, ranks: Array, spare: Array) -> int:
    """List, in any order, the best `k` tokens within a cut, and count them.

    The cut rises as the list fills, so room for `2 * k + SPAN` is enough.
    """
    count, least = 0, value_of(cut)
    for start in range(0, len(row), SPAN):
        hits = _hits(row, start, least)
        while hits:
            index = start + trailing_zeros(hits)
            hits &= hits - _ONE
            if holds(cut, row[index], index):
                ranks[count] = rank_of(row[index], index)
                count += 1
        if count > (2 * k if start + SPAN < len(row) else k):
            for i in range(count):
                spare[i] = 1
            count = select(ranks, spare, count, k)
            cut = ranks[k - 1]
            least = value_of(cut + (1 << INDEX_BITS))  # A later token loses a tie.
    return count


@jit.helper
def mass_of(row: Array, scale: Scale, cut: int) -> int:
    """The mass within a cut. It is quick where that holds few tokens."""
    mass = 0
    for start in range(0, len(row), SPAN):
        hits = _hits(row, start, value_of(cut))
        while hits:
            index = start + trailing_zeros(hits)
            hits &= hits - _ONE
            if holds(cut, row[index], index):
                mass += weight_of(scale, row[index])
    return mass


@jit.helper
def weigh_list(scale: Scale, cut: int, ranks: Array, weights: Array, count: int) -> tuple[int, int]:
    """Drop a list's tokens beyond a cut, and weigh the others. Gives their number and their mass."""
    kept, mass = 0, 0
    for i in range(count):
        if ranks[i] >= cut:
            ranks[kept] = ranks[i]
            weights[kept] = weight_of(scale, value_of(ranks[i]))
            mass += weights[kept]
            kept += 1
    return kept, mass


@jit.helper
def weigh_row(row: Array, scale: Scale, cut: int, sums: Array) -> int:
    """The mass within a cut; in `sums`, that of each stretch."""
    total, value, next_value = 0, value_of(cut), value_of(cut + (1 << INDEX_BITS))
    for number in range(len(sums)):
        stretch = row[number * STRETCH : (number + 1) * STRETCH]
        last_tie = index_of(cut) - number * STRETCH
        mass = 0
        for i in range(len(stretch)):
            weight = weight_of(scale, stretch[i])
            mass += weight if stretch[i] >= (value if i <= last_tie else next_value) else 0
        sums[number] = mass
        total += mass
    return total


@jit.helper
def token_at(row: Array, scale: Scale, cut: int, sums: Array, point: int) -> Any:
    """The token that covers a point of the mass that `weigh_row` added up, in order of index."""
    number = 0
    while point >= sums[number]:
        point -= sums[number]
        number += 1
    index = number * STRETCH - 1
    while point >= 0 and index + 1 < len(row):
        index += 1
        if holds(cut, row[index], index):
            point -= weight_of(scale, row[index])
    return rank_of(row[index], index)
