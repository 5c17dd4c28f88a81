"""Groups keys by owner on the GPU."""

from __future__ import annotations

import math

from keysift.runtime.dtypes import UNSIGNED
from keysift.runtime.gpu import Gpu
from keysift.runtime.operation import Plan, Spec, ceil_div

THREADS, ITEMS = 256, 8


def plan_partition(gpu: Gpu, ranks: int, keys: Spec, count: Spec | None) -> Plan:
    word, length, width = UNSIGNED[keys.dtype.size].cuda, keys.shape[0], math.prod(keys.shape[1:])
    kernels = gpu.load("distributed/partition.cuh", f"count_owners<{word}, {ITEMS}>", f"group_keys<{word}, {ITEMS}>")
    tiles = ceil_div(length, THREADS * ITEMS)
    count_owners, group_keys = (kernel.configure(tiles, THREADS, shared=12 * ranks) for kernel in kernels)

    def launch(stream: int, cursors: int, keys: int, count: int, grouped: int, positions: int, counts: int) -> None:
        gpu.fill(stream, counts, 0, 8 * ranks)
        gpu.fill(stream, cursors, 0, 8 * ranks)
        count_owners(stream, keys, count, length, width, ranks, counts)
        group_keys(stream, keys, count, length, width, ranks, counts, cursors, grouped, positions)

    return Plan(launch, 8 * ranks)
