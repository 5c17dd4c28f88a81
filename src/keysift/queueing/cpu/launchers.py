"""The queue's launchers and kernels for the CPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.core.operation import Buffer
from keysift.cpu import jit
from keysift.cpu.order import Order, order_of, ordered
from keysift.cpu.select import keep_least
from keysift.queueing.cpu import runs as lsm
from keysift.queueing.cpu.records import move_records
from keysift.queueing.geometry import OVERFLOWED, SIZE, SLOTS_USED, Form, Geometry, geometry_of
from keysift.queueing.ops import AdoptOptions, PopOptions
from keysift.queueing.tuning import CPU_BLOCK

_NO_MASK = np.empty(0, np.uint8)


@jit.kernel
def _make_sort_keys(keys: Array, order: Order, sort_keys: Array) -> None:
    """With twice as many numbers as sort keys, they are pairs, and the first gives the upper half."""
    if len(keys) == len(sort_keys):
        for i in range(len(keys)):
            sort_keys[i] = ordered(keys[i], order)
    else:
        for i in range(len(sort_keys)):
            first, second = np.uint64(ordered(keys[2 * i], order)), np.uint64(ordered(keys[2 * i + 1], order))
            sort_keys[i] = first << np.uint64(8 * keys.itemsize) | second


@jit.helper
def _has_better(sort_keys: Array, begin: Any, end: Any, worst: Any) -> bool:
    """The loop does not stop early, so that it is vectorized."""
    found = False
    for i in range(begin, end):
        found |= sort_keys[i] < worst
    return found


@jit.kernel
def _push(
    runs: lsm.Runs,
    free: Array,
    records: int,
    fields: Array,
    sort_keys: Array,
    mask: Array,
    capacity: int,
    chunk: int,
    scratch: tuple[Array, Array, Array, Array],
) -> None:
    header = runs[0]
    rows, chunk_sort_keys, chunk_slots, counts = scratch
    row = np.uint64(0)
    while row < len(sort_keys):
        # The entries go in parts that either fit in the queue, or in the last level until the worst are dropped.
        size = np.int64(header[SIZE])
        most = np.uint64(min(len(rows), max(int(capacity - size), chunk)))
        has_room, worst = size < capacity, lsm.worst_sort_key(runs)
        listed = unmasked = np.uint64(0)
        while row < len(sort_keys) and listed < most:
            stop: Any = min(np.uint64(len(sort_keys)), row + np.uint64(CPU_BLOCK))
            # One key that is turned away sets the overflow flag, so a full beam need not count the others.
            if unmasked and not has_room and not _has_better(sort_keys, row, stop, worst):
                row = stop
            while row < stop and listed < most:
                rows[listed], chunk_sort_keys[listed] = row, sort_keys[row]
                is_unmasked = len(mask) == 0 or mask[row] != 0
                unmasked += np.uint64(is_unmasked)
                listed += np.uint64(is_unmasked & (has_room | (sort_keys[row] < worst)))
                row += np.uint64(1)
        header[OVERFLOWED] |= size + np.int64(unmasked) > capacity
        count: Any = min(np.int64(listed), capacity)
        if count < listed:
            keep_least(chunk_sort_keys, rows, listed, np.uint64(count), chunk_sort_keys[len(rows) :])

        unused = header[SLOTS_USED] - size
        for i in range(count):
            chunk_slots[i] = free[unused - 1 - i] if i < unused else size + i
        move_records(records, fields, chunk_slots, rows, count, True)
        at = lsm.sort(chunk_sort_keys, chunk_slots, count, counts)
        lsm.add(runs, chunk_sort_keys[at : at + count], chunk_slots[at : at + count])

        size += count
        header[SLOTS_USED] = max(header[SLOTS_USED], size)
        while size > capacity:
            free[header[SLOTS_USED] - size] = lsm.drop_worst(runs)
            size -= 1
        header[SIZE] = size


@jit.kernel
def _take(
    runs: lsm.Runs,
    free: Array,
    records: int,
    fields: Array,
    limit: Array,
    remove: bool,
    scratch: tuple[Array, ...],
) -> int:
    header = runs[0]
    rows, slots, heads, ends = scratch
    count: int = lsm.take_best(runs, limit[0], slots, heads, ends, remove)
    move_records(records, fields, slots, rows, count, False)
    if remove:
        unused = np.int64(header[SLOTS_USED]) - np.int64(header[SIZE])
        for i in range(count):
            free[unused + i] = slots[i]
        header[SIZE] -= count
    return count


@functools.lru_cache(maxsize=256)
def _starts(geometry: Geometry) -> Array:
    return np.array(geometry.starts, np.int64)


def _open(geometry: Geometry, header: Buffer, storage: Buffer, arrays: tuple[Buffer, ...]) -> tuple[Any, ...]:
    """Returns the arguments that both kernels begin with."""
    raw, entries, sort_key = storage.view(np.uint8), geometry.starts[-1], geometry.sort_key_dtype
    sort_keys = np.ndarray(entries, f"u{sort_key.size}", raw, geometry.sort_keys_at)
    slots = np.ndarray(entries, np.uint32, raw, geometry.slots_at)
    free = np.ndarray(geometry.slots, np.uint32, raw, geometry.free_at)
    fields = [
        (array.address, size, offset, geometry.record_bytes)
        for array, size, offset in zip(arrays, geometry.field_bytes, geometry.field_offsets, strict=True)
    ]
    runs = header.bits, _starts(geometry), sort_keys, slots
    return runs, free, storage.address + geometry.records_at, np.array(fields, np.int64)


def _sort_keys(geometry: Geometry, bits: Array) -> Array:
    sort_keys = np.empty(len(bits) >> len(geometry.form.key_shape), f"u{geometry.sort_key_dtype.size}")
    _make_sort_keys(bits, order_of(geometry.form.key_dtype, geometry.form.largest), sort_keys)
    return sort_keys


def _last_sort_key(geometry: Geometry, bits: Array) -> Array:
    """Returns the highest sort key of the keys that are, or begin with, this number."""
    if not geometry.form.key_shape:
        return _sort_keys(geometry, bits)
    return _sort_keys(geometry, bits.repeat(2)) | (2 ** (8 * bits.itemsize) - 1)


def push(form: Form, header: Buffer, storage: Buffer, keys: Buffer, mask: Buffer | None, *leaves: Buffer) -> None:
    if keys.size:
        geometry = geometry_of(form)
        state = _open(geometry, header, storage, (keys, *leaves))
        flags = _NO_MASK if mask is None else mask.bits
        # A narrow beam takes short parts, so that its worst key soon turns most entries away.
        sort_keys, chunk = _sort_keys(geometry, keys.bits), min(geometry.chunk, 4 * form.capacity + 256)
        most = min(len(sort_keys), max(chunk, form.capacity))
        scratch = (
            np.empty(most, "i8"),
            np.empty(2 * most, sort_keys.dtype),
            np.empty(2 * most, "u4"),
            np.empty(256, "u4"),
        )
        _push(*state, sort_keys, flags, form.capacity, chunk, scratch)


def pop(options: PopOptions, header: Buffer, storage: Buffer, limit: Buffer | None, valid: Buffer, *rest: Any) -> None:
    geometry, n = geometry_of(options.form), options.n
    *arrays, limit_bits = rest
    if limit is not None:
        bound = _last_sort_key(geometry, limit.bits)
    elif options.has_limit:
        bound = _last_sort_key(geometry, np.array([limit_bits]).astype(f"u{geometry.form.key_dtype.size}"))
    else:
        bound = np.array([geometry.sort_key_dtype.highest], f"u{geometry.sort_key_dtype.size}")
    most, levels = min(n, geometry.form.capacity), len(geometry.rooms)
    scratch = np.arange(most, dtype="i8"), np.empty(most, "u4"), np.empty(levels, "i8"), np.empty(levels, "i8")
    count = _take(*_open(geometry, header, storage, tuple(arrays)), bound, options.removes, scratch)
    flags = valid.bits
    flags[:count] = 1
    if count < n:
        flags[count:] = 0
        arrays[0].bits.reshape(n, -1)[count:] = geometry.padding_bits
        for leaf, size in zip(arrays[1:], geometry.field_bytes[1:], strict=True):
            leaf.view(np.uint8)[count * size :] = 0


def reset(overflowed: bool, header: Buffer, storage: Buffer) -> None:
    header.bits[:] = (np.arange(header.size) == OVERFLOWED) & overflowed


def adopt(forms: AdoptOptions, header: Buffer, storage: Buffer, old_header: Buffer, old_storage: Buffer) -> None:
    header.bits[:] = old_header.bits
    new, old = storage.view(np.uint8), old_storage.view(np.uint8)
    for target, source, length in geometry_of(forms.new).copies_from(geometry_of(forms.old)):
        new[target : target + length] = old[source : source + length]
