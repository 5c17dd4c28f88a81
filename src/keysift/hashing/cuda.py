"""Plans the operations on a table for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keysift.hashing.geometry import SKETCH_REGISTERS, Geometry, Schema, as_geometry
from keysift.runtime.dtypes import UNSIGNED, DType, to_signed
from keysift.runtime.gpu import Gpu, Launch
from keysift.runtime.operation import Layout, Plan, Spec, ceil_div
from keysift.sorting.cuda import plan_sort

_THREADS = 512
_MOST_BLOCKS = 1024
"""As in phases.cuh."""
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
    """`Table`; its first five fields are the header and the `Slots`."""
    slots, marks, keys, values, _ = geometry.offsets
    size, regions, last, rows = geometry.slots, geometry.regions, geometry.last_in_region, geometry.rows
    return lambda at: (at, at + slots, size, regions, last, at + marks, at + keys, at + values, rows)


def _scratch_fields(layout: Layout, n: int, needs_where: bool, admits: bool) -> Fields:
    """`Scratch`."""
    words = ceil_div(n, 32)
    tallies, where = layout.add(64), layout.add(8 * n if needs_where else 0)
    firsts, ranks = layout.add(4 * words), layout.add(4 * (_MOST_BLOCKS + words))
    if not admits:
        return lambda at: (at + tallies, at + where, at + firsts, at + ranks, 0, 0)
    seen, admitted = layout.add(8 * n), layout.add(n)
    return lambda at: (at + tallies, at + where, at + firsts, at + ranks, at + seen, at + admitted)


def _cooperative(gpu: Gpu, path: str, name: str, work: int) -> Launch:
    (kernel,) = gpu.load(f"hashing/{path}", name)
    blocks = min(ceil_div(work, _THREADS), kernel.resident_blocks(_THREADS), _MOST_BLOCKS)
    return kernel.configure(blocks, _THREADS, cooperative=True)


def _unpack(fields: Any, keys: Spec) -> tuple[Geometry, Schema, Fields, int]:
    geometry = as_geometry(fields)
    return geometry, geometry.schema, _table_fields(geometry), keys.size // geometry.schema.key_width


def plan_clear(gpu: Gpu, options: Any, table: Spec) -> Plan:
    offsets = as_geometry(options[0]).offsets
    set_seed = gpu.load("hashing/upkeep.cuh", "set_seed")[0].configure(1, 1)

    def launch(stream: int, workspace: int, table: int, seed: int) -> None:
        gpu.fill(stream, table, 0, offsets.keys)
        gpu.fill(stream, table + offsets.values, 0, offsets.end - offsets.values)
        set_seed(stream, table, seed)

    return Plan(launch)


def plan_lookup(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None, default: Spec | None) -> Plan:
    geometry, schema, fields, n = _unpack(options[0], keys)
    (kernel,) = gpu.load("hashing/lookup.cuh", f"lookup<{_table_type(schema)}, {str(geometry.filtered).lower()}>")
    run, period = kernel.configure(ceil_div(n, 256), 256), default.size if default else 0

    def launch(
        stream: int, workspace: int, table: int, keys: int, mask: int, default: int, values: int, found: int, bits: int
    ) -> None:
        run(stream, *fields(table), keys, mask, n, default, period, bits, values, found)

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
    arguments, period = f"<{_table_type(schema, value)}, {_REDUCE[reduce]}>", values.size if values else 0
    if (compares and schema.value_width > 1) or (adds_floats and (ordered or schema.value.size == 2)):
        return _plan_fold(gpu, geometry, n, arguments, period)

    run = _cooperative(gpu, "insert.cuh", f"insert{arguments}", n * schema.value_width)
    one_pass = (reduce == "sum" and not schema.in_rows) or (reduce == "last" and schema.packed and not wants_won)
    layout = Layout()
    scratch = _scratch_fields(layout, n, geometry.fixed or not one_pass, geometry.fixed)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, values: int, won: int, bits: int) -> None:
        run(stream, *fields(table), keys, mask, n, *scratch(workspace), values, period, bits, won)

    return Plan(launch, layout.nbytes)


def _plan_fold(gpu: Gpu, geometry: Geometry, n: int, arguments: str, period: int) -> Plan:
    schema, fields = geometry.schema, _table_fields(geometry)
    locate = _cooperative(gpu, "fold.cuh", f"locate<{_table_type(schema)}>", n)
    sort = plan_sort(gpu, 1, n, 8, 4)
    blocks = min(ceil_div(n * schema.value_width, 256), 1 << 20)
    fold = gpu.load("hashing/fold.cuh", f"fold{arguments}")[0].configure(blocks, 256)
    layout = Layout()
    scratch = _scratch_fields(layout, n, True, geometry.fixed)
    positions, sorting = layout.add(4 * n), layout.add(sort.workspace)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, values: int, won: int, bits: int) -> None:
        tallies, cells, *rest = scratch(workspace)
        locate(stream, *fields(table), keys, mask, n, tallies, cells, *rest)
        sort.launch(stream, workspace + sorting, cells, 0, cells, workspace + positions)
        fold(stream, *fields(table), tallies, cells, workspace + positions, n, values, period, bits)

    return Plan(launch, layout.nbytes)


def plan_erase(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Plan:
    _, schema, fields, n = _unpack(options[0], keys)
    run = _cooperative(gpu, "erase.cuh", f"erase<{_table_type(schema)}>", n)
    layout = Layout()
    scratch, holes = _scratch_fields(layout, n, True, False), layout.add(8 * n if schema.in_rows else 0)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int) -> None:
        run(stream, *fields(table), keys, mask, n, *scratch(workspace), workspace + holes)

    return Plan(launch, layout.nbytes)


def plan_sketch(gpu: Gpu, options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Plan:
    _, schema, fields, n = _unpack(options[0], keys)
    (kernel,) = gpu.load("hashing/upkeep.cuh", f"sketch<{_table_type(schema)}>")
    run = kernel.configure(min(ceil_div(n, 8 * 1024), kernel.resident_blocks(1024)), 1024)

    def launch(stream: int, workspace: int, table: int, keys: int, mask: int, registers: int, sieve: int) -> None:
        gpu.fill(stream, registers, 0, 4 * SKETCH_REGISTERS)
        run(stream, *fields(table), keys, mask, n, sieve, registers)

    return Plan(launch)


def plan_rebuild(gpu: Gpu, options: Any, table: Spec) -> Plan:
    old, new = map(as_geometry, options)
    (kernel,) = gpu.load("hashing/upkeep.cuh", f"rebuild<{str(new.filtered).lower()}>")
    run, kept = kernel.configure(new.regions, 256), to_signed(new.schema.payload_bits)
    old_fields, new_fields, source, target = _table_fields(old), _table_fields(new), old.offsets, new.offsets
    key_bytes = min(source.values - source.keys, target.values - target.keys)
    value_bytes = min(source.end - source.values, target.end - target.values)

    def launch(stream: int, workspace: int, table: int, rebuilt: int) -> None:
        run(stream, *old_fields(table)[:5], *new_fields(rebuilt)[:5], kept)
        gpu.fill(stream, rebuilt + target.marks, 0, target.keys - target.marks)
        gpu.copy(stream, rebuilt + target.keys, table + source.keys, key_bytes)
        gpu.copy(stream, rebuilt + target.values, table + source.values, value_bytes)
        gpu.fill(stream, rebuilt + target.values + value_bytes, 0, target.end - target.values - value_bytes)

    return Plan(launch)


def plan_list_entries(gpu: Gpu, options: Any, table: Spec) -> Plan:
    geometry = as_geometry(options[0])
    (kernel,) = gpu.load("hashing/upkeep.cuh", f"list_entries<{_table_type(geometry.schema)}>")
    run, fields = kernel.configure(ceil_div(geometry.slots + 1, 256), 256), _table_fields(geometry)

    def launch(stream: int, workspace: int, table: int, keys: int, values: int) -> None:
        gpu.fill(stream, workspace, 0, 8)
        run(stream, *fields(table), workspace, keys, values)

    return Plan(launch, 8)
