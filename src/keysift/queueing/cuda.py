"""The queue's plans for the GPU. A push and a pop are one launch each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from keysift.core.dtypes import to_signed
from keysift.core.operation import Layout, Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu, Kernel
from keysift.queueing.geometry import HEADER_WORDS, MAX_CHUNK, MAX_LEVELS, OVERFLOWED, Form, Geometry, geometry_of

PUSH_THREADS = 640
POP_THREADS = 256


def _load(gpu: Gpu, name: str, geometry: Geometry) -> Kernel:
    return gpu.load(f"queueing/{name}.cuh", f"{name}<{geometry.form.key_dtype.cuda}, {len(geometry.field_bytes)}>")[0]


def _queue_argument(geometry: Geometry) -> Callable[[int, int], tuple[int, ...]]:
    """From the state's addresses to the words of a `Queue`."""
    ranks, slots, free, records = geometry.ranks_at, geometry.slots_at, geometry.free_at, geometry.records_at
    starts = geometry.starts + geometry.starts[-1:] * (MAX_LEVELS - len(geometry.rooms))
    constants = geometry.record_bytes, geometry.form.capacity, int(geometry.form.largest), len(geometry.rooms), *starts
    return lambda header, base: (header, base + ranks, base + slots, base + free, base + records, *constants)


def _field_sizes(geometry: Geometry) -> tuple[int, ...]:
    return *geometry.field_bytes, *geometry.field_offsets


def plan_push(gpu: Gpu, form: Form, header: Spec, storage: Spec, keys: Spec, *others: Spec | None) -> Plan:
    geometry, n = geometry_of(form), keys.size
    blocks = gpu.multiprocessors if n else 0
    run = _load(gpu, "push", geometry).configure(blocks, PUSH_THREADS, cooperative=True)
    queue, sizes, chunk = _queue_argument(geometry), _field_sizes(geometry), geometry.chunk
    layout = Layout()
    tiles, dropped = layout.add(MAX_CHUNK * (geometry.rank_dtype.size + 4) + 256), layout.add(4 * MAX_LEVELS)

    def launch(stream: int, workspace: int, header: int, storage: int, keys: int, mask: int, *leaves: int) -> None:
        run(
            stream,
            *queue(header, storage),
            mask,
            n,
            chunk,
            workspace + tiles,
            workspace + dropped,
            keys,
            *leaves,
            *sizes,
        )

    return Plan(launch, layout.nbytes)


def _plan_pop_or_peek(remove: bool, gpu: Gpu, options: tuple[Form, int], *inputs: Spec | None) -> Plan:
    geometry, n = geometry_of(options[0]), options[1]
    searching = sum(ceil_div(min(n, room), POP_THREADS) for room in geometry.rooms)
    padding = min(ceil_div(n, POP_THREADS), 8 * gpu.multiprocessors)
    run = _load(gpu, "pop", geometry).configure(max(searching, padding), POP_THREADS)
    queue, sizes = _queue_argument(geometry), _field_sizes(geometry)
    request = n, int(remove), to_signed(geometry.padding_bits)

    def launch(stream: int, workspace: int, header: int, storage: int, limit: int, valid: int, *rest: int) -> None:
        run(stream, *queue(header, storage), valid, *request, limit, *rest[-2:], *rest[:-2], *sizes)

    return Plan(launch)


plan_pop = functools.partial(_plan_pop_or_peek, True)
plan_peek = functools.partial(_plan_pop_or_peek, False)


def plan_reset(gpu: Gpu, overflowed: bool, *state: Spec) -> Plan:
    def launch(stream: int, workspace: int, header: int, storage: int) -> None:
        gpu.fill(stream, header, 0, 4 * HEADER_WORDS)
        gpu.fill(stream, header + 4 * OVERFLOWED, 1, int(overflowed))

    return Plan(launch)


def plan_adopt(gpu: Gpu, forms: tuple[Form, Form], *states: Any) -> Plan:
    copies = geometry_of(forms[0]).copies_from(geometry_of(forms[1]))

    def launch(stream: int, workspace: int, header: int, storage: int, old_header: int, old_storage: int) -> None:
        gpu.copy(stream, header, old_header, 4 * HEADER_WORDS)
        for target, source, length in copies:
            gpu.copy(stream, storage + target, old_storage + source, length)

    return Plan(launch)
