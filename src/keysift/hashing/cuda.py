"""Plans the operations on a table for a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from keysift.core.dtypes import UNSIGNED, DType, to_signed
from keysift.core.operation import Layout, Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu, Launch
from keysift.cuda.sort import plan_sort
from keysift.hashing.geometry import SKETCH_REGISTERS, SLOT_BYTES, SPARE_SLOTS, Geometry, Schema, as_geometry

_THREADS = 512
_MOST_BLOCKS = 1024
"""As in phases.cuh."""
_MOST_BINS = 4 * _THREADS
"""That one pass of `spread` sorts into."""
_BUILDERS = 256
"""As in bulk.cuh."""
_WAVES = 8
"""Of blocks that loop: enough to even out their speeds, and few enough to end at once when there is nothing to do."""
_REDUCE = {"last": "LAST", "first": "FIRST", "sum": "SUM", "min": "MINIMUM", "max": "MAXIMUM"}

Fields = Callable[[int], tuple[int, ...]]
"""From an array's address to the fields of a struct that points into it."""


def _unless_integer(dtype: DType) -> DType:
    """Integers of one width share their kernels wherever order does not matter."""
    return dtype if dtype.is_float else UNSIGNED[dtype.size]


def _table_type(schema: Schema, value: DType | None = None) -> str:
    value = value or UNSIGNED[schema.value.size]
    return f"Table<{_unless_integer(schema.key).cuda}, {schema.key_width}, {value.cuda}, {schema.value_width}>"


def _table_fields(geometry: Geometry) -> Fields:
    """`Table`; its first six fields are the header and the `Slots`."""
    slots, marks, keys, values, _ = geometry.offsets
    shape, rows = (geometry.slots, geometry.regions, geometry.last_in_region, geometry.tag_bits), geometry.rows
    return lambda at: (at, at + slots, *shape, at + marks, at + keys, at + values, rows)


def _scratch_fields(layout: Layout, n: int, needs_where: bool, admits: bool) -> Fields:
    """`Scratch`. Its last 16 bytes a key, if it `admits`, are `where` and `seen`."""
    words = ceil_div(n, 32)
    tallies, firsts, ranks = layout.add(64), layout.add(4 * words), layout.add(4 * (_MOST_BLOCKS + words))
    admitted, where = layout.add(n if admits else 0), layout.add(8 * n if needs_where or admits else 0)
    if not admits:
        return lambda at: (at + tallies, at + where, at + firsts, at + ranks, 0, 0)
    seen = layout.add(8 * n)
    return lambda at: (at + tallies, at + where, at + firsts, at + ranks, at + seen, at + admitted)


def _index_bits(source: Spec | None) -> int:
    """The field of a `Source`."""
    return -1 if source and source.size > 1 else 0


def _cooperative(gpu: Gpu, path: str, name: str, work: int) -> Launch:
    (kernel,) = gpu.load(f"hashing/{path}", name)
    blocks = min(ceil_div(work, _THREADS), kernel.resident_blocks(_THREADS), _MOST_BLOCKS)
    return kernel.configure(blocks, _THREADS, cooperative=True)


def _unpack(fields: Any, keys: Spec) -> tuple[Geometry, Schema, Fields, int]:
    geometry = as_geometry(fields)
    return geometry, geometry.schema, _table_fields(geometry), keys.size // geometry.schema.key_width


def plan_clear(gpu: Gpu, options: Any, table: Spec) -> Plan:
    nbytes = table.nbytes
    set_seed = gpu.load("hashing/upkeep.cuh", "set_seed")[0].configure(1, 1)

    def launch(stream: int, workspace: int, table: int, seed: int) -> None:
        gpu.fill(stream, table, 0, nbytes)
        set_seed(stream, table, seed)

    return Plan(launch)


def plan_lookup(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None, default: Spec | None) -> Plan:
    geometry, schema, fields, n = _unpack(options[0], keys)
    (kernel,) = gpu.load("hashing/lookup.cuh", f"lookup<{_table_type(schema)}, {str(geometry.frozen).lower()}>")
    run, index_bits = kernel.configure(ceil_div(n, 256), 256), _index_bits(default)
    for_each_key = int(default is not None and default.size > schema.value_width)

    def launch(
        stream: int, workspace: int, table: int, keys: int, mask: int, default: int, values: int, found: int, bits: int
    ) -> None:
        run(stream, *fields(table), keys, mask, n, default, index_bits, bits, for_each_key, values, found)

    return Plan(launch)


def plan_number(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Plan:
    geometry, schema, fields, n = _unpack(options[0], keys)
    run = _cooperative(gpu, "number.cuh", f"number<{_table_type(schema)}>", n)
    layout, in_place = Layout(), schema.value.size == 8
    scratch = _scratch_fields(layout, n, not in_place, geometry.fixed)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, ids: int, new: int) -> None:
        tallies, where, *rest = scratch(workspace)
        run(stream, *fields(table), keys, mask, n, tallies, ids if in_place else where, *rest, ids, new)

    return Plan(launch, layout.nbytes)


def plan_insert(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None, values: Spec | None) -> Plan:
    geometry, schema, fields, n = _unpack(options[0], keys)
    reduce, wants_won, ordered = options[1:]
    compares, adds_floats = reduce in ("min", "max"), reduce == "sum" and schema.value.is_float
    value = schema.value if compares or adds_floats else None
    arguments, index_bits = f"{_table_type(schema, value)}, {_REDUCE[reduce]}", _index_bits(values)
    if (compares and schema.value_width > 1) or (adds_floats and (ordered or schema.value.size == 2)):
        return _plan_fold(gpu, geometry, n, arguments, index_bits)

    overwrites = reduce == "last" and schema.packed and not wants_won
    adds_in_slots = reduce == "sum" and not schema.in_rows
    if (overwrites or (adds_in_slots and schema.value.size >= 4)) and _suits_bulk(gpu, geometry, n):
        return _plan_bulk(gpu, geometry, n, arguments, index_bits)

    run = _cooperative(gpu, "insert.cuh", f"insert<{arguments}>", n * schema.value_width)
    layout = Layout()
    scratch = _scratch_fields(layout, n, not (overwrites or adds_in_slots), geometry.fixed)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, values: int, won: int, bits: int) -> None:
        run(stream, *fields(table), keys, mask, n, *scratch(workspace), values, index_bits, bits, won)

    return Plan(launch, layout.nbytes)


def _suits_bulk(gpu: Gpu, geometry: Geometry, n: int) -> bool:
    """Whether a pass over the whole table, and the launches, cost less than a random access for each key."""
    keys_worth_the_launches = 2500 * gpu.multiprocessors
    pays = n >= geometry.slots // 4 + keys_worth_the_launches and geometry.slots * SLOT_BYTES > gpu.l2_bytes // 4
    return pays and geometry.regions <= _MOST_BINS**2


def _plan_bulk(gpu: Gpu, geometry: Geometry, n: int, arguments: str, index_bits: int) -> Plan:
    items, regions, fields = 8 if gpu.max_shared >= 96 << 10 else 4, geometry.regions, _table_fields(geometry)
    shift = ((regions - 1).bit_length() + 1) // 2
    groups = ceil_div(regions, 1 << shift)
    group_room, region_room = _room_for(n * 2**shift / regions), _room_for(n / regions)
    tile, cached = items * _THREADS, int(geometry.slots * SLOT_BYTES <= gpu.l2_bytes)

    def looping(name: str, blocks: int, threads: int, shared: int = 0) -> Launch:
        (kernel,) = gpu.load("hashing/bulk.cuh", name)
        blocks = min(blocks, _WAVES * kernel.resident_blocks(threads, shared))
        return kernel.configure(blocks, threads, shared=shared, overlap=True)

    def spread(bins: int, second: str, tiles: int) -> Launch:
        name = f"spread<{arguments}, {items}, {ceil_div(bins, _THREADS)}, {second}>"
        return looping(name, tiles, _THREADS, tile * SLOT_BYTES)

    begin = _cooperative(gpu, "bulk.cuh", f"begin_bulk<{arguments}>", n)
    passes = spread(groups, "false", ceil_div(n, tile)), spread(1 << shift, "true", groups * ceil_div(group_room, tile))
    build = looping(f"build<{arguments}>", regions, _BUILDERS)

    layout = Layout()
    job, cursors = layout.add(64), layout.add(4 * (groups + regions))
    by_group = layout.add(groups * group_room * SLOT_BYTES)
    scratch = _scratch_fields(layout, n, False, geometry.fixed)
    layout.nbytes -= 16 * n // 256 * 256 if geometry.fixed else 0  # The later kernels need neither `where` nor `seen`.
    by_region = layout.add(regions * region_room * SLOT_BYTES)

    def launch(stream: int, at: int, table: int, keys: int, mask: int, values: int, won: int, bits: int) -> None:
        batch, source = (*fields(table), keys, mask, n), (values, index_bits, bits)
        region_bins = at + by_region, at + cursors + 4 * groups, regions, region_room
        group_bins = at + by_group, at + cursors, groups, group_room
        begin(stream, *batch, *scratch(at), *source, at + job, at + cursors, groups + regions, cached)
        for run in passes:
            run(stream, *batch, *source, at + job, *group_bins, *region_bins, shift)
        build(stream, *fields(table), at + job, *region_bins)

    return Plan(launch, layout.nbytes)


def _room_for(mean: float) -> int:
    """A bin's length, six standard deviations above what distinct keys put there."""
    return 2 * math.ceil((mean + 6 * math.sqrt(mean)) / 2)


def _plan_fold(gpu: Gpu, geometry: Geometry, n: int, arguments: str, index_bits: int) -> Plan:
    schema, fields = geometry.schema, _table_fields(geometry)
    locate = _cooperative(gpu, "fold.cuh", f"locate<{_table_type(schema)}>", n)
    sort = plan_sort(gpu, 1, n, 8, 4)
    blocks = min(ceil_div(n * schema.value_width, 256), 1 << 20)
    fold = gpu.load("hashing/fold.cuh", f"fold<{arguments}>")[0].configure(blocks, 256)
    layout = Layout()
    scratch = _scratch_fields(layout, n, True, geometry.fixed)
    positions, sorting = layout.add(4 * n), layout.add(sort.workspace)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, values: int, won: int, bits: int) -> None:
        tallies, cells, *rest = scratch(workspace)
        locate(stream, *fields(table), keys, mask, n, tallies, cells, *rest)
        sort.launch(stream, workspace + sorting, cells, 0, cells, workspace + positions)
        fold(stream, *fields(table), tallies, cells, workspace + positions, n, values, index_bits, bits)

    return Plan(launch, layout.nbytes)


def plan_erase(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Plan:
    _, schema, fields, n = _unpack(options[0], keys)
    run = _cooperative(gpu, "erase.cuh", f"erase<{_table_type(schema)}>", n)
    layout = Layout()
    scratch, holes = _scratch_fields(layout, n, True, False), layout.add(8 * n if schema.in_rows else 0)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int) -> None:
        run(stream, *fields(table), keys, mask, n, *scratch(workspace), workspace + holes)

    return Plan(launch, layout.nbytes)


def plan_foresee(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Plan:
    _, schema, fields, n = _unpack(options[0], keys)
    (kernel,) = gpu.load("hashing/upkeep.cuh", f"foresee<{_table_type(schema)}, {options[1].cuda}>")
    run = kernel.configure(min(max(1, ceil_div(n, 8 * 1024)), kernel.resident_blocks(1024)), 1024)
    sketch_bytes = 4 * (SKETCH_REGISTERS + 1)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, entries: int) -> None:
        gpu.fill(stream, workspace, 0, sketch_bytes)
        run(stream, *fields(table), keys, mask, n, workspace, entries)

    return Plan(launch, sketch_bytes)


def plan_rebuild(gpu: Gpu, options: Any, table: Spec) -> Plan:
    old, new = map(as_geometry, options)
    (kernel,) = gpu.load("hashing/upkeep.cuh", f"rebuild<{str(new.frozen).lower()}>")
    run, kept = kernel.configure(new.regions, 256), to_signed(new.schema.payload_bits)
    old_fields, new_fields, source, target = _table_fields(old), _table_fields(new), old.offsets, new.offsets
    parts = [
        (0, 0, target.marks, target.keys),
        (source.keys, source.values, target.keys, target.values),
        (source.values, source.end, target.values, target.end),
    ]

    def launch(stream: int, workspace: int, table: int, rebuilt: int) -> None:
        run(stream, *old_fields(table)[:6], *new_fields(rebuilt)[:6], kept)
        for old_begin, old_end, begin, end in parts:
            copied = min(old_end - old_begin, end - begin)
            gpu.copy(stream, rebuilt + begin, table + old_begin, copied)
            gpu.fill(stream, rebuilt + begin + copied, 0, end - begin - copied)

    return Plan(launch)


def plan_list_keys(gpu: Gpu, options: Any, table: Spec) -> Plan:
    geometry, count = as_geometry(options[0]), options[1]
    schema, fields = geometry.schema, _table_fields(geometry)
    key_bytes = schema.key_width * schema.key.size
    rank = UNSIGNED[4 if key_bytes <= 4 else 8]
    types = f"<{_table_type(schema)}, {schema.key.cuda}, {rank.cuda}>"
    listing, unranking = gpu.load("hashing/upkeep.cuh", f"list_ranks{types}", f"unrank{types}")
    list_ranks = listing.configure(ceil_div(geometry.slots + SPARE_SLOTS, 256), 256)
    sort, unrank = plan_sort(gpu, 1, count, rank.size, 0), unranking.configure(ceil_div(count, 256), 256)
    layout, in_place = Layout(), key_bytes == rank.size
    listed, sorting, apart = layout.add(8), layout.add(sort.workspace), layout.add(0 if in_place else count * rank.size)

    def launch(stream: int, workspace: int, table: int, keys: int) -> None:
        ranks = keys if in_place else workspace + apart
        gpu.fill(stream, workspace + listed, 0, 8)
        list_ranks(stream, *fields(table), workspace + listed, ranks)
        sort.launch(stream, workspace + sorting, ranks, 0, ranks, 0)
        unrank(stream, ranks, count, keys)

    return Plan(launch, layout.nbytes)
