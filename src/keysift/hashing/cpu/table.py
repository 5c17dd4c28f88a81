"""Open addressing with linear probing, for CPU kernels. This is the twin of slots.cuh and table.cuh.

Tags and payloads are int64 here, and arrays are addresses.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import prefetch_at
from keysift.cpu.memory import load, read, store, write
from keysift.cpu.order import canonical_bits
from keysift.hashing import geometry
from keysift.hashing.geometry import LOW_TAG_BITS, REGION, ROW_BITS, SLOT_BYTES

NONE = -1
MULTIPLIER, INVERSE_MULTIPLIER = np.uint64(geometry.MULTIPLIER), np.uint64(geometry.INVERSE_MULTIPLIER)


class Table(NamedTuple):
    seed: int
    old_count: int
    new_keys: int
    """This points `old_count` keys before the batch, so that a write finds the key of a provisional row here."""
    slots: int
    size: int
    regions: int
    last_in_region: int
    tag_bits: int
    in_rows: int
    keys: int
    key_width: int
    key_size: int
    key_infinity: int
    """These are the bits of `+inf`, or 0 for integers."""
    values: int
    value_step: int
    """The values of neighbouring cells are this many bytes apart. A cell is an entry's row, or else its slot."""
    value_width: int
    value_size: int
    marks: int
    mark_step: int


KeyFormat = Any
"""Stands for a tuple that has a table's `seed`, `key_width`, `key_size` and `key_infinity`."""


class Batch(NamedTuple):
    keys: int
    mask: int
    size: int


class Source(NamedTuple):
    """Stands for an array that repeats after `period` elements, or for one number."""

    data: int
    period: int
    bits: int


@jit.helper
def share(size: int, part: int, parts: int) -> tuple[int, int]:
    return size * part // parts, size * (part + 1) // parts


@jit.helper
def has(batch: Batch, i: int) -> Any:
    return batch.mask == 0 or load(batch.mask + i, np.uint8) != 0


@jit.helper
def element_of(source: Source, index: int, size: int) -> Any:
    if source.data == 0:
        return source.bits
    return read(source.data, index if index < source.period else index % source.period, size)


# Keys


@jit.helper
def mix(word: int, multiplier: Any) -> Any:
    x, half = np.uint64(word), np.uint64(32)
    x = (x ^ x >> half) * multiplier
    x = (x ^ x >> half) * multiplier
    return np.int64(x ^ x >> half)


@jit.helper
def is_wide(table: KeyFormat) -> Any:
    return table.key_width * table.key_size > 8


@jit.helper
def key_at(table: KeyFormat, keys: int, index: int) -> Any:
    return keys + index * table.key_width * table.key_size


@jit.helper
def canonical(table: KeyFormat, key: int, k: Any) -> Any:
    """Returns element `k` of a key, with one zero and one NaN."""
    bits = read(key, k, table.key_size)
    return canonical_bits(bits, table.key_infinity) if table.key_infinity else bits


@jit.helper
def tag_of(table: KeyFormat, key: int) -> Any:
    if table.key_width == 1:
        return mix(table.seed ^ canonical(table, key, np.int64(0)), MULTIPLIER)
    tag, word, shift = table.seed, 0, 0
    for k in range(table.key_width):
        word |= canonical(table, key, k) << shift
        shift += 8 * table.key_size
        if shift == 64 or k == table.key_width - 1:
            tag, word, shift = mix(tag ^ word, MULTIPLIER), 0, 0
    return tag | is_wide(table)


@jit.helper
def _hash_numbers(table: KeyFormat, keys: int, tags: Any, length: int, size: int) -> None:
    for k in range(length):
        tags[k] = mix(table.seed ^ canonical_bits(read(keys, k, size), table.key_infinity), MULTIPLIER)


@jit.helper
def hash_keys(table: KeyFormat, keys: int, tags: Any, length: int) -> None:
    """Writes the tags of `length` keys. Numbers of 2 to 8 bytes have loops of their own, which are vectorized."""
    size = table.key_size if table.key_width == 1 else 0
    if size == 8:
        _hash_numbers(table, keys, tags, length, 8)
    elif size == 4:
        _hash_numbers(table, keys, tags, length, 4)
    elif size == 2:
        _hash_numbers(table, keys, tags, length, 2)
    else:
        for k in range(length):
            tags[k] = tag_of(table, key_at(table, keys, k))


@jit.helper
def same_key(table: KeyFormat, key: int, other: int) -> Any:
    k = np.int64(0)
    while k < table.key_width and canonical(table, key, k) == canonical(table, other, k):
        k += 1
    return k == table.key_width


@jit.helper
def copy_key(table: KeyFormat, to: int, key: int) -> None:
    for k in range(table.key_width):
        write(to, k, table.key_size, canonical(table, key, k))


@jit.helper
def store_key(table: Table, row: int, key: int) -> None:
    copy_key(table, key_at(table, table.keys, row), key)


# Slots


@jit.helper
def tag_in(table: Table, slot: int) -> Any:
    return load(table.slots + slot * SLOT_BYTES, np.uint64)


@jit.helper
def payload_in(table: Table, slot: int) -> Any:
    return load(table.slots + slot * SLOT_BYTES + 8, np.uint64)


@jit.helper
def set_payload(table: Table, slot: int, payload: int) -> None:
    store(table.slots + slot * SLOT_BYTES + 8, np.uint64, payload)


@jit.helper
def set_slot(table: Table, slot: int, tag: int, payload: int) -> None:
    store(table.slots + slot * SLOT_BYTES, np.uint64, tag)
    set_payload(table, slot, payload)


@jit.helper
def prefetch_slot(table: Table, slot: int) -> None:
    prefetch_at(table.slots + slot * SLOT_BYTES)


@jit.helper
def row_in(table: Table, slot: int) -> Any:
    return ~payload_in(table, slot) & ROW_BITS


@jit.helper
def cell_of(table: Table, slot: int) -> Any:
    return row_in(table, slot) if table.in_rows else slot


@jit.helper
def value_in(table: Table, cell: int) -> int:
    return table.values + cell * table.value_step


@jit.helper
def region_of(table: Table, tag: int) -> Any:
    return (tag >> 32 & 0xFFFFFFFF) * table.regions >> 32


@jit.helper
def home(table: Table, tag: int) -> Any:
    if tag & LOW_TAG_BITS == 0:
        return table.size + 2 * (tag >> 60 & 15)
    return region_of(table, tag) * REGION + (tag & table.last_in_region & -2)


@jit.helper
def stored(table: Table, tag: int) -> Any:
    return tag & table.tag_bits if tag & LOW_TAG_BITS else 1


@jit.helper
def whole_tag(table: Table, slot: int) -> Any:
    """Restores the top bits of a taken slot's tag. A region that drops them spans at most a sixteenth of all tags."""
    if slot >= table.size:
        return (slot - table.size) >> 1 << 60
    low, region = tag_in(table, slot) & table.tag_bits, slot // REGION
    if table.tag_bits != LOW_TAG_BITS:
        return low
    top = 16 * region // table.regions
    return (top + (region_of(table, top << 60 | low) != region)) << 60 | low


@jit.helper
def step(table: Table, slot: int, by: int) -> Any:
    return slot ^ ((slot ^ (slot + by)) & table.last_in_region)


@jit.helper
def filter_of(table: Table, tag: int) -> tuple[int, int]:
    """Returns which slot of its home bucket holds the tag's bit of the filter, and that bit or 0 without filters."""
    return tag >> 10 & 1, 1 << (60 + (tag >> 11 & 3)) & ~table.tag_bits


@jit.helper
def take(table: Table, slot: int, start: int, tag: int, payload: int) -> None:
    """Fills the first free slot after the home `start` of a stored tag."""
    set_slot(table, slot, tag, payload)
    if slot >> 1 != start >> 1:
        half, bit = filter_of(table, tag)
        set_slot(table, start + half, tag_in(table, start + half) | bit, payload_in(table, start + half))


@jit.helper
def append(table: Table, start: int, tag: int, payload: int) -> None:
    """Adds a stored tag whose key is not there."""
    slot = start
    while tag_in(table, slot):
        slot = step(table, slot, 1)
    take(table, slot, start, tag, payload)


@jit.helper
def probe(table: Table, tag: int, key: int) -> Any:
    """Returns the slot of a key, or the free one that it would take."""
    slot, wanted = home(table, tag), stored(table, tag)
    while not is_wide(table):  # A bucket at a time, so that the one branch nearly always goes the same way.
        first, second = tag_in(table, slot) & table.tag_bits, tag_in(table, slot + 1) & table.tag_bits
        if min(np.uint64(first ^ wanted), np.uint64(second ^ wanted), np.uint64(second)) == 0:
            return slot + ((first != wanted) & (first != 0))
        slot = step(table, slot, 2)
    while True:
        seen = tag_in(table, slot) & table.tag_bits
        if seen == 0:
            return slot
        if seen == wanted:
            row = row_in(table, slot)
            if same_key(table, key, key_at(table, table.keys if row < table.old_count else table.new_keys, row)):
                return slot
        slot = step(table, slot, 1)


@jit.helper
def find(table: Table, tag: int, key: int) -> Any:
    """Returns the slot of a key, or `NONE`. Most keys are decided in their home bucket, with no branch to predict."""
    start, wanted, (half, bit) = home(table, tag), stored(table, tag), filter_of(table, tag)
    first, second = tag_in(table, start) & table.tag_bits, tag_in(table, start + 1) & table.tag_bits
    here, onward = (first == wanted) | (second == wanted), (second != 0) & (bit & ~tag_in(table, start + half) == 0)
    if not ((onward & ~here) | is_wide(table)):
        return (start + (second == wanted)) | (np.int64(here) - 1)
    slot = probe(table, tag, key)
    return slot if tag_in(table, slot) else NONE
