"""CPU kernels that find, add, erase and move keys.

`where` holds, for each position of a batch, `NONE`, or twice its cell plus one at the first occurrence of a new key.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import leading_zeros, prefetch
from keysift.cpu.memory import read, store, write
from keysift.hashing.cpu import table as t
from keysift.hashing.cpu.table import NONE, Batch, Source, Table
from keysift.hashing.geometry import COUNT, REGION, ROW_BITS, SEED, SKETCH_REGISTERS, SPARE_SLOTS
from keysift.hashing.tuning import CPU_AHEAD as AHEAD
from keysift.hashing.tuning import CPU_BLOCK as BLOCK
from keysift.hashing.tuning import CPU_CACHED_SLOTS
from keysift.hashing.tuning import CPU_CHUNK as CHUNK

Array = Any


@jit.helper
def _find_all(table: Table, batch: Batch, start: int, block: Array, length: int) -> None:
    """Replaces the tags of the keys from position `start` on by their slots."""
    far = table.size > CPU_CACHED_SLOTS // 4
    for k in range(AHEAD if far else 0):
        t.prefetch_slot(table, t.home(table, block[k]))
    for k in range(length):
        if far:
            t.prefetch_slot(table, t.home(table, block[k + AHEAD]))
        block[k] = t.find(table, block[k], t.key_at(table, batch.keys, start + k))
    for k in range(length if batch.mask else 0):
        block[k] = block[k] if t.has(batch, start + k) else NONE


@jit.parallel
def lookup(
    part: int, parts: int, header: int, fields: Any, of_batch: Any, source: Any, values: int, found: int
) -> None:
    table = Table(*((read(header, SEED, 8), read(header, COUNT, 8), header) + fields))  # noqa: RUF005 (Numba)
    batch, default = Batch(*of_batch), Source(*source)
    begin, end = t.share(batch.size, part, parts)
    block, width, size = np.empty(BLOCK + AHEAD, np.int64), table.value_width, table.value_size
    for start in range(begin, end, BLOCK):
        length = min(BLOCK, end - start)
        t.hash_keys(table, t.key_at(table, batch.keys, start), block, length)
        _find_all(table, batch, start, block, length)
        for k in range(length if found else 0):
            store(found + start + k, np.uint8, block[k] != NONE)
        if values and width == 0:
            for k in range(length):
                write(values, start + k, size, NONE if block[k] == NONE else t.row_in(table, block[k]))
        elif values and not table.in_rows and default.period <= 1:
            missing = t.element_of(default, np.int64(0), size)
            for k in range(length):  # Slot -1 is in the header, so it can be read and no branch is needed.
                payload = t.payload_in(table, block[k])
                write(values, start + k, size, missing if block[k] == NONE else payload)
        elif values:
            for k in range(length):
                first, value = (start + k) * width, t.value_in(table, t.cell_of(table, block[k]))
                for at in range(width):
                    bits = t.element_of(default, first + at, size) if block[k] == NONE else read(value, at, size)
                    write(values, first + at, size, bits)


@jit.parallel
def decode(
    part: int, parts: int, stored: int, count: int, unit: int, units: int, ids: int, n: int, id_size: int, keys: int
) -> None:
    """Gathers keys of `units` words of `unit` bytes. An id that has none gets zeros."""
    begin, end = t.share(n, part, parts)
    if units == 1 and count:  # Starting the inner loop, or a branch on the id, would cost more than the copy.
        for i in range(begin, end):
            row = read(ids, i, id_size)
            valid = -np.int64(np.uint64(row) < np.uint64(count))
            write(keys, i, unit, read(stored, row & valid, unit) & valid)
        return
    for i in range(begin, end):
        row = read(ids, i, id_size)
        for k in range(units):
            write(keys, i * units + k, unit, read(stored, row * units + k, unit) if 0 <= row < count else 0)


@jit.parallel
def sketch(part: int, parts: int, table: Table, batch: Batch, sieve: int | None, registers: Array) -> None:
    """Makes a HyperLogLog sketch of the missing keys whose tags are zero in `sieve`, or without one of all keys."""
    begin, end = t.share(batch.size, part, parts)
    block, own = np.empty(BLOCK, np.int64), registers[part]
    for start in range(begin, end, BLOCK):
        length = min(BLOCK, end - start)
        t.hash_keys(table, t.key_at(table, batch.keys, start), block, length)
        for k in range(length):
            tag = block[k]
            register, rho = np.uint64(tag) >> np.uint64(52), leading_zeros(np.uint64(tag << 12 | 1 << 31)) + 1
            if sieve is None:
                own[register] = max(own[register], rho if t.has(batch, start + k) else 0)
            elif not tag & sieve and rho > own[register] and t.has(batch, start + k):
                is_missing = t.find(table, tag, t.key_at(table, batch.keys, start + k)) == NONE
                own[register] = rho if is_missing else own[register]


@jit.kernel
def harmonic_sum(registers: Array) -> tuple[float, int]:
    """Merges the parts' sketches. Returns the sum of 2^-rho over the registers, and how many are unused."""
    for part in range(1, len(registers)):
        for register in range(SKETCH_REGISTERS):
            registers[0, register] = max(registers[0, register], registers[part, register])
    total = unused = 0
    for register in range(SKETCH_REGISTERS):
        total += 1 << 33 - registers[0, register]
        unused += registers[0, register] == 0
    return total / 2**33, unused


@jit.parallel
def deal(
    part: int, parts: int, table: Table, batch: Batch, begin: int, where: Array, order: Array, runs: Array
) -> None:
    """Puts the tags of each chunk of a stretch into `where`, in runs by owner, so that each owner reads only its own.

    An owner has a range of regions; masked keys come last. `order` gets their offsets in the chunk, and `runs[chunk]`,
    which starts as zeros, where each owner's run begins. `where` and `order` start at position `begin` of the batch.
    """
    low, high = t.share(len(runs), part, parts)
    nobody = runs.shape[1] - 2
    tags, owners = np.empty(min(CHUNK, len(where)), np.int64), np.empty(min(CHUNK, len(where)), np.int64)
    owners_of_region = (nobody << 32) // table.regions
    for chunk in range(low, high):
        start, length = chunk * CHUNK, min(CHUNK, len(where) - chunk * CHUNK)
        if nobody == 1 and not batch.mask:
            t.hash_keys(table, t.key_at(table, batch.keys, begin + start), where[start:], length)
            for k in range(length):
                order[np.uint64(start + k)] = k
            runs[chunk, 1:] = length
            continue
        t.hash_keys(table, t.key_at(table, batch.keys, begin + start), tags, length)
        for k in range(length):
            owner = t.region_of(table, tags[k]) * owners_of_region >> 32
            owners[k] = owner if t.has(batch, begin + start + k) else nobody
            runs[chunk, owners[k]] += 1
        for owner in range(nobody + 1):
            runs[chunk, owner + 1] += runs[chunk, owner]
        for k in range(length - 1, -1, -1):
            runs[chunk, owners[k]] -= 1
            to = start + runs[chunk, owners[k]]
            where[to], order[to] = NONE if owners[k] == nobody else tags[k], k


@jit.parallel
def claim(
    part: int, parts: int, table: Table, batch: Batch, begin: int, where: Array, order: Array, runs: Array, room: int,
    tallies: Array,
) -> None:  # fmt: skip
    """Each owner finds or takes the slots of its keys, in the batch's order, adding at most `room`.

    Results replace the tags. A new key of a table with rows gets the provisional row `count + position`, and its first
    occurrence has its slot in `where`. `tallies[part]` receives how many keys were added and turned away.
    """
    added = refused = 0
    for chunk in range(len(runs)):
        first, end = chunk * CHUNK + runs[chunk, part], chunk * CHUNK + runs[chunk, part + 1]
        for turn in range(first - AHEAD, end):
            if turn + AHEAD < end:
                t.prefetch_slot(table, t.home(table, where[turn + AHEAD]))
            if turn < first:
                continue
            tag, i = where[turn], begin + chunk * CHUNK + order[turn]
            slot = t.probe(table, tag, t.key_at(table, batch.keys, i))
            if t.tag_in(table, slot):
                where[turn] = 2 * t.cell_of(table, slot)
            elif added < room:
                payload = ROW_BITS - table.old_count - i if table.in_rows else 0
                t.take(table, slot, t.home(table, tag), t.stored(table, tag), payload)
                where[turn] = 2 * slot + 1
                added += 1
            else:
                where[turn] = NONE
                refused += 1
    tallies[part, 0], tallies[part, 1] = added, refused


@jit.parallel
def collect(part: int, parts: int, where: Array, order: Array) -> None:
    """Puts each chunk back in the batch's order."""
    low, high = t.share((len(where) + CHUNK - 1) // CHUNK, part, parts)
    dealt = np.empty(min(CHUNK, len(where)), np.int64)
    for start in range(low * CHUNK, high * CHUNK, CHUNK):
        length = min(CHUNK, len(where) - start)
        for k in range(length):
            dealt[order[start + k]] = where[start + k]
        for k in range(length):
            where[start + k] = dealt[k]


@jit.helper
def _begin_block(table: Table, batch: Batch, start: int, block: Array) -> int:
    """Writes the tags of a block of keys from position `start` on, and prefetches the first slots. Counts the tags."""
    length = min(BLOCK, batch.size - start)
    t.hash_keys(table, t.key_at(table, batch.keys, start), block, length)
    for k in range(AHEAD):
        t.prefetch_slot(table, t.home(table, block[k]))
    return length


@jit.helper
def _rows_at_home(table: Table, tags: Array, length: int, rows: Array, missed: Array, far: bool) -> int:
    """Finds the rows of the tags that are in their home buckets, with no branch. Lists the others, and counts them."""
    count = 0
    for k in range(length):
        if far:
            t.prefetch_slot(table, t.home(table, tags[k + AHEAD]))
        start, wanted = t.home(table, tags[k]), t.stored(table, tags[k])
        slot = start + (t.tag_in(table, start) & table.tag_bits != wanted)
        rows[k], missed[np.uint64(count)] = t.row_in(table, slot), k
        count += t.tag_in(table, slot) & table.tag_bits != wanted
    return count


@jit.kernel
def assign_in_order(table: Table, batch: Batch, room: int, ids: int, new: int) -> tuple[int, bool]:
    """Does all of an indexer's write in one thread. Returns the new count, and whether a key was turned away.

    Unless the last block was mostly new, a block first looks for its keys at home, which spares mispredicted branches.
    """
    scratch, count, refused = np.empty((3, BLOCK + AHEAD), np.int64), table.old_count, False
    block, rows, missed = scratch[0], scratch[1], scratch[2]
    stored = Table(*((table.seed, count, table.keys) + table[3:]))  # noqa: RUF005 (Numba)
    expects_known = count > 0
    for start in range(0, batch.size, BLOCK):
        left = length = _begin_block(table, batch, start, block)
        looks_first, old = expects_known and not (t.is_wide(table) or batch.mask), count
        if looks_first:
            left = _rows_at_home(table, block, length, rows, missed, table.size > CPU_CACHED_SLOTS // 4)
        for k in range(length if new else 0):
            store(new + start + k, np.uint8, 0)
        for turn in range(left):
            k = missed[turn] if looks_first else turn
            if not looks_first:
                t.prefetch_slot(table, t.home(table, block[k + AHEAD]))
            tag, key, row = block[np.uint64(k)], t.key_at(table, batch.keys, start + k), NONE
            if t.has(batch, start + k):
                slot = t.probe(stored, tag, key)
                if t.tag_in(table, slot):
                    row = t.row_in(table, slot)
                elif count < room:
                    t.take(table, slot, t.home(table, tag), t.stored(table, tag), ROW_BITS - count)
                    t.store_key(table, count, key)
                    row, count = count, count + 1
                    if new:
                        store(new + start + k, np.uint8, 1)
                refused |= row == NONE
            rows[np.uint64(k)] = row
        for k in range(length):
            write(ids, start + k, table.value_size, rows[k])
        expects_known = 4 * (count - old) < 3 * length
    return count, refused


@jit.helper
def is_fresh(where: int) -> Any:
    return (where > 0) & (where & 1 == 1)


@jit.parallel
def count_fresh(part: int, parts: int, where: Array, counts: Array) -> None:
    begin, end = t.share(len(where), part, parts)
    fresh = 0
    for entry in where[begin:end]:
        fresh += is_fresh(entry)
    counts[part] = fresh


@jit.parallel
def commit_rows(part: int, parts: int, table: Table, batch: Batch, where: Array, counts: Array) -> None:
    """Gives first occurrences their final rows."""
    begin, end = t.share(batch.size, part, parts)
    row = table.old_count
    for earlier in range(part):
        row += counts[earlier]
    for i in range(begin, end):
        moved = row != table.old_count + i
        if moved and i + AHEAD < end and is_fresh(where[i + AHEAD]):
            t.prefetch_slot(table, where[i + AHEAD] >> 1)
        if is_fresh(where[i]):
            if moved:
                t.set_payload(table, where[i] >> 1, ROW_BITS - row)
            t.store_key(table, row, t.key_at(table, batch.keys, i))
            where[i] = 2 * row + 1
            row += 1


@jit.parallel
def follow_rows(part: int, parts: int, where: Array, count: int, ids: int, id_size: int, new: int) -> None:
    """Later occurrences copy the row of the first, whose entry of `where` stays as it is. Outputs may be null."""
    begin, end = t.share(len(where), part, parts)
    for i in range(begin, end):
        if i + AHEAD < end and where[i + AHEAD] >= 2 * count:
            prefetch(where, (where[i + AHEAD] >> 1) - count)
        if where[i] >= 2 * count and not is_fresh(where[i]):
            where[i] = where[(where[i] >> 1) - count] - 1
        if ids:
            write(ids, i, id_size, where[i] >> 1)
        if new:
            store(new + i, np.uint8, is_fresh(where[i]))


@jit.helper
def _free_slot(table: Table, hole: int) -> None:
    """Empties a slot, and places the run of taken slots around it anew, filters included."""
    slot = hole
    while slot < table.size and t.tag_in(table, t.step(table, slot, -1)):
        slot = t.step(table, slot, -1)
    while t.tag_in(table, slot):
        tag, payload = t.tag_in(table, slot) & table.tag_bits, t.payload_in(table, slot)
        t.set_slot(table, slot, 0, 0)
        if slot != hole:
            t.append(table, (slot & ~table.last_in_region) + (tag & table.last_in_region & -2), tag, payload)
        slot = t.step(table, slot, 1)


@jit.helper
def _free_row(table: Table, hole: int, last: int) -> None:
    """Moves the last row into a hole."""
    if hole != last:
        key = t.key_at(table, table.keys, last)
        t.set_payload(table, t.probe(table, t.tag_of(table, key), key), ROW_BITS - hole)
        t.store_key(table, hole, key)
    for k in range(table.value_width):
        write(t.value_in(table, hole), k, table.value_size, read(t.value_in(table, last), k, table.value_size))
        write(t.value_in(table, last), k, table.value_size, 0)


@jit.kernel
def erase(table: Table, batch: Batch) -> int:
    """Returns the new count."""
    block, count = np.empty(BLOCK + AHEAD, np.int64), table.old_count
    for start in range(0, batch.size, BLOCK):
        for k in range(_begin_block(table, batch, start, block)):
            t.prefetch_slot(table, t.home(table, block[k + AHEAD]))
            slot = t.find(table, block[k], t.key_at(table, batch.keys, start + k))
            if slot != NONE and t.has(batch, start + k):
                row = t.row_in(table, slot)
                _free_slot(table, slot)
                count -= 1
                if table.in_rows:
                    _free_row(table, row, count)
    return count


@jit.parallel
def rehash(part: int, parts: int, old: Table, new: Table, kept: int) -> None:
    """A part fills a range of the new regions, whose entries are in a range of the old ones."""
    low, high = t.share(new.regions, part, parts)
    first, last = low * old.regions // new.regions, (high * old.regions - 1) // new.regions
    for slot in range(first * REGION, min(old.size, (last + 1) * REGION)):
        if t.tag_in(old, slot):
            tag = t.whole_tag(old, slot)
            if low <= t.region_of(new, tag) < high:
                t.prefetch_slot(new, t.home(new, tag) + 2 * REGION)
                t.append(new, t.home(new, tag), t.stored(new, tag), t.payload_in(old, slot) & kept)
    for spare in range(SPARE_SLOTS if part == 0 else 0):
        t.set_slot(new, new.size + spare, t.tag_in(old, old.size + spare), t.payload_in(old, old.size + spare) & kept)


@jit.kernel
def list_keys(table: Table, keys: int) -> None:
    listed = 0
    for slot in range(table.size + SPARE_SLOTS):
        if t.tag_in(table, slot):
            word = t.mix(t.whole_tag(table, slot), t.INVERSE_MULTIPLIER) ^ table.seed
            for k in range(table.key_width):
                write(t.key_at(table, keys, listed), k, table.key_size, word >> 8 * table.key_size * k)
            listed += 1
