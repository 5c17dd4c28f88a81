"""Sampling on the CPU. It keeps the same tokens as `kernels.cuh`, and spends random numbers in the same way."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keysift.arrays import Array
from keysift.core.dtypes import BFLOAT16, FLOAT32
from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.intrinsics import fetch_and_add, multiply_high
from keysift.sampling.cpu_numerics import philox
from keysift.sampling.cpu_rows import (
    SPAN,
    STRETCH,
    fold,
    list_best,
    mass_of,
    select,
    token_at,
    weigh_list,
    weigh_row,
    widen,
)
from keysift.sampling.cpu_weights import (
    FULL_WEIGHT,
    INFINITY,
    LAST_INDEX,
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
from keysift.sampling.operation import FILTER, FILTERED_LOGPROBS, PARAMETERS, RAW_LOGPROBS, TOKENS, Options

_SHORTLIST = 1024
_ATTEMPTS_PER_POOL = 4
_GROUPS = 256
_GRAIN = 200_000
"""Tokens that are worth a thread."""
_REQUEST = np.dtype(
    {"names": [*PARAMETERS, "row", "stream"], "formats": ["i8", "f4", "f4", "f4", "i8", "i8", "i8", "i8"]}, align=True
)


class _Scratch(NamedTuple):
    ranks: Array
    weights: Array
    sums: Array
    tops: Array


def sample(options: Options, values: Buffer, *arguments: Any) -> None:
    name, job, _ = options
    arrays, (tokens, floats, stride), scalars, default = arguments[:6], arguments[6:9], arguments[9:15], arguments[15]
    rows, vocab = math.prod(values.shape[:-1]), values.shape[-1]
    requests = _requests(rows, vocab, arrays, scalars)
    extent = (rows - 1) * stride + vocab if rows and vocab else 0
    is_wide = values.dtype is FLOAT32
    source = values.view(np.float32, extent * is_wide), values.view(np.uint16, extent * (not is_wide))
    form = stride, vocab, values.dtype is BFLOAT16, name == "logits"
    drawn = np.full(rows, default, np.int64)
    out = np.empty(0, np.float32) if floats is None else floats.numbers
    # The two methods are separate kernels, so that a first call compiles only the one that it needs.
    is_short = (requests["top_k"] > 0) & (requests["top_k"] <= _SHORTLIST)
    for short, group in ((True, requests[is_short]), (False, requests[~is_short])):
        if len(group):
            largest_k = int(group["top_k"].max())
            room = min(vocab, 2 * max(largest_k, 1) + SPAN) if short or job < FILTERED_LOGPROBS else vocab
            work = len(group) * (vocab * (1 if short else 2) + 150 * largest_k + 1000)
            parts = min(pool.parts_for(work, _GRAIN), len(group))
            pool.run(_kernel_for(job, short), parts, *source, *form, room, group, np.zeros(1, np.int64), drawn, out)
    if tokens is not None:
        tokens.numbers[:] = drawn


def _requests(rows: int, vocab: int, arrays: Sequence[Buffer | None], scalars: Sequence[float]) -> Array:
    """Each row's parameters. Off, the filters are 0, 1, 1 and 0; keeping the first token alone becomes a top-k of 1."""
    requests = np.empty(rows, _REQUEST)
    with np.errstate(all="ignore"):
        for field, array, scalar in zip(PARAMETERS, arrays, scalars, strict=True):
            requests[field] = scalar if array is None else array.numbers
    top_k, top_p, temperature, min_p = (requests[field] for field in PARAMETERS[:4])
    is_greedy = (top_p <= 0) | (temperature <= 0) | (min_p > 1)
    top_k[(top_k < 0) | (top_k >= vocab)] = 0
    top_k[is_greedy] = 1
    top_p[is_greedy | ~(top_p < 1)] = 1
    temperature[~(temperature > 0)] = 1
    min_p[is_greedy | ~(min_p > 0)] = 0
    seeds = arrays[PARAMETERS.index("seed")]
    requests["row"] = np.arange(rows)
    requests["stream"] = 0 if seeds is not None and seeds.shape else requests["row"]
    return requests


@jit.helper
def _ends(ranks: Array, count: int) -> tuple[int, int]:
    """The best and the worst of a list."""
    best, worst = 0, 1 << 62
    for i in range(count):
        best, worst = max(best, ranks[i]), min(worst, ranks[i])
    return best, worst


@jit.helper
def _list_top_k(row: Array, cut: int, k: int, scratch: _Scratch) -> tuple[int, int, int]:
    """List the best `k` tokens within a cut; give their number, the best and the worst. For 0, only the best value.

    The same search runs first on the tops of disjoint groups, whose k-th is a cut that leaves little of the row.
    """
    source = scratch.tops[: _GROUPS + 4 * k // SPAN * SPAN]
    fold(row, source)
    while True:
        count = list_best(source, cut, k if k else 1, scratch.ranks, scratch.weights)
        best, worst = _ends(scratch.ranks, count)
        if k == 0 or len(source) == len(row):  # As many groups as tokens are the row itself.
            return count, best, worst
        source, cut = row, worst & ~LAST_INDEX if count == k else cut


@jit.helper
def _keep(scale: Scale, needed: int, least: int, scratch: _Scratch, count: int) -> tuple[int, int]:
    """Shorten the list to the cut `least` and, unless that is 0, to the mass `needed`. Gives its length and mass."""
    ranks, weights = scratch.ranks, scratch.weights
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
def _point(request: Any, attempt: Any, mass: int) -> Any:
    """A random integer below `mass`."""
    return np.int64(multiply_high(philox(request.seed, request.offset, request.stream, attempt), mass))


@jit.helper
def _draw_by_rejection(row: Array, scale: Scale, top_k: int, least: int, request: Any, sums: Array) -> Any:
    """See `rejection.cuh`."""
    top_p, needed, attempt = request.top_p, 0, np.int64(0)
    cut = top_k if top_p < 1 else max(top_k, least)
    while True:
        pooled, total = cut, weigh_row(row, scale, cut, sums)
        if top_p < 1 and not needed:
            needed = mass_needed(top_p, total)
        cut = max(cut, least)
        for _ in range(_ATTEMPTS_PER_POOL if cut == pooled else 0):
            token = token_at(row, scale, pooled, sums, _point(request, attempt, total))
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


@functools.cache
def _kernel_for(job: int, short: bool) -> Any:
    @jit.parallel
    def sample_rows(
        part: int, parts: int, floats: Array, halves: Array, stride: int, vocab: int, is_bfloat16: bool, logits: bool,
        room: int, requests: Array, claimed: Array, tokens: Array, out: Array,
    ) -> None:  # fmt: skip
        ranks, weights = np.empty(room, np.int64), np.empty(room, np.int64)
        row = np.empty(vocab if len(halves) else 0, np.float32)
        sums = np.empty((vocab + STRETCH - 1) // STRETCH, np.int64)
        scratch = _Scratch(ranks, weights, sums, np.empty(min(vocab, _GROUPS + 2 * room), np.float32))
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

            count, best, worst = _list_top_k(row, lowest_cut(logits), k, scratch)
            if count == 0:
                if job == FILTER:
                    out[number * vocab : (number + 1) * vocab] = -INFINITY if logits else ZERO
                elif job != TOKENS:
                    out[number] = -INFINITY
                continue
            scale = scale_of(logits, value_of(best), request.temperature)
            top_k = max(scale.everything, worst if k else 0)
            least = max(scale.everything, cut_by_ratio(scale, np.float64(request.min_p)) if request.min_p else 0)

            token = cut = mass = 0
            if short:
                count, mass = weigh_list(scale, top_k, ranks, weights, count)
                count, mass = _keep(scale, mass_needed(top_p, mass) if top_p < 1 else 0, least, scratch, count)
                if job == FILTER:
                    cut = _ends(ranks, count)[1]
                else:
                    token = ranks[select(ranks, weights, count, _point(request, np.int64(0), mass) + 1) - 1]
            else:
                if job != FILTER:
                    token = _draw_by_rejection(row, scale, top_k, least, request, scratch.sums)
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
