"""Finds what top-k, top-p and min-p keep of a row, by weighted quickselect."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.cpu.weighted_select import weighted_select
from keysift.sampling.cpu.rows import group_maxima, list_best, weigh_list, weigh_row
from keysift.sampling.cpu.weights import Scale, key_of, mass_needed, threshold_by_ratio
from keysift.sampling.layout import LAST_INDEX
from keysift.sampling.tuning import CPU_GROUPS, CPU_SPAN, CPU_STRETCH


class Scratch(NamedTuple):
    keys: Array
    weights: Array
    sums: Array
    maxima: Array


@jit.kernel
def new_scratch(vocab: int, room: int) -> Scratch:
    """Returns what one thread needs for lists of up to `room` tokens."""
    sums = np.empty((vocab + CPU_STRETCH - 1) // CPU_STRETCH, np.int64)
    maxima = np.empty(min(vocab, CPU_GROUPS + 2 * room), np.float32)
    return Scratch(np.empty(room, np.int64), np.empty(room, np.int64), sums, maxima)


def room_for(k: int, vocab: int) -> int:
    return min(vocab, 2 * max(k, 1) + CPU_SPAN)


@jit.helper
def ends(keys: Array, count: int) -> tuple[int, int]:
    """Returns the best and the worst sort key of a list."""
    best, worst = 0, 1 << 62
    for i in range(count):
        best, worst = max(best, keys[i]), min(worst, keys[i])
    return best, worst


@jit.helper
def list_top_k(row: Array, threshold: int, k: int, scratch: Scratch) -> tuple[int, int, int]:
    """Lists the best `k` tokens within a threshold, and returns their number, the best and the worst.

    The same search runs first on the maxima of disjoint groups, whose k-th leaves little of the row.
    For a `k` of 0, it finds only the best value.
    """
    source = scratch.maxima[: CPU_GROUPS + 4 * k // CPU_SPAN * CPU_SPAN]
    group_maxima(row, source)
    if k == 0:
        best = 0
        for i in range(len(source)):
            best = max(best, key_of(source[i], 0))
        return 1 if best >= threshold else 0, best, best
    while True:
        count = list_best(source, threshold, k, scratch.keys, scratch.weights)
        best, worst = ends(scratch.keys, count)
        if len(source) == len(row):  # As many groups as tokens are the row itself.
            return count, best, worst
        source, threshold = row, worst & ~LAST_INDEX if count == k else threshold


@jit.helper
def keep(scale: Scale, needed: int, least: int, scratch: Scratch, count: int) -> tuple[int, int]:
    """Shortens the list to the threshold `least` and to a nonzero mass `needed`. Returns its length and mass."""
    keys, weights = scratch.keys, scratch.weights
    count, mass = weigh_list(scale, least, keys, weights, count)
    if needed:
        count, mass = weigh_list(scale, least, keys, weights, weighted_select(keys, weights, count, needed))
    return count, mass


@jit.helper
def exact_threshold(
    row: Array, scale: Scale, top_k: int, top_p: Any, least: int, needed: int, scratch: Scratch
) -> tuple[int, int]:
    """Returns the threshold and the mass of what top-p and min-p's threshold, `least`, leave of any prefix.

    Top-p's mass is `needed`, or if that is zero, its share of the prefix `top_k`.
    """
    low = max(top_k, least)
    if not needed:
        total = weigh_row(row, scale, top_k if top_p < 1 else low, scratch.sums)
        if top_p == 1:
            return low, total
        needed = mass_needed(top_p, total)
    low = max(low, threshold_by_ratio(scale, (1.0 - top_p) / (4.0 * len(row))))
    count = list_best(row, low, len(row), scratch.keys, scratch.weights)
    count, mass = keep(scale, needed, low, scratch, count)
    return ends(scratch.keys, count)[1], mass
