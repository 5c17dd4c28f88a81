"""Plans the operations of an evicting indexer for a GPU."""

from __future__ import annotations

from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.hashing.cuda.launches import table_type, unpack
from keysift.hashing.eviction import ops, tuning
from keysift.hashing.eviction.cuda import arguments as structs
from keysift.hashing.eviction.layout import QUEUE_HEADER_BYTES, Policy, flag_bytes
from keysift.hashing.eviction.tuning import EVICT_THREADS
from keysift.hashing.geometry import COUNT
from keysift.hashing.tuning import PLAIN_THREADS

_USAGE = "hashing/eviction/cuda/usage.cuh"


def plan_insert(
    plan: Plan, options: ops.EvictOptions, table_state: DeviceArray, state: DeviceArray, keys: DeviceArray,
    mask: DeviceArray | None, now_array: DeviceArray | None, ids: DeviceArray, new: DeviceArray | None,
    evicted_keys: DeviceArray | None, evicted: DeviceArray | None, now: Scalar,
) -> None:  # fmt: skip
    schema, table, batch = unpack(options.geometry, table_state, keys, mask)
    policy, offsets, n = options.policy, options.policy.offsets, batch.size
    name = f"insert_evicting<{table_type(schema)}, {str(policy.by_uses).lower()}>"
    (kernel,) = plan.gpu.load("hashing/eviction/cuda/insert.cuh", name)
    for_refills = min(policy.rows // tuning.ROWS_PER_BLOCK, plan.gpu.multiprocessors) if n else 0
    blocks = min(max(1, ceil_div(n, EVICT_THREADS), for_refills), kernel.resident_blocks(EVICT_THREADS), EVICT_THREADS)
    queue = structs.VictimQueue(
        header=state, usage=state + offsets.usage, sides=(state + offsets.queue, state + offsets.spare),
        young=state + offsets.young, candidates=state + offsets.candidates, flags=state + offsets.flags,
        rows=policy.rows, room=policy.queue_room, min_idle=policy.min_idle,
    )  # fmt: skip
    arguments = structs.EvictArguments(
        table=table, batch=batch, queue=queue, ticks=int(options.ticks), now_array=now_array, now=now,
        where=ids if schema.value.size == 8 else plan.scratch(8 * n), seen=plan.scratch(16 * n),
        flags=plan.scratch(flag_bytes(n)), positions=plan.scratch(4 * n), victims=plan.scratch(8 * min(n, policy.rows)),
        digit_counts=plan.scratch(4 * blocks * EVICT_THREADS), ids=ids, is_new=new, evicted_keys=evicted_keys,
        evicted=evicted,
    )  # fmt: skip
    plan.launch(kernel, arguments, blocks, EVICT_THREADS, cooperative=True)


def plan_read_usage(
    plan: Plan, policy: Policy, table: DeviceArray, state: DeviceArray, ids: DeviceArray, last_used: DeviceArray,
    uses: DeviceArray,
) -> None:  # fmt: skip
    (kernel,) = plan.gpu.load(_USAGE, f"read_usage<{ids.dtype.cuda}>")
    count, usage = table + 8 * COUNT, state + policy.offsets.usage
    arguments = structs.ReadUsageArguments(
        rows_in_use=count, usage=usage, ids=ids, length=ids.size, last_used=last_used, uses=uses
    )
    plan.launch(kernel, arguments, ceil_div(ids.size, PLAIN_THREADS), PLAIN_THREADS)


def plan_write_usage(
    plan: Plan, policy: Policy, state: DeviceArray, last_used: DeviceArray | None, uses: DeviceArray | None,
    clock: Scalar,
) -> None:  # fmt: skip
    (kernel,) = plan.gpu.load(_USAGE, f"write_usage<{uses.dtype.cuda if uses else 'i64'}>")
    length, usage = uses.size if uses else 0, state + policy.offsets.usage
    arguments = structs.WriteUsageArguments(
        header=state, usage=usage, last_used=last_used, uses=uses, length=length, clock=clock
    )
    plan.launch(kernel, arguments, max(1, ceil_div(length, PLAIN_THREADS)), PLAIN_THREADS)


def plan_halve_uses(plan: Plan, policy: Policy, state: DeviceArray) -> None:
    (kernel,) = plan.gpu.load(_USAGE, "halve_uses")
    arguments = structs.HalveArguments(usage=state + policy.offsets.usage, rows=policy.rows)
    plan.launch(kernel, arguments, ceil_div(policy.rows, PLAIN_THREADS), PLAIN_THREADS)
    if policy.by_uses:
        plan.fill(state + 8, 0, QUEUE_HEADER_BYTES - 8)


def plan_reset_rows(
    plan: Plan, options: tuple[()], matrix: DeviceArray, rows: DeviceArray, new: DeviceArray, keys: DeviceArray | None,
    number: Scalar, seed: Scalar,
) -> None:  # fmt: skip
    (kernel,) = plan.gpu.load("hashing/eviction/cuda/reset.cuh", f"reset_rows<{matrix.dtype.cuda}>")
    arguments = structs.ResetArguments(
        matrix=matrix, width=matrix.shape[1], rows=rows, is_new=new, keys=keys, length=rows.size,
        number=number.as_float(), seed=seed,
    )  # fmt: skip
    plan.launch(kernel, arguments, ceil_div(rows.size, PLAIN_THREADS), PLAIN_THREADS)
