"""Plans the grouping of distinct keys by owner."""

from __future__ import annotations

import math

from keysift.core.dtypes import UNSIGNED
from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.distributed.cuda.arguments import SHARED_BYTES_PER_RANK, PartitionArguments
from keysift.distributed.tuning import ITEMS, THREADS


def plan_partition(
    plan: Plan, ranks: int, keys: DeviceArray, mask: DeviceArray | None, grouped: DeviceArray, positions: DeviceArray,
    counts: DeviceArray, seed: Scalar,
) -> None:  # fmt: skip
    types = f"<Keys<{UNSIGNED[keys.dtype.size].cuda}, {math.prod(keys.shape[1:])}>, {positions.dtype.cuda}>"
    names = [name + types for name in ("elect", "count_owners", "group_keys", "follow")]
    elect, *tiled = plan.gpu.load("distributed/cuda/partition.cuh", *names)
    length, entries = positions.size, 2 * positions.size
    cursors, seen = plan.scratch(8 * ranks), plan.scratch(4 * entries)
    arguments = PartitionArguments(
        keys=keys, mask=mask, length=length, ranks=ranks, seed=seed, seen=seen, seen_entries=entries, cursors=cursors,
        grouped=grouped, positions=positions, counts=counts,
    )  # fmt: skip
    plan.fill(counts, 0, counts.nbytes)
    plan.fill(cursors, 0, plan.workspace)
    plan.launch(elect, arguments, ceil_div(length, THREADS), THREADS)
    for kernel in tiled:
        plan.launch(kernel, arguments, ceil_div(length, THREADS * ITEMS), THREADS, shared=SHARED_BYTES_PER_RANK * ranks)
