"""Plans the top-k kernels that suit only some shapes. Each `try_` function says whether it took a job of equal rows."""

from __future__ import annotations

from keysift.core.operation import ceil_div
from keysift.cuda.plan import Pointer
from keysift.cuda.radix_sort import RADIX_SORT_BITS, RADIX_SORT_THREAD_BYTES, RADIX_SORT_THREADS, plan_radix_pass
from keysift.selection import tuning
from keysift.selection.cuda.arguments import Network, Spill, StreamArguments, TopKArguments, WinnersPass
from keysift.selection.cuda.problem import THREADS, Problem


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def network_of(problem: Problem) -> Network:
    """Returns the settings of `network_rows`, whose `k` is 0 if these rows would not gain from it."""
    job, mean, items = problem.job, problem.mean, tuning.NETWORK_ITEMS
    # Rows with a k of their own are taken to keep a little more than half.
    k = min(max(mean * 5 // 8, items), tuning.NETWORK_K) if job.row_k.address else job.width or job.k
    k = max(_power_of_two(k), 4)
    shortest, longest = (
        tuning.NETWORK_SHORTEST_ROW * bool(problem.thread_k),
        tuning.NETWORK_ROW_BYTES // max(problem.score_bytes, 2),
    )
    longest = max(longest, longest * k // tuning.NETWORK_SMALL_K)
    if problem.key_bytes > 4 or k > tuning.NETWORK_K or not shortest <= mean <= longest:
        return Network()
    filling = tuning.NETWORK_THREADS_PER_MULTIPROCESSOR * problem.multiprocessors // job.tasks
    sharing = max(
        mean // tuning.NETWORK_LANE_SCORES, 2 * (mean * problem.score_bytes >= tuning.NETWORK_SHARED_ROW_BYTES)
    )
    lanes = max(k // items, min(filling, mean // items), sharing)
    return Network(k, longest, min(_power_of_two(lanes), 32).bit_length() - 1)


def try_network(problem: Problem) -> bool:
    job, network, threads = problem.job, network_of(problem), tuning.WARP_KERNEL_THREADS
    if not network.k or job.tasks < tuning.NETWORK_ROWS_PER_MULTIPROCESSOR * problem.multiprocessors:
        return False
    call, blocks = TopKArguments(job=job, network=network), ceil_div(job.tasks << network.lane_shift, threads)
    problem.plan.launch(problem.load("network_rows", network.k), call, blocks, threads)
    return True


def try_streaming(problem: Problem) -> bool:
    job, rows_each = problem.job, problem.job.tasks / problem.multiprocessors
    if job.k <= tuning.WARP_RESULTS:
        pays = job.length >= tuning.STREAM_SMALL_K_ROW and rows_each >= tuning.STREAM_SMALL_K_ROWS_PER_MULTIPROCESSOR
    else:
        is_short = job.length * problem.score_bytes <= tuning.STREAM_LONE_ROW_BYTES
        pays = is_short or rows_each >= tuning.STREAM_ROWS_PER_MULTIPROCESSOR
    for shape in tuning.STREAM_SHAPES if pays and job.length < 2**30 else ():
        threads, items = shape.threads, ceil_div(job.k, shape.threads) | 1
        room = min(max(tuning.STREAM_THREAD_ROOM * threads, int(tuning.STREAM_ROOM * job.k)), job.length)
        capacity = ceil_div(max(room, items * threads + 1), 4) * 4
        held = capacity * problem.item_bytes
        ring_bytes = max(shape.stages * threads * tuning.STREAM_THREAD_BYTES, held * problem.sorts)
        fits = ring_bytes + held + tuning.STREAM_STATIC_THREAD_BYTES * threads <= problem.plan.gpu.max_shared
        if (
            fits
            and job.k <= (shape.k if problem.item_bytes == 8 else shape.wide_k)
            and rows_each <= shape.rows_each
            and job.length * problem.score_bytes <= shape.row_bytes
        ):
            parameters = threads, shape.stages, items * problem.sorts
            kernel = problem.load("stream_rows", *parameters, path="selection/cuda/streaming.cuh")
            call = StreamArguments(job, capacity, ring_bytes)
            problem.plan.launch(kernel, call, job.tasks, threads, shared=ring_bytes + held)
            return True
    return False


def suits_radix_sort(problem: Problem) -> bool:
    return problem.sorts and problem.job.k >= tuning.RADIX_SORTED_K[problem.score_bytes]


def try_sorting(problem: Problem) -> bool:
    if not suits_radix_sort(problem) or problem.job.k * tuning.SORTED_WHOLE_RATIO < problem.longest:
        return False
    sort_winners(problem, Spill(width=problem.longest))
    return True


def sort_winners(problem: Problem, spill: Spill) -> None:
    plan, job, width, path = problem.plan, problem.job, spill.width, "selection/cuda/by_radix_sort.cuh"
    rounds = RADIX_SORT_THREAD_BYTES * 2 // problem.item_bytes
    tiles, passes = ceil_div(width, RADIX_SORT_THREADS * rounds), 8 * problem.score_bytes // RADIX_SORT_BITS
    counts, totals = (plan.scratch(job.tasks * n * problem.position_bytes << RADIX_SORT_BITS) for n in (tiles, 1))
    source: list[Pointer] = [spill.scores, spill.positions]
    spare: list[Pointer] = [None, None]
    for number in range(passes):
        if number == passes - 1:
            spare = [None, None]
        elif spare[0] is None:
            spare = [plan.scratch(job.tasks * width * size) for size in (problem.score_bytes, problem.position_bytes)]
        step = WinnersPass(
            job, scores=source[0], positions=source[1], new_scores=spare[0], new_positions=spare[1], width=width,
            spilled=spill.counts, counts=counts, totals=totals, tiles=tiles, shift=RADIX_SORT_BITS * number,
        )  # fmt: skip
        plan_radix_pass(
            plan, path, f"WinnersPass<{problem.variant}>", step, rounds=rounds, rows=job.tasks,
            position=f"u{8 * problem.position_bytes}", payload=f"u{8 * problem.key_bytes}",
        )  # fmt: skip
        source, spare = spare, source
    if not spill.counts and (job.lengths.address or job.width > job.k):
        plan.launch(problem.load("pad_rows", path=path), step, job.tasks * tiles, THREADS)
