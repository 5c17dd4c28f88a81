"""Groups distinct keys by owner on the CPU, as `partition.cuh` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.core.operation import Buffer
from keysift.cpu import jit
from keysift.cpu.intrinsics import multiply_high, prefetch
from keysift.distributed.ops import MULTIPLIER, OWNER_SEED
from keysift.distributed.tuning import CPU_AHEAD

_MULTIPLIER, _HALF = np.uint64(MULTIPLIER), np.uint64(32)


@jit.helper
def _pick(keys: Any, width: int, key: int, seed: int, choices: int) -> Any:
    mixed = np.uint64(seed)
    for word in range(key * width, (key + 1) * width):
        mixed ^= np.uint64(keys[word])
        for _ in range(2):
            mixed = (mixed ^ mixed >> _HALF) * _MULTIPLIER
    return np.int64(multiply_high(mixed, np.uint64(choices)))


@jit.helper
def _leader(keys: Any, width: int, key: int, seed: int, seen: Any) -> Any:
    """Returns the first occurrence of a key. `seen` holds the indices of earlier first occurrences, plus one."""
    entry = _pick(keys, width, key, seed, len(seen))
    while seen[entry]:
        other, same = np.int64(seen[entry]) - 1, True
        for word in range(width):
            same &= keys[key * width + word] == keys[other * width + word]
        if same:
            return other
        entry = 0 if entry + 1 == len(seen) else entry + 1
    seen[entry] = key + 1
    return key


@jit.kernel
def _partition(keys: Any, mask: Any, seed: int, seen: Any, grouped: Any, positions: Any, counts: Any) -> None:
    length, width = len(positions), len(keys) // len(positions)
    for i in range(length):
        prefetch(seen, _pick(keys, width, min(i + CPU_AHEAD, length - 1), seed, len(seen)))
        positions[i] = -1 if len(mask) and not mask[i] else -2 - _leader(keys, width, i, seed, seen)
        if positions[i] == -2 - i:
            positions[i] = _pick(keys, width, i, OWNER_SEED, len(counts))
            counts[positions[i]] += 1
    ends = np.cumsum(counts)
    for i in range(length):
        entry = positions[i]
        if entry >= 0:
            ends[entry] -= 1
            positions[i] = ends[entry]
            for word in range(width):
                grouped[ends[entry] * width + word] = keys[i * width + word]
        elif entry < -1:
            positions[i] = positions[-2 - entry]


def partition(
    ranks: int, keys: Buffer, mask: Buffer | None, grouped: Buffer, positions: Buffer, counts: Buffer, seed: int
) -> None:
    counts.numbers[:] = 0
    if positions.size:
        flags, seen = mask.bits if mask else np.empty(0, np.uint8), np.zeros(3 * positions.size, np.uint32)
        _partition(keys.bits, flags, seed, seen, grouped.bits, positions.numbers, counts.numbers)
