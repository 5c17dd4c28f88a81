"""Edits one row of logits on the CPU. `cuda/edits.cuh` is its twin."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from keysift.cpu import jit
from keysift.cpu.half import as_float32, bits_of_float32
from keysift.cpu.intrinsics import copy_bytes, trailing_zeros, words_at
from keysift.cpu.memory import load, read, store
from keysift.sampling.cpu.weights import INFINITY, ONE, ZERO

# The editor's words are its own address, that of a record for each draw, and five words for each of these arrays.
ALLOWED, BIAS_IDS, BIAS_VALUES, COUNTS, PROMPT, DRAFTS = range(2, 32, 5)
ADDRESS, STRIDE, WIDTH, SIZE, IS_SIGNED = range(5)
"""These are an array's words. Its stride is in bytes, and an absent one has a width of 0."""
RECORD = ("set", "slot", "request", "position", "biases", "repetition", "frequency", "presence")
"""The last three are the bits of floats."""
EVERYTHING, NOTHING = -1, -2
"""These sets have no row."""

_BLOCK = 32
_ALL_BITS = (1 << _BLOCK) - 1
_RECORD_BYTES = 8 * len(RECORD)


@jit.helper
def _row(words: Any, array: int, number: int) -> Any:
    return words[array + ADDRESS] + number * words[array + STRIDE]


@jit.helper
def _integer(words: Any, array: int, row: int, index: int) -> Any:
    size = words[array + SIZE]
    spare = (64 - 8 * size) * words[array + IS_SIGNED]
    return read(row, index, size) << spare >> spare


@jit.helper
def _members(words: Any, array: int, row: int, first: int) -> Any:
    """Returns a bit for each token of a block, which says whether it is in a set."""
    width = words[array + WIDTH]
    if words[array + SIZE] == 4:
        return load(row + first // 8, np.uint32) if first < width * _BLOCK else 0
    bits = np.int64(0)
    for i in range(min(_BLOCK, width - first)):
        bits |= np.int64(load(row + first + i, np.uint8) != 0) << i
    return bits


@jit.helper
def _add_biases(words: Any, slot: int, length: int, row: int, vocab: int) -> None:
    """Goes backwards and starts from a token's saved logit each time, so that the first of equal ids counts."""
    ids, values, saved = _row(words, BIAS_IDS, slot), _row(words, BIAS_VALUES, slot), row + 4 * vocab
    for entry in range(length):
        token = _integer(words, BIAS_IDS, ids, entry)
        if 0 <= token < vocab:
            store(saved + 4 * entry, np.uint32, load(row + 4 * token, np.uint32))
    for entry in range(length - 1, -1, -1):
        token, bias = _integer(words, BIAS_IDS, ids, entry), as_float32(load(values + 4 * entry, np.uint32))
        if 0 <= token < vocab:
            x = as_float32(load(saved + 4 * entry, np.uint32))
            store(row + 4 * token, np.uint32, bits_of_float32(x + bias if bias == bias else x))


@jit.helper
def _counted(words: Any, counts: int, first: int) -> Any:
    """Returns a bit for each token of a block, which says whether it has a count. Most blocks have none."""
    size, length = words[COUNTS + SIZE], min(_BLOCK, words[COUNTS + WIDTH] - first)
    any_bits = np.int64(length != _BLOCK)
    for part in range(size if length == _BLOCK else 0):
        at = counts + first * size + _BLOCK * part
        any_bits |= load(at, np.uint64) | load(at + 8, np.uint64) | load(at + 16, np.uint64) | load(at + 24, np.uint64)
    bits = np.int64(0)
    for i in range(length if any_bits else 0):
        bits |= np.int64(read(counts, first + i, size) != 0) << i
    return bits


@jit.helper
def _penalize(words: Any, record: Any, row: int, vocab: int) -> None:
    slot, position, drafts = record[1], record[3], _row(words, DRAFTS, record[2])
    repetition, frequency, presence = as_float32(record[5]), as_float32(record[6]), as_float32(record[7])
    counts, prompt = _row(words, COUNTS, slot), _row(words, PROMPT, slot)
    for first in range(0, 0 if repetition == ONE and frequency == ZERO and presence == ZERO else vocab, _BLOCK):
        in_prompt, counted = _members(words, PROMPT, prompt, first), _counted(words, counts, first)
        pending = in_prompt | counted
        for before in range(position):
            draft = _integer(words, DRAFTS, drafts, before)
            pending |= 1 << draft - first if first <= draft < first + _BLOCK else 0
        pending &= (1 << min(_BLOCK, vocab - first)) - 1
        while pending:
            bit = trailing_zeros(np.uint64(pending))
            token, pending = first + bit, pending & pending - 1
            count = _integer(words, COUNTS, counts, token) if counted >> bit & 1 else 0
            for before in range(position):
                count += _integer(words, DRAFTS, drafts, before) == token
            x = as_float32(load(row + 4 * token, np.uint32))
            if in_prompt >> bit & 1 or count > 0:
                x = x / repetition if x > ZERO else x * repetition
            if count:
                x -= frequency * np.float32(count)
            store(row + 4 * token, np.uint32, bits_of_float32(x - presence if count > 0 else x))


@jit.helper
def _mask(words: Any, number: int, row: int, vocab: int) -> None:
    allowed, dropped = _row(words, ALLOWED, number), bits_of_float32(-INFINITY)
    for first in range(0, vocab, _BLOCK):
        bits = 0 if number == NOTHING else _members(words, ALLOWED, allowed, first)
        for i in range(0 if bits == _ALL_BITS else min(_BLOCK, vocab - first)):
            at = row + 4 * (first + i)
            store(at, np.uint32, dropped ^ (dropped ^ load(at, np.uint32)) & -(bits >> i & 1))


def _edit_row(editor: int, number: int, source: int, row: int, vocab: int) -> int:
    """Edits a draw's row into a buffer, which may be its source, and has room for a float for each bias after it."""
    words = words_at(editor)
    record = words_at(words[1] + _RECORD_BYTES * number)
    if source != row:
        copy_bytes(row, source, 4 * vocab)
    _add_biases(words, record[1], record[4], row, vocab)
    _penalize(words, record, row, vocab)
    if record[0] != EVERYTHING:
        _mask(words, record[0], row, vocab)
    return 0


def address_of_editor() -> int:
    return int(jit.callback(_edit_row, types.int64(*[types.int64] * 5)).address)
