"""`unique` on the CPU: each thread factorizes a chunk of the batch, and the chunks' distinct keys are then merged.

A chunk's distinct keys are its **entries**. They are numbered from the chunk's first position on, so that entries and
positions are in the same order. To merge them, each chunk deals them out by their range of tags, and each thread
factorizes one range. A key's earliest entry **leads**, and its others follow.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.intrinsics import copy_bytes, fetch_and_add, leading_zeros, prefetch
from keysift.cpu.memory import read, write
from keysift.hashing import ops
from keysift.hashing.cpu import table as t
from keysift.hashing.tuning import CPU_AHEAD as AHEAD
from keysift.hashing.tuning import CPU_BLOCK as BLOCK
from keysift.hashing.tuning import CPU_CACHED_SLOTS, CPU_FIRST_SLOTS, CPU_UNIQUE_GRAIN

Array = Any
_LONGEST_CHUNK = 1 << 29
"""Ids within a chunk, or within a range of tags, must fit in 31 bits."""
TAG, FIRST, DEALT_TAG, DEALT_ENTRY, COUNT = range(5)
"""These are the rows of `entries`. Merging replaces a dealt tag by its entry's leader, or by NONE if that leads."""
LENGTH, LEADERS, STARTS = range(3)
"""A chunk counts its entries and those that lead, and then says where it has dealt each range of tags."""


class Job(NamedTuple):
    """Has the addresses of the batch and of the outputs, which may be 0."""

    batch: int
    size: int
    seed: int
    key_width: int
    key_size: int
    key_infinity: int
    id_size: int
    trial: int
    keys: int
    firsts: int
    inverse: int
    counts: int


class Block(NamedTuple):
    """Holds the keys that are being numbered."""

    tags: Array
    offsets: Array
    numbers: Array
    missed: Array
    entries: Array


@jit.helper
def _slots_for(count: int, seen: int, left: int) -> Any:
    """Returns a set's next size. A small one stays sparse, since a collision is a branch that is mispredicted."""
    wanted = min((16 if 8 * count > 7 * seen else 2) * count, count + left) + BLOCK
    return 1 << 64 - leading_zeros(np.uint64(max(2 * wanted, min(16 * wanted, CPU_CACHED_SLOTS)) - 1))


@jit.helper
def _keep_coming(lately: float, so_far: float) -> Any:
    """Says whether the share of new keys is high and hardly falls, as in a long tail and unlike in a small pool."""
    return lately > max(1 / 3, 5 / 6 * so_far)


@jit.helper
def _home(tag: int, slots: Array) -> Any:
    return np.uint64(tag >> 32) & np.uint64(len(slots) - 1)


@jit.helper
def _owner(tag: int, parts: int) -> int:
    return (tag >> 1 & 0x7FFF) * parts >> 15


@jit.helper
def _enter(slots: Array, tags: Array, count: int) -> None:
    """Fills an empty set. A slot holds one more than an id, below as many bits of the tag as fit."""
    last = len(slots) - 1
    for number in range(count):
        prefetch(slots, _home(tags[min(number + AHEAD, count - 1)], slots))
        slot = _home(tags[number], slots)
        while slots[slot]:
            slot = np.uint64(slot + np.uint64(1)) & np.uint64(last)
        slots[slot] = tags[number] & ~last | number + 1


@jit.helper
def _look_at_homes(slots: Array, tags: Array, count: int, block: Block, length: int, far: bool) -> int:
    """Numbers the tags that are in their home slots, with no branch. Lists the others, and returns how many."""
    last, missed = len(slots) - 1, 0
    for k in range(length):
        if far:
            prefetch(slots, _home(block.tags[k + AHEAD], slots))
        tag = block.tags[k]
        number = np.uint64((slots[_home(tag, slots)] ^ tag & ~last & 0xFFFFFFFF) - 1)
        number = number if number < np.uint64(count) else np.uint64(0)
        block.numbers[k], block.missed[np.uint64(missed)] = number, k
        missed += tags[number] != tag
    return missed


@jit.helper
def _number(job: Job, slots: Array, tags: Array, firsts: Array, count: int, block: Block, length: int, at: int) -> int:
    """Numbers a block's tags, whose positions are `at + block.offsets`. Returns the new count."""
    last, wide, missed = len(slots) - 1, t.is_wide(job), length
    if wide or count == 0:
        for k in range(length):
            block.missed[k] = k
            prefetch(slots, _home(block.tags[k], slots))
    elif len(slots) > CPU_CACHED_SLOTS:
        missed = _look_at_homes(slots, tags, count, block, length, True)
    else:
        missed = _look_at_homes(slots, tags, count, block, length, False)
    for turn in range(missed):
        place = np.uint64(block.missed[turn])
        tag, position = block.tags[place], at + block.offsets[place]
        slot, bits = _home(tag, slots), tag & ~last & 0xFFFFFFFF
        while True:
            if slots[slot] == 0:
                number = np.uint64(count)
                tags[number], firsts[number], slots[slot] = tag, position, bits | count + 1
                count += 1
                break
            number = np.uint64((slots[slot] ^ bits) - 1)
            found = number < np.uint64(last) and tags[number] == tag
            if found and (not wide or _same_keys(job, position, firsts[number])):
                break
            slot = np.uint64(slot + np.uint64(1)) & np.uint64(last)
        block.numbers[place] = number
    return count


@jit.helper
def _same_keys(job: Job, first: int, second: int) -> Any:
    return t.same_key(job, t.key_at(job, job.batch, first), t.key_at(job, job.batch, second))


@jit.helper
def _store_key(job: Job, number: int, position: int) -> None:
    t.copy_key(job, t.key_at(job, job.keys, number), t.key_at(job, job.batch, position))
    if job.firsts:
        write(job.firsts, number, job.id_size, position)


@jit.helper
def _deal(entries: Array, begin: int, count: int, starts: Array, parts: int) -> None:
    for entry in range(begin, begin + count):
        starts[_owner(entries[TAG, entry], parts)] += 1
    for owner in range(parts + 1):
        starts[owner] += starts[owner - 1] if owner else begin
    for entry in range(begin + count - 1, begin - 1, -1):
        tag = entries[TAG, entry]
        starts[_owner(tag, parts)] = at = starts[_owner(tag, parts)] - 1
        entries[DEALT_TAG, at], entries[DEALT_ENTRY, at] = tag, entry


@jit.parallel
def factorize(part: int, parts: int, job: Job, entries: Array, lengths: Array, merging: bool) -> None:
    """Lists a chunk's entries, and gives its positions their numbers there. A sole chunk writes the outputs at once.

    A chunk that fails the job's trial has NONE for its leaders.
    When `merging`, it finds the leaders of the entries in a range of tags instead.
    """
    begin, end = t.share(job.size, part, parts)
    total, counted = 0 if merging else end - begin, job.counts != 0 and not merging
    for chunk in range(parts if merging else 0):
        total += lengths[chunk, STARTS + part + 1] - lengths[chunk, STARTS + part]
    tags = np.empty(total, np.int64) if merging else entries[TAG, begin:end]
    firsts = np.empty(total, np.int64) if merging else entries[FIRST, begin:end]
    leaders, counts = np.empty(total if merging else 0, np.int64), entries[min(COUNT, len(entries) - 1), begin:end]
    rows = np.empty((5, BLOCK + AHEAD), np.int64)
    block = Block(rows[0], rows[1], rows[2], rows[3], rows[4])
    for k in range(BLOCK):
        block.offsets[k] = k
    slots = np.zeros(min(CPU_FIRST_SLOTS, _slots_for(total, 0, 0)), np.uint32)
    count = seen = 0
    for chunk in range(parts) if merging else range(part, part + 1):
        at, stop = (lengths[chunk, STARTS + part], lengths[chunk, STARTS + part + 1]) if merging else (begin, end)
        while at < stop:
            length = min(BLOCK, stop - at)
            if merging:
                for k in range(length):
                    block.tags[k], block.entries[k] = entries[DEALT_TAG, at + k], entries[DEALT_ENTRY, at + k]
                for k in range(length if t.is_wide(job) else 0):
                    block.offsets[k] = entries[FIRST, block.entries[k]]
            else:
                t.hash_keys(job, t.key_at(job, job.batch, at), block.tags, length)
            at += length
            if (count + length) * (8 if len(slots) < CPU_CACHED_SLOTS else 2) > len(slots):
                slots = np.zeros(max(2 * len(slots), _slots_for(count, seen, total - seen)), np.uint32)
                _enter(slots, tags, count)
            old, count = count, _number(job, slots, tags, firsts, count, block, length, 0 if merging else at - length)
            seen += length
            if merging:
                for k in range(length):
                    if block.numbers[k] == old:
                        leaders[old], entries[DEALT_TAG, at - length + k] = block.entries[k], t.NONE
                        old += 1
                    else:
                        entries[DEALT_TAG, at - length + k] = leaders[block.numbers[k]]
                continue
            if seen - length < job.trial <= seen < total and _keep_coming((count - old) / length, count / seen):
                lengths[part, LEADERS] = t.NONE
                return
            if job.inverse and job.id_size == 8:
                copy_bytes(job.inverse + 8 * (at - length), block.numbers.ctypes.data, 8 * length)
            elif job.inverse:
                for k in range(length):
                    write(job.inverse, at - length + k, 4, block.numbers[k])
            if counted:
                for number in range(old, count):
                    counts[number] = 0
                for k in range(length):
                    counts[np.uint64(block.numbers[k])] += 1
    if merging:
        return
    lengths[part, LENGTH] = lengths[part, LEADERS] = count
    if parts > 1:
        _deal(entries, begin, count, lengths[part, STARTS:], parts)
        return
    for number in range(count):
        _store_key(job, number, firsts[number])
        if counted:
            write(job.counts, number, job.id_size, counts[number])


@jit.parallel
def renumber(part: int, parts: int, job: Job, entries: Array, lengths: Array, step: int) -> None:
    """Takes one of the four steps after merging.

    The id of an entry replaces its tag, and the complement of its leader replaces a follower's first position.
    """
    begin, end = t.share(job.size, part, parts)
    own, ids, firsts = range(begin, begin + lengths[part, LENGTH]), entries[TAG], entries[FIRST]
    if step == 0:
        for at in own:
            if entries[DEALT_TAG, at] != t.NONE:
                firsts[entries[DEALT_ENTRY, at]] = ~entries[DEALT_TAG, at]
                lengths[part, LEADERS] -= 1
    elif step == 1:
        number = 0
        for chunk in range(part):
            number += lengths[chunk, LEADERS]
        for entry in own:
            if firsts[entry] >= 0:
                _store_key(job, number, firsts[entry])
                ids[entry] = number
                number += 1
    elif step == 2:
        for entry in own:
            if firsts[entry] < 0:
                ids[entry] = ids[~firsts[entry]]
                if job.counts:
                    fetch_and_add(entries[COUNT], ~firsts[entry], entries[COUNT, entry])
        for i in range(begin, end if job.inverse and part else begin):
            write(job.inverse, i, job.id_size, ids[begin + read(job.inverse, i, job.id_size)])
    else:
        for entry in own:
            if firsts[entry] >= 0:
                write(job.counts, ids[entry], job.id_size, entries[COUNT, entry])


def unique(
    options: ops.UniqueOptions, keys: Buffer, distinct: Buffer, index: Buffer | None, inverse: Buffer | None,
    counts: Buffer | None, found: Buffer, seed: int,
) -> None:  # fmt: skip
    schema, width = options.schema, options.schema.key_width
    n = keys.size // width
    outputs = [buffer.address if buffer else 0 for buffer in (distinct, index, inverse, counts)]
    parts = max(pool.parts_for(n, CPU_UNIQUE_GRAIN), 1 + n // _LONGEST_CHUNK)
    of_keys = width, schema.key.size, schema.key.infinity_bits
    job = Job(keys.address, n, seed, *of_keys, schema.value.size, options.trial, *outputs)
    entries = np.empty(((4 if parts > 1 else 2) + bool(counts), n), np.int64)
    lengths = np.zeros((parts, parts + 16), np.int64)  # No two chunks write to one cache line.
    pool.run(factorize, parts, job, entries, lengths, False)
    if parts == 1 or (lengths[:, LEADERS] == t.NONE).any():
        found.numbers[0] = lengths[0, LEADERS] if parts == 1 else t.NONE
        return
    pool.run(factorize, parts, job, entries, lengths, True)
    for step in range(4 if counts else 3):
        pool.run(renumber, parts, job, entries, lengths, step)
    found.numbers[0] = lengths[:, LEADERS].sum()
