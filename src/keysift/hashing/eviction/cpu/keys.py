"""CPU kernels that count a batch's keys, and that hand rows from old keys to new ones.

`where` holds, for each position, its row or `NONE`; or `NONE - 1 - rank` for the new key of that rank.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import copy_bytes, prefetch, prefetch_at, trailing_zeros
from keysift.cpu.memory import store
from keysift.hashing.cpu import table as t
from keysift.hashing.cpu.table import NONE, Batch, Table
from keysift.hashing.eviction.cpu.victims import Queue, set_uses
from keysift.hashing.eviction.tuning import VICTIMS_AHEAD as AHEAD
from keysift.hashing.geometry import ROW_BITS

Array = Any


class NewKeys(NamedTuple):
    """Each array has a word for each new key, in order of first appearance."""

    positions: Array
    tags: Array
    uses: Array
    rows: Array
    old_homes: Array


@jit.kernel
def count_uses(table: Table, batch: Batch, queue: Queue, where: Array, seen: Array, new: NewKeys) -> int:
    """Uses the rows that were found, lists the other keys, and returns their number.

    `seen` is a hash set of their ranks plus one. It starts as zeros, and its length is a power of two.
    """
    distinct = 0
    for i in range(batch.size):
        if i + AHEAD < batch.size:
            prefetch(queue.usage, 2 * where[i + AHEAD])
        if where[i] != NONE:
            set_uses(queue, where[i], queue.usage[2 * where[i] + 1] + 1)
        elif t.has(batch, i):
            key = t.key_at(table, batch.keys, i)
            tag = t.tag_of(table, key)
            cell = tag >> 1 & (len(seen) - 1)
            while seen[cell]:
                rank: Any = np.int64(seen[cell]) - 1
                if new.tags[rank] == tag and t.same_key(table, key, t.key_at(table, batch.keys, new.positions[rank])):
                    break
                cell = (cell + 1) & (len(seen) - 1)
            else:
                rank, distinct = distinct, distinct + 1
                seen[cell], new.positions[rank], new.tags[rank], new.uses[rank] = distinct, i, tag, 0
            new.uses[rank] += 1
            where[i] = NONE - 1 - rank
    return distinct


@jit.helper
def _slot_with(table: Table, slot: int, payload: int) -> Any:
    """Returns the first slot from this one on that has a payload. It tests four at once, to spare branches."""
    while True:
        matches = 0
        for k in range(4):
            matches |= (t.payload_in(table, t.step(table, slot, k)) == payload) << k
        if matches:
            return t.step(table, slot, np.int64(trailing_zeros(np.uint64(matches))))
        slot = t.step(table, slot, 4)


@jit.helper
def _erase(table: Table, hole: int) -> None:
    """Does backward-shift deletion. Filters stay where they are, as in slots.cuh.

    Each entry is copied into the hole, which moves on only if the entry may stay there. That takes no branch.
    """
    slot, last = t.step(table, hole, 1), table.last_in_region
    while t.tag_in(table, slot):
        tag = t.tag_in(table, slot) & table.tag_bits
        t.set_slot(table, hole, tag | (t.tag_in(table, hole) & ~table.tag_bits), t.payload_in(table, slot))
        hole += (slot - hole) & (((slot - hole) & last) - ((slot - (tag & -2)) & last) - 1) >> 63
        slot = t.step(table, slot, 1)
    t.set_slot(table, hole, 0, 0)


@jit.helper
def _add(table: Table, tag: int, row: int) -> None:
    start, (half, bit) = t.home(table, tag), t.filter_of(table, tag)
    slot = _slot_with(table, start, np.int64(0))
    t.set_slot(table, slot, t.stored(table, tag), ROW_BITS - row)
    filtered = t.tag_in(table, start + half) | bit * (slot >> 1 != start >> 1)
    t.set_slot(table, start + half, filtered, t.payload_in(table, start + half))


@jit.helper
def _prefetch_around(table: Table, slot: int) -> None:
    t.prefetch_slot(table, slot)
    t.prefetch_slot(table, slot + 4)


@jit.kernel
def give_rows(
    table: Table, batch: Batch, new: NewKeys, unused: int, admitted: int, where: Array, is_new: int, evicted_keys: int,
    evicted: int,
) -> None:  # fmt: skip
    """Stores the admitted keys, of which all but the first `unused` replace others. The last three may be null."""
    for rank in range(-2 * AHEAD, admitted):
        if rank + 2 * AHEAD < admitted:
            prefetch_at(t.key_at(table, table.keys, new.rows[rank + 2 * AHEAD]))
        if 0 <= rank + AHEAD < admitted:
            _prefetch_around(table, t.home(table, new.tags[rank + AHEAD]))
            if rank + AHEAD >= unused:
                old = t.key_at(table, table.keys, new.rows[rank + AHEAD])
                home = new.old_homes[rank + AHEAD] = t.home(table, t.tag_of(table, old))
                _prefetch_around(table, home)
        if rank < 0:
            continue
        i, tag, row = new.positions[rank], new.tags[rank], new.rows[rank]
        if rank >= unused:
            _erase(table, _slot_with(table, new.old_homes[rank], ROW_BITS - row))
            if evicted:
                store(evicted + i, np.uint8, 1)
                old, nbytes = t.key_at(table, table.keys, row), table.key_width * table.key_size
                copy_bytes(t.key_at(table, evicted_keys, i), old, nbytes)
        t.store_key(table, row, t.key_at(table, batch.keys, i))
        _add(table, tag, row)
        if is_new:
            store(is_new + i, np.uint8, 1)
    for i in range(batch.size):
        if where[i] < NONE:
            where[i] = new.rows[NONE - 1 - where[i]] if NONE - 1 - where[i] < admitted else NONE
