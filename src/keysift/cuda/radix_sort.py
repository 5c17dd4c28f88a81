"""Plans the shared radix sort, for other planners to embed in their own. Its numbers were tuned on an NVIDIA H200."""

from __future__ import annotations

from typing import Annotated, Any, Final, NamedTuple

from keysift.core.operation import ceil_div
from keysift.cuda.headers import struct
from keysift.cuda.plan import DeviceArray, Plan, Pointer

RADIX_SORT_THREADS: Final = 512
RADIX_SORT_BITS: Final = 8
RADIX_SCAN_THREADS: Final = 1024
RADIX_SCAN_ITEMS: Final = 8
# A thread takes this much of each array. Tiles are large, since a write to part of a line costs a read as well.
RADIX_SORT_THREAD_BYTES: Final = 64
_KERNELS = "cuda/include/radix_sort.cuh"


@struct
class RadixSortPass(NamedTuple):
    keys: Annotated[Pointer, "const Key*"]
    origin: Annotated[Pointer, "const Position*"]  # Null stands for each key's own position.
    payloads: Annotated[Pointer, "const void*"]  # It may be null.
    new_keys: Annotated[Pointer, "Position*"]
    new_origin: Annotated[Pointer, "Position*"]
    new_payloads: Annotated[Pointer, "void*"]
    counts: Annotated[Pointer, "Position*"]  # Each digit has a count for each tile, and then their exclusive scan.
    totals: Annotated[Pointer, "Position*"]  # Each digit has one.
    length: int
    tiles: int
    limit: int
    shift: int
    bits: int


@struct
class RadixScan(NamedTuple):
    counts: Annotated[Pointer, "Position*"]
    totals: Annotated[Pointer, "Position*"]
    tiles: int


def plan_radix_pass(
    plan: Plan, path: str, kind: str, step: Any, *, rounds: int, position: str, payload: str,
    bits: int = RADIX_SORT_BITS, rows: int = 1,
) -> None:  # fmt: skip
    """Adds one pass over each of `rows`. `step` is a struct with `counts`, `totals` and `tiles`, of the type `kind`."""
    count, scatter = plan.gpu.load(
        path, f"radix_sort_count<{kind}, {rounds}>", f"radix_sort_scatter<{kind}, {rounds}, {payload}>"
    )
    (scan,) = plan.gpu.load(_KERNELS, f"radix_sort_scan<{position}>")
    threads = min(RADIX_SCAN_THREADS, 32 * max(1, ceil_div(step.tiles, 32 * RADIX_SCAN_ITEMS)))
    plan.launch(count, step, rows * step.tiles, RADIX_SORT_THREADS)
    plan.launch(scan, RadixScan(step.counts, step.totals, step.tiles), rows << bits, threads)
    shared = RADIX_SORT_THREADS * RADIX_SORT_THREAD_BYTES
    plan.launch(scatter, step, rows * step.tiles, RADIX_SORT_THREADS, shared=shared)


def plan_radix_sort(
    plan: Plan, keys: DeviceArray, payloads: DeviceArray | None, *, limit: int, position_bytes: int
) -> tuple[Pointer, Pointer, Pointer]:
    """Adds a stable sort of integers, in which those outside `[0, limit)` become `limit`.

    Returns scratch arrays of the sorted keys and of their old positions, unsigned and `position_bytes` wide, and of
    their payloads, if there are any.
    """
    length, payload_bytes = keys.size, payloads.dtype.size if payloads else 0
    rounds = RADIX_SORT_THREAD_BYTES // max(position_bytes, payload_bytes)
    tiles, passes = ceil_div(length, RADIX_SORT_THREADS * rounds), ceil_div(limit.bit_length() or 1, RADIX_SORT_BITS)
    sizes = position_bytes, position_bytes, payload_bytes
    copies = [[plan.scratch(length * size) if size else None for size in sizes] for _ in range(min(passes, 2))]
    counts, totals = (plan.scratch(each * position_bytes << RADIX_SORT_BITS) for each in (tiles, 1))
    key, position = keys.dtype.cuda, f"u{8 * position_bytes}"
    source: list[Pointer] = [keys, None, payloads]
    shift = 0
    for number in range(passes):
        bits = ceil_div(limit.bit_length() - shift, passes - number)
        (old_keys, origin, old_payloads), (new_keys, new_origin, new_payloads) = source, copies[number % 2]
        step = RadixSortPass(
            keys=old_keys, origin=origin, payloads=old_payloads, new_keys=new_keys, new_origin=new_origin,
            new_payloads=new_payloads, counts=counts, totals=totals, length=length, tiles=tiles, limit=limit,
            shift=shift, bits=bits,
        )  # fmt: skip
        kind, payload = f"RadixSortPass<{key}, {position}>", f"u{8 * (payload_bytes or position_bytes)}"
        plan_radix_pass(plan, _KERNELS, kind, step, rounds=rounds, position=position, payload=payload, bits=bits)
        source, key, shift = copies[number % 2], position, shift + bits
    return new_keys, new_origin, new_payloads
