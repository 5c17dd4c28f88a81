"""Runs the sampling operations on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.cpu import pool
from keysift.sampling.cpu.drafts import judge_drafts
from keysift.sampling.cpu.kernels import kernel_for
from keysift.sampling.cpu.logprobs import score_rows
from keysift.sampling.cpu.requests import Draws
from keysift.sampling.cpu.thresholds import room_for
from keysift.sampling.layout import LAST_INDEX
from keysift.sampling.options import FILTER, FILTERED_LOGPROBS, OVER_ALL, TOKENS, Call, Options
from keysift.sampling.tuning import CPU_GRAIN, MAX_SORTED_K


def sample(options: Options, *arguments: Any) -> None:
    call = Call.of(options, *arguments)
    draws, outputs = Draws(call), call.outputs
    source = draws.source(call.inputs.values, *call.scalars[:3], editor=draws.editor())
    out = outputs.floats.numbers if outputs.floats else np.empty(draws.count * (call.draw_job != TOKENS), np.float32)
    _draw(draws, source, out)
    tokens = draws.requests["token"]
    if call.inputs.drafts:
        return _verify(draws, source)
    if options.job == FILTER:
        out.reshape(draws.count, draws.vocab)[tokens < 0] = -np.inf if options.name == "logits" else 0
        return None
    outputs.tokens.numbers[:] = np.where(tokens < 0, np.int64(call.scalars.default), tokens)
    if outputs.floats:
        out[tokens < 0] = -np.inf
    return _score(draws, source) if call.is_scored else None


def _parts(rows: int, work_per_row: int) -> int:
    return max(1, min(pool.parts_for(rows * work_per_row, CPU_GRAIN), rows))


def _draw(draws: Draws, source: tuple[Any, ...], out: Array) -> None:
    job, options, top_k, vocab = draws.call.draw_job, draws.call.options, draws.requests["top_k"], draws.vocab
    is_short = (top_k > 0) & (top_k <= MAX_SORTED_K)
    left = np.count_nonzero(draws.exists)
    for short in True, False:
        if not left:
            return
        (numbers,) = ((is_short == short) & draws.exists).nonzero()
        left -= len(numbers)
        if len(numbers):
            largest_k = int(top_k[numbers].max())
            room = room_for(largest_k, vocab) if short or job < FILTERED_LOGPROBS else vocab
            work = vocab * (1 if short else 2) + 150 * largest_k + 200
            turns = np.zeros(1, np.int64), max(1, CPU_GRAIN // (16 * work))
            arguments = source, options.name == "logits", options.over, room, draws.requests, numbers, *turns, out
            kernel = kernel_for(job, short, not short or options.over == OVER_ALL)
            pool.run(kernel, _parts(len(numbers), work), *arguments)


def _score(draws: Draws, source: tuple[Any, ...]) -> None:
    call, outputs, count = draws.call, draws.call.outputs, draws.call.options.top_count or 0
    is_filtered = call.options.job == FILTERED_LOGPROBS
    if not is_filtered:
        source = draws.source(call.inputs.values, *call.scalars[:3], editor=draws.editor(mask_only=True))
    ranks, keys = np.zeros(draws.count, np.int64), np.zeros((draws.count, count), np.int64)
    logprobs, (numbers,) = np.full(keys.shape, -np.inf, np.float32), draws.exists.nonzero()
    pool.run(
        score_rows, _parts(len(numbers), 2 * draws.vocab + 150 * count), source, is_filtered,
        room_for(count, draws.vocab), draws.requests, numbers, outputs.floats.numbers, ranks, keys, logprobs,
    )  # fmt: skip
    if outputs.ranks:
        order = np.argsort(-keys)
        outputs.ranks.numbers[:] = ranks
        outputs.top_tokens.numbers[:] = np.take_along_axis(np.where(keys, ~keys & LAST_INDEX, -1), order, 1).ravel()
        outputs.top_logprobs.numbers[:] = np.take_along_axis(logprobs, order, 1).ravel()


def _verify(draws: Draws, source: tuple[Any, ...]) -> None:
    call, tokens, replaced = draws.call, draws.requests["token"], np.zeros(draws.count, bool)
    if call.inputs.draft_values:
        with np.errstate(all="ignore"):
            is_greedy = np.float32(draws.parameter("temperature")) <= 0
        (numbers,) = ((draws.drafts >= 0) & (tokens >= 0) & ~is_greedy).nonzero()
        stride = call.scalars.draft_values_stride
        pool.run(
            judge_drafts, _parts(len(numbers), 4 * draws.vocab), source, draws.source(call.inputs.draft_values, stride),
            call.options.draft_name == "logits", draws.requests, numbers, draws.drafts,
            (np.arange(draws.count) - draws.request) * stride, replaced,
        )  # fmt: skip
    stops = (tokens < 0) | (tokens != draws.drafts) | replaced
    chains = tokens.reshape(-1, call.positions).copy()
    chains[:, 1:][np.logical_or.accumulate(stops.reshape(chains.shape), 1)[:, :-1]] = -1
    call.outputs.tokens.numbers[:], call.outputs.lengths.numbers[:] = chains.ravel(), (chains >= 0).sum(1)
