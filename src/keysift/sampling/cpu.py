"""Sampling on the CPU. It keeps the same tokens as `kernels.cuh`, and spends random numbers in the same way."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from keysift.arrays import Array
from keysift.runtime import jit, pool
from keysift.runtime.dtypes import BFLOAT16, FLOAT32
from keysift.runtime.intrinsics import multiply_high
from keysift.runtime.operation import Buffer
from keysift.sampling.cpu_numerics import philox
from keysift.sampling.cpu_rows import SPAN, STRETCH, list_best, mass_of, select, token_at, weigh_list, weigh_row, widen
from keysift.sampling.cpu_weights import (
    FULL_WEIGHT,
    INFINITY,
    ONE,
    ZERO,
    Scale,
    cut_by_ratio,
    holds,
    index_of,
    log_probability,
    lowest_cut,
    mass_needed,
    scale_of,
    share_of,
    value_of,
    weight_of,
)
from keysift.sampling.operation import FILTER, FILTERED_LOGPROBS, RAW_LOGPROBS, TOKENS, Options

_SHORTLIST = 1024
_ATTEMPTS_PER_POOL = 4
_GRAIN = 1_000_000
_PARAMETERS = np.dtype(
    [("top_k", "i8"), ("top_p", "f4"), ("temperature", "f4"), ("min_p", "f4"), ("seed", "i8"), ("offset", "i8")],
    align=True,
)


class _Scratch(NamedTuple):
    ranks: Array
    weights: Array
    sums: Array


def sample(options: Options, values: Buffer, *arguments: Any) -> None:
    name, job, _ = options
    arrays, (tokens, floats, stride), scalars, default = arguments[:6], arguments[6:9], arguments[9:15], arguments[15]
    rows, vocab = math.prod(values.shape[:-1]), values.shape[-1]
    parameters = np.empty(rows, _PARAMETERS)
    with np.errstate(all="ignore"):
        for field, array, scalar in zip(_PARAMETERS.names or (), arrays, scalars, strict=True):
            parameters[field] = scalar if array is None else array.numbers
    streams = np.zeros(rows, np.int64) if arrays[4] is not None and arrays[4].shape else np.arange(rows)
    extent = (rows - 1) * stride + vocab if rows and vocab else 0
    is_wide = values.dtype is FLOAT32
    source = values.view(np.float32, extent * is_wide), values.view(np.uint16, extent * (not is_wide))
    drawn = np.full(rows, default, np.int64)
    out = np.empty(0, np.float32) if floats is None else floats.numbers
    parts = min(pool.parts_for(rows * (vocab + 1000), _GRAIN), max(rows, 1))
    top_ks = parameters["top_k"]
    room = (
        vocab if job >= FILTERED_LOGPROBS else min(vocab, 2 * int(top_ks.max(initial=1, where=top_ks < vocab)) + SPAN)
    )
    shape = stride, vocab, room, values.dtype is BFLOAT16
    pool.run(_KERNELS[job], parts, *source, *shape, name == "logits", parameters, streams, drawn, out)
    if tokens is not None:
        tokens.numbers[:] = drawn


@jit.helper
def _filters(given: Any, vocab: int) -> tuple[int, Any, Any, Any]:
    """Off, they are 0, 1, 1 and 0; every way to keep the first token alone becomes a top-k of 1."""
    temperature = given.temperature if given.temperature > 0 else ONE
    if given.top_p <= 0 or given.temperature <= 0 or given.min_p > 1:
        return 1, ONE, temperature, ZERO
    top_k = given.top_k if 0 < given.top_k < vocab else 0
    return top_k, given.top_p if given.top_p < 1 else ONE, temperature, given.min_p if given.min_p > 0 else ZERO


@jit.helper
def _ends(ranks: Array, count: int) -> tuple[int, int]:
    """The best and the worst of a list."""
    best = worst = ranks[0]
    for i in range(count):
        best, worst = max(best, ranks[i]), min(worst, ranks[i])
    return best, worst


@jit.helper
def _keep(scale: Scale, needed: int, least: int, scratch: _Scratch, count: int) -> tuple[int, int]:
    """Shorten the list to the cut `least` and, unless that is 0, to the mass `needed`. Gives its length and mass."""
    ranks, weights, _ = scratch
    count, mass = weigh_list(scale, least, ranks, weights, count)
    if needed:
        count, mass = weigh_list(scale, least, ranks, weights, select(ranks, weights, count, needed))
    return count, mass


@jit.helper
def _cut_exactly(row: Array, scale: Scale, top_k: int, top_p: Any, least: int, scratch: _Scratch) -> tuple[int, int]:
    """The cut and the mass of what top-p and the cut of min-p, `least`, leave of a prefix of any length."""
    low = max(top_k, least)
    total = weigh_row(row, scale, top_k if top_p < 1 else low, scratch.sums)
    if top_p == 1:
        return low, total
    low = max(low, cut_by_ratio(scale, (1.0 - top_p) / (4.0 * len(row))))
    count = list_best(row, low, len(row), scratch.ranks, scratch.weights)
    count, mass = _keep(scale, mass_needed(top_p, total), low, scratch, count)
    return _ends(scratch.ranks, count)[1], mass


@jit.helper
def _draw_by_rejection(
    row: Array, scale: Scale, top_k: int, top_p: Any, least: int, stream: tuple[int, int, int], sums: Array
) -> Any:
    """See `rejection.cuh`."""
    needed, attempt = 0, np.int64(0)
    cut = top_k if top_p < 1 else max(top_k, least)
    while True:
        pooled, total = cut, weigh_row(row, scale, cut, sums)
        if top_p < 1 and not needed:
            needed = mass_needed(top_p, total)
        cut = max(cut, least)
        for _ in range(_ATTEMPTS_PER_POOL if cut == pooled else 0):
            point = np.int64(multiply_high(philox(stream[0], stream[1], stream[2], attempt), total))
            token = token_at(row, scale, pooled, sums, point)
            attempt += 1
            if not needed:
                return token
            if token >= cut:
                if total - weight_of(scale, value_of(token)) < needed or mass_of(row, scale, token + 1) < needed:
                    return token
                cut = token + 1


@jit.helper
def _write_filtered(row: Array, scale: Scale, cut: int, mass: int, out: Array) -> None:
    for i in range(len(row)):
        value = row[i]
        if scale.logits:
            kept, dropped = value if value == INFINITY else value / scale.temperature, -INFINITY
        else:
            kept, dropped = share_of(scale, value) * FULL_WEIGHT / np.float32(mass), ZERO
        out[i] = kept if holds(cut, value, i) else dropped


def _kernel_for(job: int) -> Any:
    @jit.kernel
    def sample_rows(
        part: int, parts: int, floats: Array, halves: Array, stride: int, vocab: int, room: int, is_bfloat16: bool,
        logits: bool, parameters: Array, streams: Array, tokens: Array, out: Array,
    ) -> None:  # fmt: skip
        # Large allocations are fresh pages, and faulting those in makes threads wait for each other.
        ranks, weights = np.empty(room, np.int64), np.empty(room, np.int64)
        row = np.empty(vocab if len(halves) else 0, np.float32)
        scratch = _Scratch(ranks, weights, np.empty((vocab + STRETCH - 1) // STRETCH, np.int64))
        for number in range(len(tokens) * part // parts, len(tokens) * (part + 1) // parts):
            start, given = number * stride, parameters[number]
            if len(halves):
                widen(halves[start : start + vocab], is_bfloat16, row)
            else:
                row = floats[start : start + vocab]
            k, top_p, temperature, min_p = _filters(given, vocab)
            stream = given.seed, given.offset, streams[number]

            count = list_best(row, lowest_cut(logits), max(k, 1), ranks, weights)
            if count == 0:
                if job == FILTER:
                    _write_filtered(row, scale_of(logits, ONE, ONE), lowest_cut(logits), 1, out[number * vocab :])
                elif job != TOKENS:
                    out[number] = -INFINITY
                continue
            best, worst = _ends(ranks, count)
            scale = scale_of(logits, value_of(best), temperature)
            top_k = max(scale.everything, worst if k else 0)
            least = max(scale.everything, cut_by_ratio(scale, np.float64(min_p)) if min_p else 0)

            token = cut = mass = 0
            if 0 < k <= _SHORTLIST:
                count, mass = weigh_list(scale, top_k, ranks, weights, count)
                count, mass = _keep(scale, mass_needed(top_p, mass) if top_p < 1 else 0, least, scratch, count)
                if job == FILTER:
                    cut = _ends(ranks, count)[1]
                else:
                    point = np.int64(multiply_high(philox(stream[0], stream[1], stream[2], np.int64(0)), mass))
                    token = ranks[select(ranks, weights, count, point + 1) - 1]
            else:
                if job != FILTER:
                    token = _draw_by_rejection(row, scale, top_k, top_p, least, stream, scratch.sums)
                if job >= FILTERED_LOGPROBS:
                    cut, mass = _cut_exactly(row, scale, top_k, top_p, least, scratch)

            if job == FILTER:
                _write_filtered(row, scale, cut, mass, out[number * vocab :])
                continue
            tokens[number] = index_of(token)
            if job == RAW_LOGPROBS:
                scale = scale_of(logits, scale.top, ONE)
                mass = weigh_row(row, scale, scale.everything, scratch.sums)
            if job != TOKENS:
                out[number] = log_probability(scale, value_of(token), mass)

    return sample_rows


_KERNELS = [_kernel_for(job) for job in range(FILTER + 1)]
