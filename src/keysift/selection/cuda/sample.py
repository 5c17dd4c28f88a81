"""Plans `segment_sample` on a GPU. `floyd.cuh` and `cdf.cuh` describe the kernels."""

from __future__ import annotations

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.selection import tuning
from keysift.selection.cuda.arguments import FloydArguments, Job, PartsArguments, Randomness, RowWord, numbers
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
        call = FloydArguments(job, draws=draws, sorted=ordered, steps=steps, repeats=plan.scratch(out.size))
        blocks, size, results = ceil_div(out.size, THREADS), out.dtype.size, SortColumns(out, None)
        plan.launch(load("draw_steps", replace), call, blocks, THREADS)
        source, target = SortColumns(draws, None), SortColumns(ordered, steps)
        plan_sort(plan, source, target, rows=tasks, length=k, key_bytes=size, payload_bytes=size)
        plan.launch(load("mark_repeats"), call, blocks, THREADS)
        plan.launch(load("resolve_steps"), call, blocks, THREADS)
        plan_sort(plan, results, results, rows=tasks, length=k, key_bytes=size, payload_bytes=0)  # -1 sorts last.


def _plan_cdf(plan: Plan, job: Job, variant: str) -> None:
    path, threads, chunks = "selection/cuda/cdf.cuh", tuning.CDF_THREADS, tuning.CDF_THREADS * tuning.CDF_CHUNKS
    filling, mean = (
        tuning.CDF_BLOCKS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors,
        job.edges // max(1, job.stored_rows),
    )

    def drawing(blocks: int) -> tuple[int, int]:
        return blocks, min(ceil_div(job.k, threads), ceil_div(filling, blocks))

    if mean < tuning.CDF_PART:
        (kernel,) = plan.gpu.load(path, f"weighted_rows<{variant}>")
        return plan.launch(kernel, job, drawing(ceil_div(32 * job.tasks, threads)), threads)
    parts = min(max(mean // tuning.CDF_PART, min(mean // chunks, filling // job.tasks)), chunks - 1)
    blocks = job.tasks * parts
    call = PartsArguments(job, parts, *(plan.scratch(8 * blocks * words) for words in (1, 1, chunks)))
    names = (f"{name}<{variant}>" for name in ("weigh_parts", "sum_parts", "draw_from_parts"))
    weigh, add, draw = plan.gpu.load(path, *names)
    plan.launch(weigh, call, blocks, threads)
    plan.launch(add, call, blocks, threads, pdl=True)
    return plan.launch(draw, call, drawing(job.tasks), threads, pdl=True)
