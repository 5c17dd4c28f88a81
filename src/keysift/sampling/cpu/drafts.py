"""Judges drafts against the distributions that they came from. `cuda/drafts.cuh` is its twin."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.cpu.philox import philox
from keysift.sampling.cpu.kernels import random_point
from keysift.sampling.cpu.rows import Source, group_maxima, load_row, token_at, weigh_row
from keysift.sampling.cpu.thresholds import new_scratch
from keysift.sampling.cpu.weights import (
    FULL_WEIGHT,
    ONE,
    ZERO,
    Scale,
    holds,
    index_of,
    lowest_threshold,
    scale_of,
    share_of,
    value_of,
    weight_of,
)
from keysift.sampling.layout import ACCEPTANCE_ATTEMPT


@jit.helper
def _probability(scale: Scale, threshold: int, factor: Any, row: Array, index: int) -> Any:
    share = share_of(scale, row[index]) * factor
    return share if holds(threshold, row[index], index) else ZERO


@jit.parallel
def judge_drafts(
    part: int, parts: int, arrays: tuple[Any, ...], draft_arrays: tuple[Any, ...], draft_logits: bool, requests: Array,
    numbers: Array, drafts: Array, draft_starts: Array, replaced: Array,
) -> None:  # fmt: skip
    """Changes each draw's token to its draft or to that draft's replacement."""
    source, drafter = Source(*arrays), Source(*draft_arrays)
    buffer, draft_buffer = np.empty(source.buffer_length, np.float32), np.empty(drafter.buffer_length, np.float32)
    scratch, residual = new_scratch(source.vocab, 0), np.empty(source.vocab, np.float32)
    unscaled = scale_of(False, np.float32(0.5), ONE)
    for number in numbers[part::parts]:
        request, draft = requests[number], drafts[number]
        row = load_row(source, request.start, number, buffer)
        drafted = load_row(drafter, draft_starts[number], number, draft_buffer)
        group_maxima(drafted, scratch.maxima)
        top = scratch.maxima[0]
        for value in scratch.maxima:
            top = max(top, value)
        p, q = scale_of(True, request.top, request.temperature), scale_of(draft_logits, top, ONE)
        p_factor, q_factor = FULL_WEIGHT / np.float32(request.mass), ZERO
        if top >= value_of(lowest_threshold(draft_logits)):
            q_factor = FULL_WEIGHT / np.float32(weigh_row(drafted, q, q.everything, scratch.sums))
        of_target = _probability(p, request.threshold, p_factor, row, draft) if weight_of(p, row[draft]) else ZERO
        noise = np.uint64(philox(request.seed, request.offset, request.stream, np.int64(ACCEPTANCE_ATTEMPT)))
        uniform = np.float64(noise >> np.uint64(11)) * 2.0**-53
        replaced[number] = not uniform * _probability(q, q.everything, q_factor, drafted, draft) < of_target
        request.token = draft
        while replaced[number]:  # If nothing is left of p, the second turn draws from p itself.
            for i in range(len(row)):
                left = _probability(p, request.threshold, p_factor, row, i)
                residual[i] = left - _probability(q, q.everything, q_factor, drafted, i)
            total = weigh_row(residual, unscaled, unscaled.everything, scratch.sums)
            if total:
                point = random_point(request, np.int64(ACCEPTANCE_ATTEMPT + 1), total)
                request.token = index_of(token_at(residual, unscaled, unscaled.everything, scratch.sums, point))
                break
            q_factor = ZERO
