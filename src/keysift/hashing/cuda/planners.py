"""Plans the operations on a table for a GPU."""

from __future__ import annotations

import math
from typing import Any

from keysift.core.dtypes import UNSIGNED, DType
from keysift.core.operation import ceil_div
from keysift.cuda.plan import Address, DeviceArray, Plan, Pointer, Scalar
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.hashing import ops, tuning
from keysift.hashing.cuda import arguments as structs
from keysift.hashing.cuda.arguments import RECORD_BYTES, SKETCH_BYTES, Batch, Bins, Scratch, Slots, Source, Table
from keysift.hashing.geometry import SLOT_BYTES, SPARE_SLOTS, Geometry, Schema
from keysift.hashing.tuning import MAX_BLOCKS, PLAIN_THREADS, SKETCH_THREADS, THREADS

_REDUCE = {"last": "LAST", "first": "FIRST", "sum": "SUM", "min": "MINIMUM", "max": "MAXIMUM"}


def _table_type(schema: Schema, value: DType | None = None) -> str:
    """Integers of one width share their kernels wherever order does not matter."""
    key, value = schema.key if schema.key.is_float else UNSIGNED[schema.key.size], value or UNSIGNED[schema.value.size]
    return f"Table<{key.cuda}, {schema.key_width}, {value.cuda}, {schema.value_width}>"


def _table(geometry: Geometry, state: Address) -> Table:
    offsets = geometry.offsets
    slots = Slots(
        at=state + offsets.slots, size=geometry.slots, regions=geometry.regions,
        last_in_region=geometry.last_in_region, tag_bits=geometry.tag_bits,
    )  # fmt: skip
    marks, keys, values = state + offsets.marks, state + offsets.keys, state + offsets.values
    return Table(header=state, slots=slots, marks=marks, keys=keys, values=values, rows=geometry.rows)


def _unpack(geometry: Geometry, state: Address, keys: DeviceArray, mask: Pointer) -> tuple[Schema, Table, Batch]:
    schema = geometry.schema
    return schema, _table(geometry, state), Batch(keys=keys, mask=mask, size=keys.size // schema.key_width)


def _source(array: DeviceArray | None, bits: Scalar) -> Source:
    return Source(data=array, index_bits=-1 if array and array.size > 1 else 0, bits=bits)


def _scratch(plan: Plan, n: int, fixed: bool, where: Pointer, seen: Pointer = None) -> Scratch:
    """`where` and `seen` take 8 bytes a key each. A fixed table needs both, and gets those that the caller lacks."""
    words, accepted = ceil_div(n, 32), None
    if fixed:
        where, seen, accepted = where or plan.scratch(8 * n), seen or plan.scratch(8 * n), plan.scratch(n)
    tallies, firsts, ranks = plan.scratch(RECORD_BYTES), plan.scratch(4 * words), plan.scratch(4 * (MAX_BLOCKS + words))
    return Scratch(tallies=tallies, where=where, firsts=firsts, ranks=ranks, seen=seen, accepted=accepted)


def _launch_cooperative(plan: Plan, file: str, name: str, arguments: tuple[Any, ...], work: int) -> None:
    (kernel,) = plan.gpu.load(f"hashing/cuda/{file}", name)
    blocks = min(ceil_div(work, THREADS), kernel.resident_blocks(THREADS), MAX_BLOCKS)
    plan.launch(kernel, arguments, blocks, THREADS, cooperative=True)


def plan_clear(plan: Plan, geometry: Geometry, state: DeviceArray, seed: Scalar) -> None:
    (set_seed,) = plan.gpu.load("hashing/cuda/rehash.cuh", "set_seed")
    plan.fill(state, 0, state.nbytes)
    plan.launch(set_seed, structs.SeedArguments(header=state, seed=seed), 1, 1)


def plan_lookup(
    plan: Plan, options: ops.LookupOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    default: DeviceArray | None, values: DeviceArray | None, found: DeviceArray | None, bits: Scalar,
) -> None:  # fmt: skip
    schema, table, batch = _unpack(options.geometry, state, keys, mask)
    name = f"lookup<{_table_type(schema)}, {str(options.geometry.frozen).lower()}>"
    (kernel,) = plan.gpu.load("hashing/cuda/lookup.cuh", name)
    per_key = int(default is not None and default.size > schema.value_width)
    arguments = structs.LookupArguments(
        table=table, batch=batch, missing=_source(default, bits), missing_per_key=per_key, values=values, found=found
    )
    plan.launch(kernel, arguments, ceil_div(batch.size, PLAIN_THREADS), PLAIN_THREADS)


def plan_assign_ids(
    plan: Plan, options: ops.AssignIdsOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    ids: DeviceArray, new: DeviceArray | None,
) -> None:  # fmt: skip
    schema, table, batch = _unpack(options.geometry, state, keys, mask)
    where = ids if schema.value.size == 8 else plan.scratch(8 * batch.size)
    scratch = _scratch(plan, batch.size, options.geometry.fixed, where)
    arguments = structs.AssignIdsArguments(table=table, batch=batch, scratch=scratch, ids=ids, is_new=new)
    _launch_cooperative(plan, "assign_ids.cuh", f"assign_ids<{_table_type(schema)}>", arguments, batch.size)


def plan_insert(
    plan: Plan, options: ops.InsertOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    values: DeviceArray | None, won: DeviceArray | None, bits: Scalar,
) -> None:  # fmt: skip
    geometry, reduce, source = options.geometry, options.reduce, _source(values, bits)
    schema, table, batch = _unpack(geometry, state, keys, mask)
    compares, adds_floats = reduce in ("min", "max"), reduce == "sum" and schema.value.is_float
    types = f"{_table_type(schema, schema.value if compares or adds_floats else None)}, {_REDUCE[reduce]}"
    overwrites = reduce == "last" and schema.packed and not options.return_won
    adds_in_slots, n = reduce == "sum" and not schema.in_rows, batch.size
    if (compares and schema.value_width > 1) or (adds_floats and (options.deterministic or schema.value.size == 2)):
        _plan_fold(plan, geometry, types, table, batch, source)
    elif (overwrites or (adds_in_slots and schema.value.size >= 4)) and _suits_bulk(plan, geometry, n):
        _plan_bulk(plan, geometry, types, table, batch, source)
    else:
        scratch = _scratch(plan, n, geometry.fixed, None if overwrites or adds_in_slots else plan.scratch(8 * n))
        arguments = structs.InsertArguments(table=table, batch=batch, scratch=scratch, values=source, won=won)
        _launch_cooperative(plan, "insert.cuh", f"insert<{types}>", arguments, n * schema.value_width)


def _suits_bulk(plan: Plan, geometry: Geometry, n: int) -> bool:
    """Says whether a pass over the whole table, and the launches, cost less than a random access for each key."""
    is_long = n >= geometry.slots // 4 + tuning.BULK_KEYS_PER_SM * plan.gpu.multiprocessors
    return is_long and geometry.slots * SLOT_BYTES > plan.gpu.l2_bytes // 4 and geometry.regions <= tuning.MAX_BINS**2


def _plan_bulk(plan: Plan, geometry: Geometry, types: str, table: Table, batch: Batch, values: Source) -> None:
    gpu, n, regions = plan.gpu, batch.size, geometry.regions
    items = tuning.PARTITION_ITEMS // (1 if gpu.max_shared >= tuning.PARTITION_SHARED else 2)
    shift = ((regions - 1).bit_length() + 1) // 2
    groups, tile = ceil_div(regions, 1 << shift), items * THREADS
    group_room, region_room = _room_for(n * 2**shift / regions), _room_for(n / regions)
    cursors, by_group = plan.scratch(4 * (groups + regions)), plan.scratch(groups * group_room * SLOT_BYTES)
    by_region = plan.scratch(regions * region_room * SLOT_BYTES)
    # Only `begin_bulk` needs `where` and `seen`, so they borrow these bins, which hold at least 16 bytes a key.
    scratch = _scratch(plan, n, geometry.fixed, where=by_region, seen=by_region + 8 * n)
    arguments = structs.BulkArguments(
        table=table, batch=batch, scratch=scratch, values=values, job=plan.scratch(RECORD_BYTES),
        groups=Bins(records=by_group, cursors=cursors, size=groups, room=group_room),
        regions=Bins(records=by_region, cursors=cursors + 4 * groups, size=regions, room=region_room),
        bins=groups + regions, shift=shift, fits_in_cache=int(geometry.slots * SLOT_BYTES <= gpu.l2_bytes),
    )  # fmt: skip

    def launch_looping(name: str, arguments: tuple[Any, ...], blocks: int, threads: int, shared: int = 0) -> None:
        (kernel,) = gpu.load("hashing/cuda/bulk.cuh", name)
        blocks = min(blocks, tuning.WAVES * kernel.resident_blocks(threads, shared))
        plan.launch(kernel, arguments, blocks, threads, shared=shared, pdl=True)

    _launch_cooperative(plan, "bulk.cuh", f"begin_bulk<{types}>", arguments, n)
    passes = (groups, "false", ceil_div(n, tile)), (1 << shift, "true", groups * ceil_div(group_room, tile))
    for bins, second, tiles in passes:
        name = f"radix_partition<{types}, {items}, {ceil_div(bins, THREADS)}, {second}>"
        launch_looping(name, arguments, tiles, THREADS, tile * SLOT_BYTES)
    of_build = structs.BuildArguments(table=table, job=arguments.job, regions=arguments.regions)
    launch_looping(f"build<{types}>", of_build, regions, tuning.BUILDERS)


def _room_for(mean: float) -> int:
    """Returns a bin's length, which is six standard deviations above what distinct keys put there."""
    return 2 * math.ceil((mean + 6 * math.sqrt(mean)) / 2)


def _plan_fold(plan: Plan, geometry: Geometry, types: str, table: Table, batch: Batch, values: Source) -> None:
    schema, n = geometry.schema, batch.size
    cells, positions = plan.scratch(8 * n), plan.scratch(4 * n)
    scratch = _scratch(plan, n, geometry.fixed, cells)
    arguments = structs.FoldArguments(table=table, batch=batch, scratch=scratch, values=values, positions=positions)
    _launch_cooperative(plan, "fold.cuh", f"locate<{_table_type(schema)}>", arguments, n)
    source, target = SortColumns(keys=cells, payloads=None), SortColumns(keys=cells, payloads=positions)
    plan_sort(plan, source, target, rows=1, length=n, key_bytes=8, payload_bytes=4)
    (fold,) = plan.gpu.load("hashing/cuda/fold.cuh", f"fold<{types}>")
    plan.launch(fold, arguments, min(ceil_div(n * schema.value_width, PLAIN_THREADS), 1 << 20), PLAIN_THREADS)


def plan_erase(plan: Plan, geometry: Geometry, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None) -> None:
    schema, table, batch = _unpack(geometry, state, keys, mask)
    scratch = _scratch(plan, batch.size, fixed=False, where=plan.scratch(8 * batch.size))
    holes = plan.scratch(8 * batch.size) if schema.in_rows else None
    arguments = structs.EraseArguments(table=table, batch=batch, scratch=scratch, holes=holes)
    _launch_cooperative(plan, "erase.cuh", f"erase<{_table_type(schema)}>", arguments, batch.size)


def plan_estimate_size(
    plan: Plan, options: ops.EstimateOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    entries: DeviceArray,
) -> None:  # fmt: skip
    schema, table, batch = _unpack(options.geometry, state, keys, mask)
    name = f"estimate_size<{_table_type(schema)}, {entries.dtype.cuda}>"
    (kernel,) = plan.gpu.load("hashing/cuda/hyperloglog.cuh", name)
    blocks = max(1, ceil_div(batch.size, tuning.SKETCH_KEYS_PER_THREAD * SKETCH_THREADS))
    sketch = plan.scratch(SKETCH_BYTES)
    plan.fill(sketch, 0, SKETCH_BYTES)
    arguments = structs.EstimateArguments(table=table, batch=batch, sketch=sketch, entries=entries)
    plan.launch(kernel, arguments, min(blocks, kernel.resident_blocks(SKETCH_THREADS)), SKETCH_THREADS)


def plan_rehash(plan: Plan, options: ops.RehashOptions, state: DeviceArray, rebuilt: DeviceArray) -> None:
    old, new = options.old, options.new
    (kernel,) = plan.gpu.load("hashing/cuda/rehash.cuh", f"rehash<{str(new.frozen).lower()}>")
    old_slots, slots, kept = _table(old, state).slots, _table(new, rebuilt).slots, new.schema.payload_bits
    arguments = structs.RehashArguments(old_header=state, old_slots=old_slots, header=rebuilt, slots=slots, kept=kept)
    plan.launch(kernel, arguments, new.regions, tuning.REHASH_THREADS)
    source, target = old.offsets, new.offsets
    plan.fill(rebuilt + target.marks, 0, target.keys - target.marks)
    for old_begin, old_end, begin, end in (
        (source.keys, source.values, target.keys, target.values),
        (source.values, source.end, target.values, target.end),
    ):
        copied = min(old_end - old_begin, end - begin)
        plan.copy(rebuilt + begin, state + old_begin, copied)
        plan.fill(rebuilt + begin + copied, 0, end - begin - copied)


def plan_list_keys(plan: Plan, options: ops.ListOptions, state: DeviceArray, keys: DeviceArray) -> None:
    geometry, schema, length = options.geometry, options.geometry.schema, options.length
    key_bytes = schema.key_width * schema.key.size
    sort_key = UNSIGNED[4 if key_bytes <= 4 else 8]
    types = f"<{_table_type(schema)}, {schema.key.cuda}, {sort_key.cuda}>"
    encode, decode = plan.gpu.load("hashing/cuda/list_keys.cuh", f"list_sort_keys{types}", f"decode_sort_keys{types}")
    listed, sort_keys = plan.scratch(8), keys if key_bytes == sort_key.size else plan.scratch(length * sort_key.size)
    table, columns = _table(geometry, state), SortColumns(keys=sort_keys, payloads=None)
    arguments = structs.ListArguments(table=table, listed=listed, sort_keys=sort_keys, keys=keys, length=length)
    plan.fill(listed, 0, 8)
    plan.launch(encode, arguments, ceil_div(geometry.slots + SPARE_SLOTS, PLAIN_THREADS), PLAIN_THREADS)
    plan_sort(plan, columns, columns, rows=1, length=length, key_bytes=sort_key.size, payload_bytes=0)
    plan.launch(decode, arguments, ceil_div(length, PLAIN_THREADS), PLAIN_THREADS)
