"""Runs the operations on a table on the CPU. Each takes all its scratch memory before it changes the table."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.typing import NDArray

from keysift.core import dtypes
from keysift.core.operation import Buffer, ceil_div
from keysift.cpu import memory, pool
from keysift.cpu.order import order_of
from keysift.hashing import geometry as layout
from keysift.hashing import ops
from keysift.hashing.cpu import keys as cpu_keys
from keysift.hashing.cpu import values as cpu_values
from keysift.hashing.cpu.table import Batch, Source, Table
from keysift.hashing.geometry import COUNT, HEADER_BYTES, OVERFLOWED, SEED, SKETCH_MARGIN, SLOT_BYTES, Geometry
from keysift.hashing.tuning import CPU_BYTES_GRAIN, CPU_CHUNK, CPU_GRAIN, CPU_MAX_PARTS_IN_ORDER, CPU_MAX_SCANNERS

_FLOAT_SUMS = {
    dtypes.FLOAT16: cpu_values.ADD_FLOAT16,
    dtypes.BFLOAT16: cpu_values.ADD_BFLOAT16,
    dtypes.FLOAT32: cpu_values.ADD_FLOAT32,
    dtypes.FLOAT64: cpu_values.ADD_FLOAT64,
}
_RULES = {"last": cpu_values.LAST, "first": cpu_values.FIRST, "min": cpu_values.LEAST, "max": cpu_values.LEAST}
_KEY_WIDTH = Table._fields.index("key_width") - Table._fields.index("slots")


def _address(buffer: Buffer | None) -> int:
    return buffer.address if buffer else 0


def _header(state: Buffer) -> NDArray[np.int64]:
    return state.view(np.int64, 3)


@functools.lru_cache(maxsize=256)
def _lasting_fields(geometry: Geometry, address: int) -> tuple[int, ...]:
    """Returns the fields of a `Table` from `slots` on, which no write changes."""
    schema = geometry.schema
    slots, marks, keys, values, _ = (address + offset for offset in geometry.offsets)
    of_slots = slots, geometry.slots, geometry.regions, geometry.last_in_region, geometry.tag_bits, int(schema.in_rows)
    of_keys = keys, schema.key_width, schema.key.size, schema.key.infinity_bits
    cells = (values, schema.value_width * schema.value.size) if schema.in_rows else (slots + 8, SLOT_BYTES)
    of_marks = (slots + 12, SLOT_BYTES) if schema.packed else (marks, 4)
    return *of_slots, *of_keys, *cells, schema.value_width, schema.value.size, *of_marks


def _table(geometry: Geometry, state: Buffer, new_keys: int = 0) -> Table:
    schema, header = geometry.schema, _header(state).tolist()
    new_keys -= header[COUNT] * schema.key_width * schema.key.size
    return Table(header[SEED], header[COUNT], new_keys, *_lasting_fields(geometry, state.address))


def _unpack(geometry: Geometry, state: Buffer, keys: Buffer, mask: Buffer | None) -> tuple[Table, Batch, int]:
    batch = Batch(keys.address, _address(mask), keys.size // geometry.schema.key_width)
    return _table(geometry, state, keys.address), batch, pool.parts_for(batch.size, CPU_GRAIN)


def _source(array: Buffer | None, bits: int) -> Source:
    return Source(_address(array), array.size if array else 0, bits)


def _copy(target: int, source: int, nbytes: int) -> None:
    """Copies, or writes zeros if `source` is 0. It uses all threads, because the first touch of new memory is slow."""
    pool.run(memory.copy, pool.parts_for(nbytes, CPU_BYTES_GRAIN), target, source, nbytes)


def clear(geometry: Geometry, state: Buffer, seed: int) -> None:
    offsets = geometry.offsets
    _copy(state.address, 0, offsets.keys)
    _copy(state.address + offsets.values, 0, offsets.end - offsets.values)
    _header(state)[SEED] = seed


def lookup(
    options: ops.LookupOptions, state: Buffer, keys: Buffer, mask: Buffer | None, default: Buffer | None,
    values: Buffer | None, found: Buffer | None, bits: int,
) -> None:  # fmt: skip
    # Numba takes a plain tuple in a fraction of the time that it needs for a named one, which shows in a small call.
    fields, n = _lasting_fields(options.geometry, state.address), keys.size
    source = (default.address, default.size, bits) if default else (0, 0, bits)
    outputs = values.address if values else 0, found.address if found else 0
    batch = keys.address, mask.address if mask else 0, n // fields[_KEY_WIDTH]
    pool.run(cpu_keys.lookup, pool.parts_for(batch[2], CPU_GRAIN), state.address, fields, batch, source, *outputs)


def decode(geometry: Geometry, state: Buffer, ids: Buffer, keys: Buffer) -> None:
    stored, count = state.address + geometry.offsets.keys, int(_header(state)[COUNT])
    parts, of_ids = pool.parts_for(ids.size, 2 * CPU_GRAIN), (ids.address, ids.size, ids.dtype.size)
    pool.run(cpu_keys.decode, parts, stored, count, *geometry.schema.key_units, *of_ids, keys.address)


def _claim_cells(
    geometry: Geometry, state: Buffer, table: Table, batch: Batch, ids: Buffer | None = None, new: Buffer | None = None
) -> NDArray[np.int64]:
    """Finds or makes the cell of every key that fits; returns `where`, as keys.py describes it."""
    header, parts = _header(state), pool.parts_for(batch.size, CPU_GRAIN, uneven=True)
    where, order = np.empty(batch.size, np.int64), np.empty(batch.size, np.uint16)
    count, begin = table.old_count, 0
    while begin < batch.size:
        # Threads may share a stretch in which all new keys fit, or none. One thread takes the others.
        room, left = geometry.rows - int(header[COUNT]), batch.size - begin
        limited = geometry.fixed and 0 < room < left
        length = min(left, max(room, 2 * CPU_GRAIN)) if limited else left
        dealers = pool.parts_for(length, CPU_GRAIN, uneven=True)
        owners = 1 if limited and room < length else min(dealers, table.regions)
        tallies = np.empty((owners, 2), np.int64)
        runs = np.zeros((ceil_div(length, CPU_CHUNK), owners + 2), np.int64)
        stretch = where[begin : begin + length], order[begin : begin + length]
        pool.run(cpu_keys.deal, dealers, table, batch, begin, *stretch, runs)
        pool.run(cpu_keys.claim, owners, table, batch, begin, *stretch, runs, room, tallies)
        if owners > 1 or batch.mask:
            pool.run(cpu_keys.collect, dealers, *stretch)
        added, refused = tallies.sum(0)
        header[COUNT] += added
        header[OVERFLOWED] |= refused > 0
        begin += length
    if table.in_rows:
        if header[COUNT] > count:
            counts = np.empty(parts, np.int64)
            pool.run(cpu_keys.count_fresh, parts, where, counts)
            pool.run(cpu_keys.commit_rows, parts, table, batch, where, counts)
        pool.run(cpu_keys.follow_rows, parts, where, count, _address(ids), table.value_size, _address(new))
    return where


def assign_ids(
    options: ops.AssignIdsOptions, state: Buffer, keys: Buffer, mask: Buffer | None, ids: Buffer, new: Buffer | None
) -> None:
    geometry, header = options.geometry, _header(state)
    table, batch, parts = _unpack(geometry, state, keys, mask)
    if parts > CPU_MAX_PARTS_IN_ORDER:
        _claim_cells(geometry, state, table, batch, ids, new)
    else:
        header[COUNT], refused = cpu_keys.assign_in_order(table, batch, geometry.rows, ids.address, _address(new))
        header[OVERFLOWED] |= refused


def insert(
    options: ops.InsertOptions, state: Buffer, keys: Buffer, mask: Buffer | None, values: Buffer | None,
    won: Buffer | None, bits: int,
) -> None:  # fmt: skip
    geometry, reduce, dtype = options.geometry, options.reduce, options.geometry.schema.value
    table, batch, parts = _unpack(geometry, state, keys, mask)
    rule = _RULES.get(reduce, _FLOAT_SUMS.get(dtype, cpu_values.ADD_INTEGER))
    winners = won.view(np.bool_) if won else np.empty(0, np.bool_)
    winners[:] = False
    order, sums = None, None
    if reduce == "sum":
        widened = min(batch.size, geometry.rows) if rule in (cpu_values.ADD_FLOAT16, cpu_values.ADD_BFLOAT16) else 0
        rows, cells = np.empty((widened, table.value_width), np.uint32), np.zeros(widened, np.int64)
        sums = cpu_values.WideSums(rows, cells, np.zeros(1, np.int64))
    else:
        (sign, infinity, flip), shift = order_of(dtype, reduce == "max"), np.uint64(64 - 8 * dtype.size)
        order = sign << shift, infinity << shift, flip

    where = _claim_cells(geometry, state, table, batch)
    repeats = int(_header(state)[COUNT]) - table.old_count < batch.size
    parts = min(parts, CPU_MAX_SCANNERS) if repeats else parts
    pool.run(cpu_values.fold, parts, table, where, repeats, _source(values, bits), rule, order, winners, sums)


def erase(geometry: Geometry, state: Buffer, keys: Buffer, mask: Buffer | None) -> None:
    table, batch, _ = _unpack(geometry, state, keys, mask)
    _header(state)[COUNT] = cpu_keys.erase(table, batch)


def estimate_size(
    options: ops.EstimateOptions, state: Buffer, keys: Buffer, mask: Buffer | None, entries: Buffer
) -> None:
    table, batch, _ = _unpack(options.geometry, state, keys, mask)
    if table.old_count + batch.size <= options.geometry.capacity:
        entries.numbers[0] = table.old_count + batch.size
    else:
        entries.numbers[0] = ~(table.old_count + min(batch.size, _estimate_new(table, batch) + SKETCH_MARGIN))


def _estimate_new(table: Table, batch: Batch) -> int:
    """Estimates by HyperLogLog how many distinct keys the table lacks."""
    if batch.size <= SKETCH_MARGIN:
        return 0
    sample = 1 << min(layout.MAX_SAMPLE_BITS, (table.old_count // layout.SAMPLED_ENTRIES).bit_length())
    of_parts = np.zeros((pool.parts_for(batch.size, 4 * CPU_GRAIN), layout.SKETCH_REGISTERS), np.int32)
    pool.run(cpu_keys.sketch, len(of_parts), table, batch, 2 * (sample - 1) if table.old_count else None, of_parts)
    size, (total, unused) = layout.SKETCH_REGISTERS, cpu_keys.harmonic_sum(of_parts)
    estimate = layout.SKETCH_ALPHA * size**2 / total
    if estimate < 2.5 * size and unused:
        estimate = size * math.log(size / unused)
    return int(estimate * sample)


def rehash(options: ops.RehashOptions, state: Buffer, rebuilt: Buffer) -> None:
    old, new = options.old, options.new
    source, target, count = state.address, rebuilt.address, int(_header(state)[COUNT])
    clear(new, rebuilt, 0)
    _copy(target, source, HEADER_BYTES)
    if count == 0:
        return
    parts = min(pool.parts_for(old.slots, 4 * CPU_GRAIN), new.regions)
    kept = dtypes.to_signed(new.schema.payload_bits)
    pool.run(cpu_keys.rehash, parts, _table(old, state), _table(new, rebuilt), kept)
    if (schema := new.schema).in_rows:
        key_bytes, value_bytes = schema.key_width * schema.key.size, schema.value_width * schema.value.size
        _copy(target + new.offsets.keys, source + old.offsets.keys, count * key_bytes)
        _copy(target + new.offsets.values, source + old.offsets.values, count * value_bytes)


def list_keys(options: ops.ListOptions, state: Buffer, keys: Buffer) -> None:
    cpu_keys.list_keys(_table(options.geometry, state), keys.address)
    if len(keys.shape) == 1:
        numbers = keys.view(f"i{keys.dtype.size}") if keys.dtype.is_float else keys.numbers
        numbers.sort()
        if keys.dtype.is_float:  # As integers, negative floats come in reverse. NaN is positive, and so last.
            negative = numbers[: np.searchsorted(numbers, 0)]
            negative[:] = negative[::-1]
