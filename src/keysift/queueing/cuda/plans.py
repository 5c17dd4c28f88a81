"""Plans the queue's operations on the GPU. A push and a pop are one launch each."""

from __future__ import annotations

from typing import Any

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan
from keysift.queueing.cuda.arguments import Fields, PopArguments, PushArguments, Queue
from keysift.queueing.geometry import HEADER_WORDS, MAX_LEVELS, OVERFLOWED, Form, Geometry, geometry_of
from keysift.queueing.ops import AdoptOptions, PopOptions
from keysift.queueing.tuning import MAX_CHUNK, POP_THREADS, PUSH_THREADS, SORT_TILE


def _load(plan: Plan, name: str, geometry: Geometry) -> Kernel:
    types = f"<{geometry.form.key_dtype.cuda}, {len(geometry.field_bytes)}>"
    return plan.gpu.load(f"queueing/cuda/{name}.cuh", name + types)[0]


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


def _fields(geometry: Geometry, *arrays: DeviceArray) -> Fields:
    return Fields(arrays=arrays, bytes=tuple(geometry.field_bytes), offsets=tuple(geometry.field_offsets))


def plan_push(
    plan: Plan, form: Form, header: DeviceArray, storage: DeviceArray, keys: DeviceArray, mask: DeviceArray | None,
    *leaves: DeviceArray,
) -> None:  # fmt: skip
    geometry = geometry_of(form)
    arguments = PushArguments(
        queue=_queue(geometry, header, storage),
        mask=mask,
        n=keys.size,
        chunk=geometry.chunk,
        tiles=plan.scratch(MAX_CHUNK * (geometry.sort_key_dtype.size + 4) + 4 * MAX_CHUNK // SORT_TILE),
        dropped=plan.scratch(4 * MAX_LEVELS),
        fields=_fields(geometry, keys, *leaves),
    )
    blocks = plan.gpu.multiprocessors if keys.size else 0
    plan.launch(_load(plan, "push", geometry), arguments, blocks, PUSH_THREADS, cooperative=True)


def plan_pop(
    plan: Plan, options: PopOptions, header: DeviceArray, storage: DeviceArray, limit: DeviceArray | None,
    valid: DeviceArray, *rest: Any,
) -> None:  # fmt: skip
    geometry, n = geometry_of(options.form), options.n
    *keys_and_leaves, limit_bits = rest
    arguments = PopArguments(
        queue=_queue(geometry, header, storage),
        valid=valid,
        n=n,
        remove=options.removes,
        padding=geometry.padding_bits,
        limit_array=limit,
        has_limit=options.has_limit,
        limit=limit_bits,
        fields=_fields(geometry, *keys_and_leaves),
    )
    searching = sum(ceil_div(min(n, room), POP_THREADS) for room in geometry.rooms)
    padding = min(ceil_div(n, POP_THREADS), 8 * plan.gpu.multiprocessors)
    plan.launch(_load(plan, "pop", geometry), arguments, max(searching, padding), POP_THREADS)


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
