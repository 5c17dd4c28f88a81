"""Weighted quickselect, with a branch-free Lomuto partition."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from keysift.cpu import jit


@jit.helper
def weighted_select(keys: NDArray[Any], weights: NDArray[Any], count: int, needed: int) -> int:
    """Moves to the front the fewest greatest keys whose weights reach `needed`, the least last, and counts them.

    The keys must be distinct.
    """
    low, high, noise = 0, count, 1
    while low < high:
        noise = (noise * 1664525 + 1013904223) & 0xFFFFFFFF
        chosen = low + (noise * (high - low) >> 32)
        pivot, own = keys[chosen], weights[chosen]
        keys[chosen], weights[chosen] = keys[high - 1], weights[high - 1]
        middle, greater = low, 0
        for i in range(low, high - 1):
            key, weight = keys[i], weights[i]
            keys[i], weights[i] = keys[middle], weights[middle]
            keys[middle], weights[middle] = key, weight
            middle += key > pivot
            greater += weight * (key > pivot)
        keys[high - 1], weights[high - 1] = keys[middle], weights[middle]
        keys[middle], weights[middle] = pivot, own
        if greater >= needed:
            high = middle
        elif greater + own >= needed:
            return middle + 1
        else:
            low, needed = middle + 1, needed - greater - own
    return low
