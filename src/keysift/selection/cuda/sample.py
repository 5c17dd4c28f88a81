"""Plans `segment_sample` on a GPU. `floyd.cuh` and `cdf.cuh` describe the kernels."""

from __future__ import annotations

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.selection import tuning
from keysift.selection.cuda.arguments import (
    CDF_ROW_BYTES,
    COUNTER_BYTES,
    CdfArguments,
    FloydArguments,
    Job,
    Randomness,
    RowWord,
    numbers,
)
from keysift.selection.cuda.problem import THREADS, Rows
from keysift.selection.cuda.topk import Planner
from keysift.selection.ops import Options, SampleOptions, last_position


def plan_sample(
    plan: Plan, options: SampleOptions, row_ptr: DeviceArray, rows: DeviceArray | None, weights: DeviceArray | None,
    seeds: DeviceArray | None, offsets: DeviceArray | None, out: DeviceArray, seed: Scalar, offset: Scalar,
) -> None:  # fmt: skip
    if not out.size:
        return
    k, tasks, replace = options.k, out.shape[0], str(options.replace).lower()
    random = Randomness(
        seed=RowWord(numbers(seeds), bool(seeds and seeds.shape), seed),
        offset=RowWord(numbers(offsets), bool(offsets and offsets.size > 1), offset),
    )
    edges = weights.size if weights else last_position(out.dtype)
    if weights and not options.replace:
        graph = Rows(tasks, edges, 1, weights, numbers(row_ptr), row_ptr.size - 1, numbers(rows))
        Planner(plan, Options(k, True, out.dtype, sorted=False), graph, weights.dtype, None, None, out, random).select()
        return
    job = Job(
        row_ptr=numbers(row_ptr), rows=numbers(rows), scores=weights, indices=out, tasks=tasks, edges=edges, k=k,
        stored_rows=row_ptr.size - 1, width=k, random=random,
    )  # fmt: skip
    variant = f"Variant<{weights.dtype.cuda if weights else 'f32'}, u64, {out.dtype.cuda}, true, RAGGED, false, DRAW>"

    def load(name: str, *parameters: object) -> Kernel:
        return plan.gpu.load("selection/cuda/floyd.cuh", f"{name}<{', '.join(map(str, (variant, *parameters)))}>")[0]

    if weights:
        _plan_cdf(plan, job, variant)
    elif k <= tuning.FLOYD_REGISTER_K:
        plan.launch(load("uniform_rows", k, replace), job, ceil_div(tasks, tuning.FLOYD_THREADS), tuning.FLOYD_THREADS)
    elif options.replace:
        plan.launch(load("draw_steps", replace), FloydArguments(job), ceil_div(out.size, THREADS), THREADS)
    else:
        draws, ordered, steps = (plan.scratch(out.nbytes) for _ in range(3))
        repeats, lengths = plan.scratch(out.size), plan.scratch(8 * tasks)
        call = FloydArguments(job, draws=draws, sorted=ordered, steps=steps, repeats=repeats, sorted_lengths=lengths)
        blocks, size, results = ceil_div(out.size, THREADS), out.dtype.size, SortColumns(out, None)
        plan.launch(load("draw_steps", replace), call, blocks, THREADS)
        source, target = SortColumns(draws, None), SortColumns(ordered, steps)
        plan_sort(plan, source, target, rows=tasks, length=k, key_bytes=size, payload_bytes=size, live_lengths=lengths)
        plan.launch(load("mark_repeats"), call, blocks, THREADS)
        plan.launch(load("resolve_steps"), call, blocks, THREADS)
        plan_sort(plan, results, results, rows=tasks, length=k, key_bytes=size, payload_bytes=0, live_lengths=lengths)


def _plan_cdf(plan: Plan, job: Job, variant: str) -> None:
    threads, warps, edges = tuning.CDF_THREADS, tuning.CDF_THREADS // 32, job.edges
    filling = tuning.CDF_BLOCKS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors
    call = CdfArguments(job, warp_rows=min(ceil_div(job.tasks, filling * warps), 32))
    blocks, shares = ceil_div(job.tasks, warps * call.warp_rows), ceil_div(job.k, threads)
    names = "weighted_rows", "weigh_pieces", "sum_pieces", "draw_from_pieces"
    first, weigh, add, draw = plan.gpu.load("selection/cuda/cdf.cuh", *(f"{name}<{variant}>" for name in names))
    if edges > tuning.CDF_PIECE:
        if job.rows.address:
            edges = min(edges, max(edges * job.tasks // max(1, job.stored_rows), tuning.CHUNKED_SCORES_OF_WANTED_ROWS))
        room = 2 * ceil_div(edges, tuning.CDF_PIECE)
        call = call._replace(
            counters=(counters := plan.scratch(COUNTER_BYTES)), long_rows=plan.scratch(CDF_ROW_BYTES * job.tasks),
            piece_owners=plan.scratch(8 * room), totals=plan.scratch(8 * room),
            sums=plan.scratch(8 * room * tuning.CDF_WARP_CHUNKS), piece_room=room,
        )  # fmt: skip
        plan.fill(counters, 0, COUNTER_BYTES)
    plan.launch(first, call, (blocks, min(shares, ceil_div(filling, blocks))), threads)
    if call.piece_room:
        for kernel, wanted in (weigh, call.piece_room), (add, call.piece_room), (draw, job.tasks * shares):
            plan.launch(kernel, call, min(wanted, kernel.resident_blocks(threads)), threads, pdl=True)
