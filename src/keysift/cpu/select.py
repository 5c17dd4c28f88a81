"""Stable selection of sort keys with their positions, for CPU kernels.

It does not branch on the keys, which a processor cannot predict. Counts are `uint64`, and the spare array is as long.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.jit import helper

_u: Any = np.uint64


@helper
def keep_least(keys: Any, positions: Any, count: Any, k: Any, spare: Any) -> Any:
    """Moves the `k` least keys to the front by quickselect, in the order that they had, and returns their greatest."""
    for i in range(count):
        spare[i] = keys[i]
    left, ties, random = count, np.int64(k), count
    while True:
        random = random * _u(6364136223846793005) + _u(1442695040888963407)
        pivot = spare[(random >> _u(20)) % left]
        below = through = 0
        for i in range(left):
            below += spare[i] < pivot
            through += spare[i] <= pivot
        goes_up = ties > through
        if goes_up:
            ties -= through
        elif ties > below:
            ties -= below
            break
        kept = _u(0)
        for i in range(left):
            key = spare[kept] = spare[i]
            kept += _u((key != pivot) & ((key > pivot) == goes_up))
        left = kept
    kept = _u(0)
    for i in range(count):
        key = keys[kept] = keys[i]
        positions[kept] = positions[i]
        ties -= key == pivot
        kept += _u((key < pivot) | ((key == pivot) & (ties >= 0)))
    return pivot
