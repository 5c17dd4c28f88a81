"""Runs the operations of an evicting indexer on the CPU. Each takes its scratch memory before it changes any state."""

from __future__ import annotations

import functools

import numpy as np

from keysift.core.operation import Buffer
from keysift.hashing.cpu.launchers import _address, _header, _unpack, lookup
from keysift.hashing.eviction import ops
from keysift.hashing.eviction.cpu import keys as cpu_keys
from keysift.hashing.eviction.cpu import victims
from keysift.hashing.eviction.cpu.reset import reset_rows as reset_rows
from keysift.hashing.eviction.layout import ENTRY_BYTES, MAX_USES, Policy
from keysift.hashing.geometry import COUNT, OVERFLOWED
from keysift.hashing.ops import LookupOptions


@functools.lru_cache(maxsize=256)
def _parts(policy: Policy) -> list[slice]:
    """Returns the words of each array of a `Queue`."""
    offsets, room = policy.offsets, policy.queue_room
    lengths = policy.rows, room, room, policy.by_uses * (room // 2), policy.by_uses * (room // 2)
    parts = [(0, offsets.usage), *((at, at + ENTRY_BYTES * n) for at, n in zip(offsets, lengths, strict=False))]
    return [slice(begin // 8, end // 8) for begin, end in parts]


def _queue(policy: Policy, state: Buffer) -> victims.Queue:
    words = state.view(np.int64)
    header, usage, entries, spare, waiting, heap = (words[part] for part in _parts(policy))
    return victims.Queue(header, usage, entries, spare, waiting, heap, policy.by_uses, policy.min_idle)


def insert(
    options: ops.EvictOptions, table_state: Buffer, state: Buffer, keys: Buffer, mask: Buffer | None,
    now_array: Buffer | None, ids: Buffer, is_new: Buffer | None, evicted_keys: Buffer | None, evicted: Buffer | None,
    now: int,
) -> None:  # fmt: skip
    geometry, queue, header = options.geometry, _queue(options.policy, state), _header(table_state)
    table, batch, _ = _unpack(geometry, table_state, keys, mask)
    lookup(LookupOptions(geometry, True, False), table_state, keys, mask, None, ids, None, 0)
    where = ids.numbers.astype(np.int64, copy=False)
    missing = int(np.count_nonzero(where < 0))
    seen, new = np.zeros(2 << missing.bit_length(), np.uint32), cpu_keys.NewKeys(*np.empty((5, missing), np.int64))
    count, counts = int(header[COUNT]), victims.digit_counts()
    new.rows[: geometry.rows - count] = np.arange(count, min(count + missing, geometry.rows))
    for output in filter(None, (is_new, evicted_keys, evicted)):
        output.bits[:] = 0

    clock = int(queue.header[victims.CLOCK])
    now = min(clock + 1, int(ids.dtype.highest)) if options.ticks else int(now_array.numbers[0]) if now_array else now
    queue.header[victims.CLOCK] = clock = max(clock, now)
    distinct = cpu_keys.count_uses(table, batch, queue, where, seen, new)
    admitted = unused = min(distinct, geometry.rows - count)
    fresh = queue.usage[2 * count : 2 * (count + unused)]
    fresh[::2], fresh[1::2] = clock, new.uses[:unused]
    while admitted < distinct and count and clock >= queue.min_idle:
        admitted, needs_refill = victims.take(queue, new.rows[:distinct], new.uses, admitted)
        if not needs_refill:
            break
        victims.refill(queue, counts)
    outputs = map(_address, (is_new, evicted_keys, evicted))
    cpu_keys.give_rows(table, batch, new, unused, admitted, where, *outputs)
    header[COUNT] += unused
    header[OVERFLOWED] |= admitted < distinct
    if ids.dtype.size < 8:
        ids.numbers[:] = where


def read_usage(policy: Policy, table: Buffer, state: Buffer, ids: Buffer, last_used: Buffer, uses: Buffer) -> None:
    known = (ids.numbers >= 0) & (ids.numbers < _header(table)[COUNT])
    usage = _queue(policy, state).usage.reshape(-1, 2).take(ids.numbers[known], 0)
    for output, column in (last_used, usage[:, 0]), (uses, np.minimum(usage[:, 1], MAX_USES)):
        output.numbers[:] = 0
        output.numbers[known] = column


def write_usage(policy: Policy, state: Buffer, last_used: Buffer | None, uses: Buffer | None, clock: int) -> None:
    queue = _queue(policy, state)
    queue.header[:], queue.header[victims.CLOCK] = 0, clock
    if last_used and uses:
        usage = queue.usage[: 2 * uses.size]
        usage[::2], usage[1::2] = last_used.numbers, uses.numbers


def halve_uses(policy: Policy, state: Buffer) -> None:
    queue = _queue(policy, state)
    uses = queue.usage[1::2]
    np.minimum(uses, MAX_USES, out=uses)
    uses >>= 1
    if policy.by_uses:
        queue.header[victims.CLOCK + 1 :] = 0
