"""The drawn token's logprob and rank, and the top logprobs of its row. `cuda/logprobs.cuh` is its twin."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.sampling.cpu.rows import Source, load_row, weigh_row
from keysift.sampling.cpu.thresholds import list_top_k, new_scratch
from keysift.sampling.cpu.weights import ONE, holds, key_of, log_probability, lowest_threshold, scale_of, value_of
from keysift.sampling.layout import LAST_INDEX


@jit.parallel
def score_rows(
    part: int, parts: int, arrays: tuple[Any, ...], is_filtered: bool, room: int, requests: Array, numbers: Array,
    logprobs: Array, ranks: Array, top_keys: Array, top_logprobs: Array,
) -> None:  # fmt: skip
    """Writes each row's best tokens as sort keys, in any order."""
    source = Source(*arrays)
    buffer, scratch = np.empty(source.buffer_length, np.float32), new_scratch(source.vocab, room)
    k = min(top_keys.shape[1], source.vocab)
    for number in numbers[len(numbers) * part // parts : len(numbers) * (part + 1) // parts]:
        request = requests[number]
        row = load_row(source, request.start, number, buffer)
        count, best, _ = list_top_k(row, lowest_threshold(True), k, scratch)
        if count == 0:
            continue
        scale = scale_of(True, value_of(best), request.temperature if is_filtered else ONE)
        threshold, mass = request.threshold, request.mass
        if not is_filtered:
            threshold, mass = scale.everything, weigh_row(row, scale, scale.everything, scratch.sums)
        for i in range(min(count, k)):
            if scratch.keys[i] >= threshold:
                top_keys[number, i] = scratch.keys[i]
                top_logprobs[number, i] = log_probability(scale, value_of(scratch.keys[i]), mass)
        if request.token >= 0:
            logprobs[number] = log_probability(scale, row[request.token], mass)
            threshold, rank = max(key_of(row[request.token], LAST_INDEX), threshold if is_filtered else 0), 0
            for i in range(len(row)):
                rank += holds(threshold, row[i], i)
            ranks[number] = rank
