"""Sampling on the CPU. It keeps the same tokens as `cuda/kernels.cuh`, and spends random numbers in the same way."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from keysift.backends import Array
from keysift.core.dtypes import BFLOAT16, FLOAT32
from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.intrinsics import fetch_and_add, multiply_high
from keysift.cpu.philox import philox
from keysift.cpu.weighted_select import weighted_select
from keysift.sampling.cpu.rows import group_maxima, list_best, mass_of, token_at, weigh_list, weigh_row, widen
from keysift.sampling.cpu.weights import (
    FULL_WEIGHT,
    INFINITY,
    ONE,
    ZERO,
    Scale,
    holds,
    index_of,
    log_probability,
    lowest_threshold,
    mass_needed,
    scale_of,
    share_of,
    threshold_by_ratio,
    value_of,
    weight_of,
)
from keysift.sampling.layout import LAST_INDEX
from keysift.sampling.ops import FILTER, FILTERED_LOGPROBS, PARAMETERS, RAW_LOGPROBS, TOKENS, Options
from keysift.sampling.tuning import ATTEMPTS_PER_POOL, CPU_GRAIN, CPU_GROUPS, CPU_SPAN, CPU_STRETCH, MAX_SORTED_K

_REQUEST = np.dtype(
    {"names": [*PARAMETERS, "row", "stream"], "formats": ["i8", "f4", "f4", "f4", "i8", "i8", "i8", "i8"]}, align=True
)


class _Scratch(NamedTuple):
    keys: Array
    weights: Array
    sums: Array
    maxima: Array


def sample(
    options: Options, values: Buffer, top_ks: Buffer | None, top_ps: Buffer | None, temperatures: Buffer | None,
    min_ps: Buffer | None, seeds: Buffer | None, offsets: Buffer | None, tokens: Buffer | None, floats: Buffer | None,
    stride: int, top_k: int, top_p: float, temperature: float, min_p: float, seed: int, offset: int, default: int,
) -> None:  # fmt: skip
    job, rows, vocab = options.job, math.prod(values.shape[:-1]), values.shape[-1]
    requests = _requests(
        rows, vocab, top_k=top_ks or top_k, top_p=top_ps or top_p, temperature=temperatures or temperature,
        min_p=min_ps or min_p, seed=seeds or seed, offset=offsets or offset,
    )  # fmt: skip
    extent = (rows - 1) * stride + vocab if rows and vocab else 0
    is_wide = values.dtype is FLOAT32
    source = values.view(np.float32, extent * is_wide), values.view(np.uint16, extent * (not is_wide))
    form = stride, vocab, values.dtype is BFLOAT16, options.name == "logits"
    drawn = np.full(rows, default, np.int64)
    out = np.empty(0, np.float32) if floats is None else floats.numbers
    # The two methods are separate kernels, so that a first call compiles only the one that it needs.
    is_short = (requests["top_k"] > 0) & (requests["top_k"] <= MAX_SORTED_K)
    for short, group in ((True, requests[is_short]), (False, requests[~is_short])):
        if len(group):
            largest_k = int(group["top_k"].max())
            room = min(vocab, 2 * max(largest_k, 1) + CPU_SPAN) if short or job < FILTERED_LOGPROBS else vocab
            work = len(group) * (vocab * (1 if short else 2) + 150 * largest_k + 1000)
            parts = min(pool.parts_for(work, CPU_GRAIN), len(group))
            pool.run(_kernel_for(job, short), parts, *source, *form, room, group, np.zeros(1, np.int64), drawn, out)
    if tokens is not None:
        tokens.numbers[:] = drawn


def _requests(rows: int, vocab: int, **parameters: Buffer | float) -> Array:
    """Returns each row's parameters, with the filters in the form that `Filters` in `cuda/parameters.cuh` gives."""
    requests = np.empty(rows, _REQUEST)
    with np.errstate(all="ignore"):
        for name, given in parameters.items():
            requests[name] = given.numbers if isinstance(given, Buffer) else given
    top_k, top_p, temperature, min_p = (requests[name] for name in ("top_k", "top_p", "temperature", "min_p"))
    is_greedy = (top_p <= 0) | (temperature <= 0) | (min_p > 1)
    top_k[(top_k < 0) | (top_k >= vocab)] = 0
    top_k[is_greedy] = 1
    top_p[is_greedy | ~(top_p < 1)] = 1
    temperature[~(temperature > 0)] = 1
    min_p[is_greedy | ~(min_p > 0)] = 0
    seeds = parameters["seed"]
    requests["row"] = np.arange(rows)
    requests["stream"] = 0 if isinstance(seeds, Buffer) and seeds.shape else requests["row"]
    return requests


@jit.helper
def _ends(keys: Array, count: int) -> tuple[int, int]:
    """Returns the best and the worst sort key of a list."""
    best, worst = 0, 1 << 62
    for i in range(count):
        best, worst = max(best, keys[i]), min(worst, keys[i])
    return best, worst


@jit.helper
def _list_top_k(row: Array, threshold: int, k: int, scratch: _Scratch) -> tuple[int, int, int]:
    """Lists the best `k` tokens within a threshold, and returns their number, the best and the worst.

    The same search runs first on the maxima of disjoint groups, whose k-th leaves little of the row.
    For a `k` of 0, it finds only the best value.
    """
    source = scratch.maxima[: CPU_GROUPS + 4 * k // CPU_SPAN * CPU_SPAN]
    group_maxima(row, source)
    while True:
        count = list_best(source, threshold, k if k else 1, scratch.keys, scratch.weights)
        best, worst = _ends(scratch.keys, count)
        if k == 0 or len(source) == len(row):  # As many groups as tokens are the row itself.
            return count, best, worst
        source, threshold = row, worst & ~LAST_INDEX if count == k else threshold


@jit.helper
def _keep(scale: Scale, needed: int, least: int, scratch: _Scratch, count: int) -> tuple[int, int]:
    """Shortens the list to the threshold `least` and to a nonzero mass `needed`. Returns its length and mass."""
    keys, weights = scratch.keys, scratch.weights
    count, mass = weigh_list(scale, least, keys, weights, count)
    if needed:
        count, mass = weigh_list(scale, least, keys, weights, weighted_select(keys, weights, count, needed))
    return count, mass


@jit.helper
def _exact_threshold(
    row: Array, scale: Scale, top_k: int, top_p: Any, least: int, scratch: _Scratch
) -> tuple[int, int]:
    """Returns the threshold and the mass of what top-p and min-p's threshold, `least`, leave of any prefix."""
    low = max(top_k, least)
    total = weigh_row(row, scale, top_k if top_p < 1 else low, scratch.sums)
    if top_p == 1:
        return low, total
    low = max(low, threshold_by_ratio(scale, (1.0 - top_p) / (4.0 * len(row))))
    count = list_best(row, low, len(row), scratch.keys, scratch.weights)
    count, mass = _keep(scale, mass_needed(top_p, total), low, scratch, count)
    return _ends(scratch.keys, count)[1], mass


@jit.helper
def _point(request: Any, attempt: Any, mass: int) -> Any:
    """Returns a random integer below `mass`."""
    return np.int64(multiply_high(philox(request.seed, request.offset, request.stream, attempt), mass))


@jit.helper
def _draw_by_rejection(row: Array, scale: Scale, top_k: int, least: int, request: Any, sums: Array) -> Any:
    """Draws as `cuda/rejection.cuh` does, which explains the method."""
    top_p, needed, attempt = request.top_p, 0, np.int64(0)
    threshold = top_k if top_p < 1 else max(top_k, least)
    while True:
        pooled, total = threshold, weigh_row(row, scale, threshold, sums)
        if top_p < 1 and not needed:
            needed = mass_needed(top_p, total)
        threshold = max(threshold, least)
        for _ in range(ATTEMPTS_PER_POOL if threshold == pooled else 0):
            token = token_at(row, scale, pooled, sums, _point(request, attempt, total))
            attempt += 1
            if not needed:
                return token
            if token >= threshold:
                if total - weight_of(scale, value_of(token)) < needed or mass_of(row, scale, token + 1) < needed:
                    return token
                threshold = token + 1


@jit.helper
def _write_filtered(row: Array, scale: Scale, threshold: int, mass: int, out: Array) -> None:
    for i in range(len(row)):
        value = row[i]
        if scale.logits:
            kept, dropped = value if value == INFINITY else value / scale.temperature, -INFINITY
        else:
            kept, dropped = share_of(scale, value) * FULL_WEIGHT / np.float32(mass), ZERO
        out[i] = kept if holds(threshold, value, i) else dropped


@functools.cache
def _kernel_for(job: int, short: bool) -> Any:
    @jit.parallel
    def sample_rows(
        part: int, parts: int, floats: Array, halves: Array, stride: int, vocab: int, is_bfloat16: bool, logits: bool,
        room: int, requests: Array, claimed: Array, tokens: Array, out: Array,
    ) -> None:  # fmt: skip
        keys, weights = np.empty(room, np.int64), np.empty(room, np.int64)
        row = np.empty(vocab if len(halves) else 0, np.float32)
        sums = np.empty((vocab + CPU_STRETCH - 1) // CPU_STRETCH, np.int64)
        scratch = _Scratch(keys, weights, sums, np.empty(min(vocab, CPU_GROUPS + 2 * room), np.float32))
        while True:
            turn = fetch_and_add(claimed, 0, 1)
            if turn >= len(requests):
                break
            request = requests[turn]
            number, k, top_p = request.row, request.top_k, request.top_p
            if len(halves):
                widen(halves, number * stride, is_bfloat16, row)
            else:
                row = floats[number * stride : number * stride + vocab]

            count, best, worst = _list_top_k(row, lowest_threshold(logits), k, scratch)
            if count == 0:
                if job == FILTER:
                    out[number * vocab : (number + 1) * vocab] = -INFINITY if logits else ZERO
                elif job != TOKENS:
                    out[number] = -INFINITY
                continue
            scale = scale_of(logits, value_of(best), request.temperature)
            top_k = max(scale.everything, worst if k else 0)
            least = max(scale.everything, threshold_by_ratio(scale, np.float64(request.min_p)) if request.min_p else 0)

            token = threshold = mass = 0
            if short:
                count, mass = weigh_list(scale, top_k, keys, weights, count)
                count, mass = _keep(scale, mass_needed(top_p, mass) if top_p < 1 else 0, least, scratch, count)
                if job == FILTER:
                    threshold = _ends(keys, count)[1]
                else:
                    token = keys[weighted_select(keys, weights, count, _point(request, np.int64(0), mass) + 1) - 1]
            else:
                if job != FILTER:
                    token = _draw_by_rejection(row, scale, top_k, least, request, scratch.sums)
                if job >= FILTERED_LOGPROBS:
                    threshold, mass = _exact_threshold(row, scale, top_k, top_p, least, scratch)

            if job == FILTER:
                _write_filtered(row, scale, threshold, mass, out[number * vocab :])
                continue
            tokens[number] = index_of(token)
            if job == RAW_LOGPROBS:
                scale = scale_of(logits, scale.top, ONE)
                mass = weigh_row(row, scale, scale.everything, scratch.sums)
            if job != TOKENS:
                out[number] = log_probability(scale, value_of(token), mass)

    return sample_rows
