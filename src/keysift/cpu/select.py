"""Stable selection and sorting of sort keys with their positions, for CPU kernels.

Neither branches on the keys, which a processor cannot predict. Counts are `uint64`, and spare arrays are as long.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.jit import helper

_u: Any = np.uint64
ENUMERATED = 32  # Runs of this many keys are sorted by enumeration.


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


@helper
def sort_pairs(keys: Any, positions: Any, size: Any, spare_keys: Any, spare_positions: Any) -> None:
    """Sorts the keys with their positions: short runs by enumeration, and then those by merging."""
    for start in range(_u(0), size, _u(ENUMERATED)):
        stop = min(start + _u(ENUMERATED), size)
        for i in range(start, stop):
            key, rank = keys[i], start
            for j in range(start, stop):
                rank += _u((keys[j] < key) | ((keys[j] == key) & (j < i)))
            spare_keys[rank], spare_positions[rank] = key, positions[i]
    width = _u(ENUMERATED)
    while True:
        for i in range(size):
            keys[i], positions[i] = spare_keys[i], spare_positions[i]
        if width >= size:
            break
        for start in range(_u(0), size, width + width):
            a, middle, stop = start, min(start + width, size), min(start + width + width, size)
            b = middle
            for i in range(start, stop):
                from_b = (b < stop) & ((a >= middle) | (keys[min(b, stop - _u(1))] < keys[a]))
                source = b if from_b else a
                spare_keys[i], spare_positions[i] = keys[source], positions[source]
                a, b = a + _u(not from_b), b + _u(from_b)
        width += width
