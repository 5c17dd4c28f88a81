"""Sampling on the CPU. It keeps the same tokens as `cuda/kernels.cuh`, and spends random numbers in the same way."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.cpu.intrinsics import fetch_and_add, multiply_high
from keysift.cpu.philox import philox
from keysift.cpu.weighted_select import weighted_select
from keysift.sampling.cpu.rows import Source, load_row, mass_of, token_at, weigh_list, weigh_row
from keysift.sampling.cpu.thresholds import ends, exact_threshold, keep, list_top_k, new_scratch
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
from keysift.sampling.options import FILTER, FILTERED_LOGPROBS, OVER_ALL, OVER_TOP_K_AND_MIN_P, RAW_LOGPROBS
from keysift.sampling.tuning import ATTEMPTS_PER_POOL


@jit.helper
def random_point(request: Any, attempt: Any, mass: int) -> Any:
    """Returns a random integer below `mass`."""
    return np.int64(multiply_high(philox(request.seed, request.offset, request.stream, attempt), mass))


@jit.helper
def _draw_by_rejection(row: Array, scale: Scale, top_k: int, least: int, needed: int, request: Any, sums: Array) -> Any:
    """Draws as `cuda/rejection.cuh` does, which explains the method. Returns the token and top-p's mass."""
    top_p, attempt = request.top_p, np.int64(0)
    threshold = top_k if top_p < 1 and not needed else max(top_k, least)
    while True:
        pooled, total = threshold, weigh_row(row, scale, threshold, sums)
        if top_p < 1 and not needed:
            needed = mass_needed(top_p, total)
        threshold = max(threshold, least)
        for _ in range(ATTEMPTS_PER_POOL if threshold == pooled else 0):
            token = token_at(row, scale, pooled, sums, random_point(request, attempt, total))
            attempt += 1
            if not needed:
                return token, needed
            if token >= threshold:
                if total - weight_of(scale, value_of(token)) < needed or mass_of(row, scale, token + 1) < needed:
                    return token, needed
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
def kernel_for(job: int, short: bool, may_weigh_all: bool) -> Any:
    """The two methods are separate kernels, so that a first call compiles only the one that it needs."""
    has_logprobs = job in (RAW_LOGPROBS, FILTERED_LOGPROBS)

    @jit.parallel
    def sample_rows(
        part: int, parts: int, arrays: tuple[Any, ...], logits: bool, over: int, room: int, requests: Array,
        numbers: Array, claimed: Array, batch: int, out: Array,
    ) -> None:  # fmt: skip
        source = Source(*arrays)
        vocab, buffer = source.vocab, np.empty(source.buffer_length, np.float32)
        scratch = new_scratch(vocab, room)
        keys, weights = scratch.keys, scratch.weights
        turn = -1
        while True:
            turn = turn + 1 if (turn + 1) % batch else fetch_and_add(claimed, 0, batch)
            if turn >= len(numbers):
                break
            number = numbers[turn]
            request = requests[number]
            k, top_p = request.top_k, request.top_p
            row = load_row(source, request.start, number, buffer)
            count, best, worst = list_top_k(row, lowest_threshold(logits), k, scratch)
            if count == 0:
                continue
            scale = scale_of(logits, value_of(best), request.temperature)
            top_k = max(scale.everything, worst if k else 0)
            least = max(scale.everything, threshold_by_ratio(scale, np.float64(request.min_p)) if request.min_p else 0)
            token = threshold = mass = needed = np.int64(0)
            if over == OVER_TOP_K_AND_MIN_P:
                top_k = max(top_k, least)
            if may_weigh_all:  # noqa: SIM102 (Numba drops only a plain branch before it compiles.)
                if over == OVER_ALL and k and top_p < 1:
                    needed = mass_needed(top_p, weigh_row(row, scale, scale.everything, scratch.sums))

            if short:
                count, mass = weigh_list(scale, top_k, keys, weights, count)
                needed = mass_needed(top_p, mass) if top_p < 1 and not needed else needed
                count, mass = keep(scale, needed, least, scratch, count)
                if job >= FILTERED_LOGPROBS:
                    threshold = ends(keys, count)[1]
                if job != FILTER:
                    point = random_point(request, np.int64(0), mass)
                    token = keys[weighted_select(keys, weights, count, point + 1) - 1]
            else:
                if job != FILTER:
                    token, needed = _draw_by_rejection(row, scale, top_k, least, needed, request, scratch.sums)
                if job >= FILTERED_LOGPROBS:
                    threshold, mass = exact_threshold(row, scale, top_k, top_p, least, needed, scratch)

            if job == FILTER:
                _write_filtered(row, scale, threshold, mass, out[number * vocab :])
            request.token, request.threshold, request.mass = index_of(token), threshold, mass
            request.top = scale.top
            if job == RAW_LOGPROBS:
                scale = scale_of(logits, scale.top, ONE)
                mass = weigh_row(row, scale, scale.everything, scratch.sums)
            if has_logprobs:
                out[number] = log_probability(scale, value_of(token), mass)

    return sample_rows
