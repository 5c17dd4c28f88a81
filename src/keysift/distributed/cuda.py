"""Groups distinct keys by owner on the GPU."""

from __future__ import annotations

import math

from keysift.core.dtypes import UNSIGNED
from keysift.core.operation import Layout, Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu
from keysift.distributed.operations import position_dtype

THREADS, ITEMS = 256, 8


def plan_partition(gpu: Gpu, ranks: int, keys: Spec, mask: Spec | None) -> Plan:
    length, position = keys.shape[0], position_dtype(keys).cuda
    types = f"Keys<{UNSIGNED[keys.dtype.size].cuda}, {math.prod(keys.shape[1:])}>, {position}"
    names = (
        f"elect<{types}>",
        f"count_owners<{position}, {ITEMS}>",
        f"group_keys<{types}, {ITEMS}>",
        f"follow<{position}>",
    )
    kernels, tiles = gpu.load("distributed/partition.cuh", *names), ceil_div(length, THREADS * ITEMS)
    elect = kernels[0].configure(ceil_div(length, THREADS), THREADS)
    count_owners, group_keys, follow = (kernel.configure(tiles, THREADS, shared=12 * ranks) for kernel in kernels[1:])
    layout, entries = Layout(), 2 * length
    cursors, seen = layout.add(8 * ranks), layout.add(4 * entries)

    def launch(
        stream: int, at: int, keys: int, mask: int, grouped: int, positions: int, counts: int, seed: int
    ) -> None:
        gpu.fill(stream, counts, 0, 8 * ranks)
        gpu.fill(stream, at, 0, layout.nbytes)
        batch = positions, length, ranks
        elect(stream, *batch, keys, mask, at + seen, entries, seed)
        count_owners(stream, *batch, counts)
        group_keys(stream, *batch, keys, counts, at + cursors, grouped)
        follow(stream, *batch)

    return Plan(launch, layout.nbytes)
