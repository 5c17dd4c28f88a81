"""Plans the queue's operations on the GPU. A pop is one launch, and so is a push unless it is long."""

from __future__ import annotations

from typing import Any

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.grid_sort import plan_grid_sort, reserve_grid_sort
from keysift.cuda.plan import Address, DeviceArray, Plan
from keysift.queueing import tuning
from keysift.queueing.cuda.arguments import (
    DrainArguments,
    Fields,
    LongPushArguments,
    PopArguments,
    PushArguments,
    Queue,
)
from keysift.queueing.geometry import HEADER_WORDS, MAX_LEVELS, OVERFLOWED, Form, Geometry, geometry_of
from keysift.queueing.ops import AdoptOptions, PopOptions
from keysift.queueing.tuning import (
    LONG_BLOCKS_PER_SM,
    LONG_MAX_BLOCKS,
    LONG_THREADS,
    MAX_CHUNK,
    POP_THREADS,
    PUSH_THREADS,
    SORT_TILE,
)


def _load(plan: Plan, name: str, geometry: Geometry, key: str | None = None) -> Kernel:
    form = geometry.form
    key = key or (f"KeyPair<{form.key_dtype.cuda}>" if form.key_shape else form.key_dtype.cuda)
    return plan.gpu.load(f"queueing/cuda/{name}.cuh", f"{name}<{key}, {len(geometry.field_bytes)}>")[0]


def _launch_long(plan: Plan, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
    blocks = min(kernel.resident_blocks(LONG_THREADS), LONG_BLOCKS_PER_SM * plan.gpu.multiprocessors, LONG_MAX_BLOCKS)
    plan.launch(kernel, arguments, blocks, LONG_THREADS, cooperative=True)


def _queue(geometry: Geometry, header: DeviceArray, storage: DeviceArray) -> Queue:
    return Queue(
        header=header,
        sort_keys=storage + geometry.sort_keys_at,
        slots=storage + geometry.slots_at,
        free=storage + geometry.free_at,
        records=storage + geometry.records_at,
        record_bytes=geometry.record_bytes,
        capacity=geometry.form.capacity,
        largest=geometry.form.largest,
        levels=len(geometry.rooms),
        starts=(*geometry.starts, *geometry.starts[-1:] * (MAX_LEVELS - len(geometry.rooms))),
    )


def _fields(geometry: Geometry, *arrays: Address) -> Fields:
    return Fields(arrays=arrays, bytes=tuple(geometry.field_bytes), offsets=tuple(geometry.field_offsets))


def plan_push(
    plan: Plan, form: Form, header: DeviceArray, storage: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    *leaves: DeviceArray,
) -> None:  # fmt: skip
    geometry, n = geometry_of(form), keys.shape[0]
    if n > tuning.LONG_PUSH_CHUNKS * geometry.chunk and geometry.record_bytes < 2**31:
        return _plan_long_push(plan, geometry, _queue(geometry, header, storage), mask, keys, *leaves)
    arguments = PushArguments(
        queue=_queue(geometry, header, storage),
        mask=mask,
        n=n,
        chunk=geometry.chunk,
        tiles=plan.scratch(MAX_CHUNK * (geometry.sort_key_dtype.size + 4) + 4 * MAX_CHUNK // SORT_TILE),
        dropped=plan.scratch(4 * MAX_LEVELS),
        fields=_fields(geometry, keys, *leaves),
    )
    blocks = plan.gpu.multiprocessors if n else 0
    plan.launch(_load(plan, "push", geometry), arguments, blocks, PUSH_THREADS, cooperative=True)


def _plan_long_push(
    plan: Plan, geometry: Geometry, queue: Queue, mask: DeviceArray | None, *arrays: DeviceArray
) -> None:
    n, sort_key, chunk = arrays[0].shape[0], geometry.sort_key_dtype, geometry.form.max_chunk
    most = min(n, tuning.LONGEST_SORT_CHUNKS * chunk)
    sort, scratch = reserve_grid_sort(plan, most, sort_key.size), plan.scratch(tuning.LONG_SCRATCH_BYTES)
    spare = min(2 * most, most + geometry.rooms[1], queue.capacity)
    spare_keys, spare_slots = plan.scratch(spare * sort_key.size), plan.scratch(spare * 4)
    for first in range(0, n, most):
        parts = (array + first * size for array, size in zip(arrays, geometry.field_bytes, strict=True))
        arguments = LongPushArguments(
            queue=queue, mask=mask and mask + first, n=min(most, n - first),
            most_listed=max(tuning.SELECT_CHUNKS * chunk, 2 * queue.capacity), sort=sort, scratch=scratch,
            spare_keys=spare_keys, spare_slots=spare_slots, spare_length=spare, fields=_fields(geometry, *parts),
        )  # fmt: skip
        _launch_long(plan, _load(plan, "screen", geometry), arguments)
        plan_grid_sort(plan, sort, arguments.n, sort_key.size)
        _launch_long(plan, _load(plan, "absorb", geometry, sort_key.cuda), arguments)


def plan_pop(
    plan: Plan, options: PopOptions, header: DeviceArray, storage: DeviceArray, limit: DeviceArray | None,
    valid: DeviceArray, *rest: Any,
) -> None:  # fmt: skip
    form, geometry, n = options.form, geometry_of(options.form), options.n
    *keys_and_leaves, limit_bits = rest
    arguments = PopArguments(
        queue=_queue(geometry, header, storage),
        valid=valid,
        n=n,
        remove=options.removes,
        padding=geometry.padding_bits * (1 + (len(form.key_shape) << 8 * form.key_dtype.size)),
        limit_array=limit,
        has_limit=options.has_limit,
        limit=limit_bits,
        fields=_fields(geometry, *keys_and_leaves),
    )
    if min(n, form.capacity) > tuning.LARGE_POP_CHUNKS * form.max_chunk:
        return _plan_drain(plan, geometry, arguments)
    searching = sum(ceil_div(min(n, room), POP_THREADS) for room in geometry.rooms)
    padding = min(ceil_div(n, POP_THREADS), 8 * plan.gpu.multiprocessors)
    plan.launch(_load(plan, "pop", geometry), arguments, max(searching, padding), POP_THREADS)


def _plan_drain(plan: Plan, geometry: Geometry, request: PopArguments) -> None:
    spare = sum(min(request.n, sum(geometry.rooms[level:])) for level in range(len(geometry.rooms) - 1))
    barrier, spare_keys = plan.scratch(4), plan.scratch(spare * geometry.sort_key_dtype.size)
    plan.fill(barrier, 0, 4)
    arguments = DrainArguments(request, barrier, spare_keys=spare_keys, spare_slots=plan.scratch(spare * 4))
    _launch_long(plan, _load(plan, "drain", geometry), arguments)


def plan_reset(plan: Plan, overflowed: bool, header: DeviceArray, storage: DeviceArray) -> None:
    plan.fill(header, 0, 4 * HEADER_WORDS)
    plan.fill(header + 4 * OVERFLOWED, 1, int(overflowed))


def plan_adopt(
    plan: Plan, forms: AdoptOptions, header: DeviceArray, storage: DeviceArray, old_header: DeviceArray,
    old_storage: DeviceArray,
) -> None:  # fmt: skip
    plan.copy(header, old_header, 4 * HEADER_WORDS)
    for target, source, length in geometry_of(forms.new).copies_from(geometry_of(forms.old)):
        plan.copy(storage + target, old_storage + source, length)
