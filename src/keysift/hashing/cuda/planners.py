"""Plans the operations on a table for a GPU."""

from __future__ import annotations

from keysift.core.dtypes import UNSIGNED
from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan, Pointer, Scalar
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.hashing import ops, tuning
from keysift.hashing.cuda import arguments as structs
from keysift.hashing.cuda.arguments import NO_VALUES, SKETCH_BYTES, Batch, Source, Table
from keysift.hashing.cuda.launches import (
    launch_cooperative,
    launch_looping,
    launch_sketch,
    reserve_scratch,
    source_of,
    table_at,
    table_type,
    unpack,
)
from keysift.hashing.cuda.partition import Record, plan_partition, reserve_bins
from keysift.hashing.geometry import SPARE_SLOTS, Geometry
from keysift.hashing.tuning import PLAIN_THREADS

_REDUCE = {"last": "LAST", "first": "FIRST", "sum": "SUM", "min": "MINIMUM", "max": "MAXIMUM"}


def plan_clear(plan: Plan, geometry: Geometry, state: DeviceArray, seed: Scalar) -> None:
    (set_seed,) = plan.gpu.load("hashing/cuda/rehash.cuh", "set_seed")
    plan.fill(state, 0, state.nbytes)
    plan.launch(set_seed, structs.SeedArguments(header=state, seed=seed), 1, 1)


def plan_lookup(
    plan: Plan, options: ops.LookupOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    default: DeviceArray | None, values: DeviceArray | None, found: DeviceArray | None, bits: Scalar,
) -> None:  # fmt: skip
    schema, table, batch = unpack(options.geometry, state, keys, mask)
    name = f"lookup<{table_type(schema)}, {str(options.geometry.frozen).lower()}>"
    (kernel,) = plan.gpu.load("hashing/cuda/lookup.cuh", name)
    per_key = int(default is not None and default.size > schema.value_width)
    arguments = structs.LookupArguments(
        table=table, batch=batch, missing=source_of(default, bits), missing_per_key=per_key, values=values, found=found
    )
    plan.launch(kernel, arguments, ceil_div(batch.size, PLAIN_THREADS), PLAIN_THREADS, pdl=True)


def plan_decode(plan: Plan, geometry: Geometry, state: DeviceArray, ids: DeviceArray, keys: DeviceArray) -> None:
    unit, units = geometry.schema.key_units
    kind = table_type(geometry.schema._replace(key=UNSIGNED[unit], key_shape=(units,)))
    (kernel,) = plan.gpu.load("hashing/cuda/lookup.cuh", f"decode<{kind}>")
    arguments = structs.DecodeArguments(table=table_at(geometry, state), ids=ids, size=ids.size, keys=keys)
    plan.launch(kernel, arguments, ceil_div(ids.size * units, tuning.DECODE_AHEAD * PLAIN_THREADS), PLAIN_THREADS)


def plan_assign_ids(
    plan: Plan, options: ops.AssignIdsOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    ids: DeviceArray, new: DeviceArray | None,
) -> None:  # fmt: skip
    schema, table, batch = unpack(options.geometry, state, keys, mask)
    where = ids if schema.value.size == 8 else plan.scratch(8 * batch.size)
    record, outputs = Record.of(schema, has_position=True), (where, ids, new)
    if _plan_bulk(plan, options.geometry, table_type(schema), "ASSIGN_IDS", record, table, batch, NO_VALUES, outputs):
        return
    scratch = reserve_scratch(plan, batch.size, options.geometry.fixed, True, where)
    arguments = structs.AssignIdsArguments(table=table, batch=batch, scratch=scratch, ids=ids, is_new=new)
    launch_cooperative(plan, "assign_ids.cuh", f"assign_ids<{table_type(schema)}>", arguments, batch.size)


def plan_insert(
    plan: Plan, options: ops.InsertOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    values: DeviceArray | None, won: DeviceArray | None, bits: Scalar,
) -> None:  # fmt: skip
    geometry, reduce, source = options.geometry, options.reduce, source_of(values, bits)
    schema, table, batch = unpack(geometry, state, keys, mask)
    compares, adds_floats, n = reduce in ("min", "max"), reduce == "sum" and schema.value.is_float, batch.size
    kind = table_type(schema, schema.value if compares or adds_floats else None)
    if adds_floats and options.deterministic:
        return _plan_fold(plan, geometry, kind, table, batch, source)
    record = Record.of(schema, value_bytes=schema.value.size, has_position=reduce != "sum")
    if not (compares or won) and _plan_bulk(plan, geometry, kind, _REDUCE[reduce], record, table, batch, source):
        return None
    adds_halves = adds_floats and schema.value.size == 2
    overwrites = reduce == "last" and schema.packed and not (schema.compact or won)
    adds_at_once = reduce == "sum" and not (schema.in_rows or adds_halves)
    where = None if overwrites or adds_at_once else plan.scratch(8 * n)
    seen = plan.scratch(8 * n) if adds_halves or (compares and schema.value_width > 1) else None
    scratch = reserve_scratch(plan, n, geometry.fixed, schema.in_rows, where, seen)
    if adds_halves:  # In rows, only the keys that repeat need sums.
        sums = plan.scratch(4 * schema.value_width * min(n // 2, geometry.rows)) if schema.in_rows else seen
        scratch = scratch._replace(sums=sums)
    arguments = structs.InsertArguments(table=table, batch=batch, scratch=scratch, values=source, won=won)
    name = f"insert<{kind}, {_REDUCE[reduce]}>"
    return launch_cooperative(plan, "insert.cuh", name, arguments, n * schema.value_width)


def _plan_bulk(
    plan: Plan, geometry: Geometry, kind: str, reduce: str, record: Record, table: Table, batch: Batch, values: Source,
    of_indexer: tuple[Pointer, Pointer, Pointer] = (None, None, None),
) -> bool:  # fmt: skip
    """Plans a write region by region if a pass over the table costs less than a random access for each key.

    An indexer gives its `where`, ids and `new`.
    """
    gpu, n, schema, erases, (where, ids, new) = plan.gpu, batch.size, geometry.schema, reduce == "ERASE", of_indexer
    table_bytes = geometry.slots * schema.slot_bytes
    bytes_per_key = tuning.BULK_ERASE_BYTES_PER_KEY if erases else tuning.BULK_BYTES_PER_KEY
    is_long = n >= table_bytes // bytes_per_key + tuning.BULK_KEYS_PER_SM * gpu.multiprocessors
    if ids:  # A batch that is longer than the table is not mostly new.
        suits = not schema.wide and n <= geometry.slots and table_bytes > gpu.l2_bytes
    else:  # While the table stays in the cache, a write that can be done in one pass gains nothing.
        is_one_pass = reduce == "SUM" or (reduce == "LAST" and schema.packed) or (schema.compact and not erases)
        suits = not schema.in_rows and table_bytes > gpu.l2_bytes // (1 if is_one_pass else 4)
    if not (suits and is_long):
        return False
    # The first and last kernels borrow the memory of the bins. An indexer also needs its links, and perhaps `where`.
    budget = (tuning.BIN_BYTES_PER_KEY - 4 * bool(ids) - 8 * (where is not ids)) * n
    padded = record.padded_for(geometry.regions)
    if partition := reserve_bins(plan, n, geometry.regions, padded, budget, at_least=17 * n):
        record = padded
    else:
        partition = reserve_bins(plan, n, geometry.regions, record, budget, at_least=17 * n)
    if partition is None or (memory := partition.groups.records) is None:
        return False
    scratch = reserve_scratch(plan, n, geometry.fixed and not erases, bool(ids), where or memory, memory + 8 * n)
    arguments = structs.BulkArguments(
        table=table, batch=batch, scratch=scratch._replace(sums=scratch.seen), values=values, partition=partition,
        left=memory + 16 * n, only_if_empty=int(table_bytes <= gpu.l2_bytes and not erases), ids=ids, is_new=new,
    )  # fmt: skip
    unsigned = table_type(geometry.schema)
    launch_cooperative(plan, "bulk.cuh", f"begin_bulk<{unsigned}>", arguments, n)
    plan_partition(plan, unsigned, record, structs.PartitionArguments(batch=batch, values=values, partition=partition))
    types = f"{kind}, {record.cuda}"
    others = {"ERASE": f"erase_regions<{types}>", "ASSIGN_IDS": f"claim_regions<{types}>"}
    name = others.get(reduce, f"build_regions<{types}, {reduce}>")
    launch_looping(plan, "bulk.cuh", name, arguments, geometry.regions, tuning.BUILDERS)
    launch_cooperative(plan, "bulk.cuh", f"finish_bulk<{kind}, {reduce}>", arguments, n)
    return True


def _plan_fold(plan: Plan, geometry: Geometry, kind: str, table: Table, batch: Batch, values: Source) -> None:
    schema, n = geometry.schema, batch.size
    cells, positions = plan.scratch(8 * n), plan.scratch(4 * n)
    scratch = reserve_scratch(plan, n, geometry.fixed, schema.in_rows, cells)
    arguments = structs.FoldArguments(table=table, batch=batch, scratch=scratch, values=values, positions=positions)
    launch_cooperative(plan, "fold.cuh", f"locate<{table_type(schema)}>", arguments, n)
    source, target = SortColumns(keys=cells, payloads=None), SortColumns(keys=cells, payloads=positions)
    plan_sort(plan, source, target, rows=1, length=n, key_bytes=8, payload_bytes=4)
    (fold,) = plan.gpu.load("hashing/cuda/fold.cuh", f"fold<{kind}>")
    plan.launch(fold, arguments, min(ceil_div(n * schema.value_width, PLAIN_THREADS), 1 << 20), PLAIN_THREADS)


def plan_erase(plan: Plan, geometry: Geometry, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None) -> None:
    schema, table, batch = unpack(geometry, state, keys, mask)
    kind, n = table_type(schema), batch.size
    if not _plan_bulk(plan, geometry, kind, "ERASE", Record.of(schema), table, batch, NO_VALUES):
        scratch = reserve_scratch(
            plan, n, False, False, plan.scratch(8 * n), plan.scratch(8 * n) if schema.in_rows else None
        )
        arguments = structs.EraseArguments(table=table, batch=batch, scratch=scratch)
        launch_cooperative(plan, "erase.cuh", f"erase<{kind}>", arguments, n)


def plan_estimate_size(
    plan: Plan, options: ops.EstimateOptions, state: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    entries: DeviceArray,
) -> None:  # fmt: skip
    schema, table, batch = unpack(options.geometry, state, keys, mask)
    name = f"estimate_size<{table_type(schema)}, {entries.dtype.cuda}>"
    sketch = plan.scratch(SKETCH_BYTES)
    plan.fill(sketch, 0, SKETCH_BYTES)
    arguments = structs.EstimateArguments(table=table, batch=batch, sketch=sketch, entries=entries)
    launch_sketch(plan, "hyperloglog.cuh", name, arguments, batch.size)


def plan_rehash(plan: Plan, options: ops.RehashOptions, state: DeviceArray, rebuilt: DeviceArray) -> None:
    old, new = options.old, options.new
    name = f"rehash<SlotsOf<{str(new.schema.compact).lower()}>, {str(new.frozen).lower()}>"
    (kernel,) = plan.gpu.load("hashing/cuda/rehash.cuh", name)
    old_slots, slots, kept = table_at(old, state).slots, table_at(new, rebuilt).slots, new.schema.payload_bits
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
    types = f"<{table_type(schema)}, {schema.key.cuda}, {sort_key.cuda}>"
    encode, decode = plan.gpu.load("hashing/cuda/list_keys.cuh", f"list_sort_keys{types}", f"decode_sort_keys{types}")
    listed, sort_keys = plan.scratch(8), keys if key_bytes == sort_key.size else plan.scratch(length * sort_key.size)
    table, columns = table_at(geometry, state), SortColumns(keys=sort_keys, payloads=None)
    arguments = structs.ListArguments(table=table, listed=listed, sort_keys=sort_keys, keys=keys, length=length)
    plan.fill(listed, 0, 8)
    plan.launch(encode, arguments, ceil_div(geometry.slots + SPARE_SLOTS, PLAIN_THREADS), PLAIN_THREADS)
    plan_sort(plan, columns, columns, rows=1, length=length, key_bytes=sort_key.size, payload_bytes=0)
    plan.launch(decode, arguments, ceil_div(length, PLAIN_THREADS), PLAIN_THREADS)
