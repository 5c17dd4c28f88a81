"""What the planners of hashing share: the kernels' view of a table, a write's workspace, and the shapes of grids."""

from __future__ import annotations

from typing import Any

from keysift.core.dtypes import UNSIGNED, DType
from keysift.core.operation import ceil_div
from keysift.cuda.plan import Address, DeviceArray, Plan, Pointer, Scalar
from keysift.hashing import tuning
from keysift.hashing.cuda.arguments import RECORD_BYTES, Batch, Scratch, Slots, Source, Table
from keysift.hashing.geometry import Geometry, Schema
from keysift.hashing.tuning import MAX_BLOCKS, SKETCH_THREADS, THREADS


def table_type(schema: Schema, value: DType | None = None, short_hash: bool = False) -> str:
    """Integers of one width share their kernels wherever order does not matter."""
    key, value = schema.key if schema.key.is_float else UNSIGNED[schema.key.size], value or UNSIGNED[schema.value.size]
    compact = str(schema.compact or short_hash).lower()
    return f"Table<{key.cuda}, {schema.key_width}, {value.cuda}, {schema.value_width}, {compact}>"


def table_at(geometry: Geometry, state: Address) -> Table:
    offsets = geometry.offsets
    slots = Slots(
        at=state + offsets.slots, size=geometry.slots, regions=geometry.regions,
        last_in_region=geometry.last_in_region, tag_bits=geometry.tag_bits,
    )  # fmt: skip
    marks, keys, values = state + offsets.marks, state + offsets.keys, state + offsets.values
    return Table(header=state, slots=slots, marks=marks, keys=keys, values=values, rows=geometry.rows)


def unpack(geometry: Geometry, state: Address, keys: DeviceArray, mask: Pointer) -> tuple[Schema, Table, Batch]:
    schema = geometry.schema
    return schema, table_at(geometry, state), Batch(keys=keys, mask=mask, size=keys.size // schema.key_width)


def source_of(array: DeviceArray | None, bits: Scalar) -> Source:
    return Source(data=array, index_bits=-1 if array and array.size > 1 else 0, bits=bits)


def reserve_ranks(plan: Plan, n: int) -> Address:
    """Reserves what `GridBitRanks` needs for `n` bits."""
    return plan.scratch(4 * MAX_BLOCKS + 8 * ceil_div(n, 32))


def reserve_scratch(plan: Plan, n: int, fixed: bool, in_rows: bool, where: Pointer, seen: Pointer = None) -> Scratch:
    """`where` and `seen` take 8 bytes a key each. A fixed table needs both, and gets those that the caller lacks."""
    words, accepted = ceil_div(n, 32), None
    if fixed:
        where, seen, accepted = where or plan.scratch(8 * n), seen or plan.scratch(8 * n), plan.scratch(n)
    tallies, firsts, ranks = plan.scratch(RECORD_BYTES), plan.scratch(4 * words), reserve_ranks(plan, n)
    links = plan.scratch(4 * n) if in_rows else None
    return Scratch(tallies=tallies, where=where, firsts=firsts, ranks=ranks, seen=seen, accepted=accepted, links=links)


def launch_cooperative(
    plan: Plan, file: str, name: str, arguments: tuple[Any, ...], work: int, barrier: Pointer = None
) -> None:
    """Launches a kernel that has grid barriers. A short job gets one cluster, whose barriers are in hardware.

    Any other first clears the record that holds the `barrier`, if that is in the workspace.
    """
    (kernel,) = plan.gpu.load(f"hashing/cuda/{file}", name)
    spread = min(ceil_div(work, tuning.SPREAD_WORK), plan.gpu.multiprocessors) if work > THREADS else 0
    blocks = min(max(ceil_div(work, THREADS), spread), kernel.resident_blocks(THREADS), MAX_BLOCKS)
    size = min(blocks, tuning.MAX_CLUSTER)
    may_cluster = size > 1 and work <= tuning.CLUSTER_WORK and plan.gpu.arch >= 90
    if blocks <= 1 or (may_cluster and kernel.resident_blocks(THREADS, 0, size)):
        plan.launch(kernel, arguments, size, THREADS, cluster=max(1, size), pdl=True)
    else:
        if barrier:
            plan.fill(barrier, 0, RECORD_BYTES)
        plan.launch(kernel, arguments, blocks, THREADS, cooperative=True)


def launch_sketch(plan: Plan, file: str, name: str, arguments: tuple[Any, ...], n: int) -> None:
    (kernel,) = plan.gpu.load(f"hashing/cuda/{file}", name)
    blocks = max(1, ceil_div(n, tuning.SKETCH_KEYS_PER_THREAD * SKETCH_THREADS))
    plan.launch(kernel, arguments, min(blocks, kernel.resident_blocks(SKETCH_THREADS)), SKETCH_THREADS)


def launch_looping(
    plan: Plan, file: str, name: str, arguments: tuple[Any, ...], blocks: int, threads: int, shared: int = 0
) -> None:
    (kernel,) = plan.gpu.load(f"hashing/cuda/{file}", name)
    blocks = min(blocks, tuning.WAVES * kernel.resident_blocks(threads, shared))
    plan.launch(kernel, arguments, blocks, threads, shared=shared, pdl=True)
