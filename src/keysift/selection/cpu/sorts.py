"""Stable sorts of the CPU's candidates, which are sort keys with their positions. Spare arrays are as long."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.intrinsics import leading_zeros, trailing_zeros
from keysift.cpu.jit import helper

_u: Any = np.uint64
_i: Any = np.int64
MOST_BITS = 11
BLOCK = 32  # An enumeration sort fills its keys up to a multiple of this, so that no loop has a scalar tail.


@helper
def enumeration_sort(keys: Any, positions: Any, size: Any, spare_keys: Any, spare_positions: Any, counts: Any) -> None:
    """Sorts into the spare arrays. A key's rank is the number of lesser keys, and of equal ones placed so far."""
    padded = (size + _u(BLOCK - 1)) // _u(BLOCK) * _u(BLOCK)
    for i in range(size, padded):
        keys[i] = ~_u(0)
    for i in range(size):
        counts[i] = 0
    for i in range(size):
        key, rank = keys[i], np.uint32(0)
        for j in range(padded):
            rank = np.uint32(rank + np.uint32(keys[j] < key))
        slot = _u(rank) + counts[rank]
        counts[rank] += _u(1)
        spare_keys[slot], spare_positions[slot] = key, positions[i]


@helper
def radix_sort(
    keys: Any, positions: Any, size: Any, spare_keys: Any, spare_positions: Any, counts: Any, order: Any
) -> Any:
    """Sorts by each key's distance from the least, and says whether the result is in the spare arrays.

    LSD passes over the leading bits leave few keys out of order, and an insertion sort moves those. If it meets too
    many, the passes are run on all bits.
    """
    low = high = keys[0]
    for i in range(size):
        low, high = min(low, keys[i]), max(high, keys[i])
    needed, size_bits = 64 - _i(leading_zeros(_u(high) - _u(low))), 64 - _i(leading_zeros(size))
    # Floats crowd into few of the exponents that their range spans.
    covered, in_spare = size_bits + 3 + max(needed - _i(trailing_zeros(order[1])) - 2, 0), False
    while needed:
        passes = -(-min(covered, needed) // min(size_bits + 2, MOST_BITS))
        bits = min(-(-needed // passes), size_bits + 2, MOST_BITS)
        skipped = max(needed - passes * bits, 0)
        for number in range(passes):
            _scatter(keys, positions, size, spare_keys, spare_positions, counts, _u(low), skipped + number * bits, bits)
            keys, spare_keys, positions, spare_positions = spare_keys, keys, spare_positions, positions
            in_spare = not in_spare
        if not skipped or _insertion_sort(keys, positions, size):
            break
        covered = needed
    return in_spare


@helper
def _scatter(
    keys: Any, positions: Any, size: Any, new_keys: Any, new_positions: Any, counts: Any, low: Any, shift: int,
    bits: int,
) -> None:  # fmt: skip
    mask, total = _u((1 << bits) - 1), _u(0)
    for digit in range(mask + _u(1)):
        counts[digit] = 0
    for i in range(size):
        counts[(_u(keys[i]) - low) >> _u(shift) & mask] += _u(1)
    for digit in range(mask + _u(1)):
        counts[digit], total = total, total + counts[digit]
    for i in range(size):
        key = keys[i]
        bucket = (_u(key) - low) >> _u(shift) & mask
        slot = counts[bucket]
        counts[bucket], new_keys[slot], new_positions[slot] = slot + _u(1), key, positions[i]


@helper
def _insertion_sort(keys: Any, positions: Any, size: Any) -> bool:
    """Gives up, and says so, after a few moves for each key."""
    moves = _u(0)
    for i in range(_u(1), size):
        key, position, at = keys[i], positions[i], i
        while at and key < keys[at - _u(1)]:
            keys[at], positions[at] = keys[at - _u(1)], positions[at - _u(1)]
            at -= _u(1)
        keys[at], positions[at] = key, position
        moves += i - at
        if moves > _u(4) * size:
            return False
    return True
