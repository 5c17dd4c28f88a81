"""Groups keys by owner on the CPU. `partition.cuh` has the same hash."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.runtime import jit
from keysift.runtime.intrinsics import multiply_high
from keysift.runtime.operation import Buffer

_START, _MULTIPLIER, _HALF = np.uint64(0x243F6A8885A308D3), np.uint64(0xD1342543DE82EF95), np.uint64(32)


@jit.kernel
def _partition(keys: Any, width: int, grouped: Any, positions: Any, counts: Any) -> None:
    for i in range(len(positions)):
        mixed = _START
        for word in range(i * width, (i + 1) * width):
            mixed ^= np.uint64(keys[word])
            for _ in range(2):
                mixed = (mixed ^ mixed >> _HALF) * _MULTIPLIER
        positions[i] = multiply_high(mixed, np.uint64(len(counts)))
        counts[positions[i]] += 1
    ends = np.cumsum(counts)
    for i in range(len(positions)):
        owner = positions[i]
        ends[owner] -= 1
        positions[i] = ends[owner]
        for word in range(width):
            grouped[ends[owner] * width + word] = keys[i * width + word]


def partition(
    ranks: int, keys: Buffer, count: Buffer | None, grouped: Buffer, positions: Buffer, counts: Buffer
) -> None:
    counts.numbers[:] = 0
    if live := keys.shape[0] if count is None else int(count.numbers[0]):
        _partition(keys.bits, keys.size // keys.shape[0], grouped.bits, positions.numbers[:live], counts.numbers)
