"""Plans top-k on a GPU. `topk.cuh` describes the kernels."""

from __future__ import annotations

import math

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan
from keysift.cuda.radix_sort import plan_radix_sort
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.selection import tuning
from keysift.selection.cuda import arguments, methods
from keysift.selection.cuda.arguments import (
    FindRowsArguments,
    Graphs,
    Numbers,
    Spill,
    TopKArguments,
    WorkLists,
    numbers,
)
from keysift.selection.cuda.problem import KERNELS, THREADS, Problem, Rows, position_bytes
from keysift.selection.ops import Options, dense_layout
from keysift.selection.tuning import GRID_THREADS, PIECE, SHORT_KERNEL_THREADS, WARP_KERNEL_THREADS


def plan_dense(
    plan: Plan, options: Options, scores: DeviceArray, lengths: DeviceArray | None, out: DeviceArray,
    indices: DeviceArray,
) -> None:  # fmt: skip
    number, length, stride, extent = dense_layout(options, scores.shape)
    rows = Rows(number, extent, 1, scores, length=length, stride=stride, lengths=numbers(lengths))
    Planner(plan, options, rows, scores.dtype, None, out, indices).select()


def plan_rows(
    plan: Plan, options: Options, row_ptr: DeviceArray, scores: DeviceArray, row_k: DeviceArray | None,
    wanted: DeviceArray | None, out: DeviceArray, indices: DeviceArray | None,
) -> None:  # fmt: skip
    graphs, edges, *heads = scores.shape if options.joined else (1, *scores.shape)
    stored = row_ptr.shape[-1] - 1
    number = wanted.size if wanted else graphs * stored
    rows = Rows(number, graphs * edges, math.prod(heads), scores, numbers(row_ptr), graphs * stored, numbers(wanted))
    if options.joined:
        rows = rows._replace(graphs=Graphs(stored, edges, bounds=row_ptr.shape[-1] * (len(row_ptr.shape) > 1)))
    Planner(plan, options, rows, scores.dtype, row_k, out, indices).select()


def plan_groups(
    plan: Plan, options: Options, groups: DeviceArray, scores: DeviceArray, row_k: DeviceArray | None,
    out: DeviceArray, indices: DeviceArray | None,
) -> None:  # fmt: skip
    """Makes rows of the groups with a radix sort, which puts invalid ids past the last row."""
    rows = Rows(options.num_groups, groups.size, math.prod(scores.shape[1:]), scores)
    size = position_bytes(options, rows)
    # One head's scores travel with the ids. Several stay where they are, and are read through `origin`.
    ids, origin, moved = plan_radix_sort(
        plan, groups, scores if rows.heads == 1 else None, limit=rows.number, position_bytes=size
    )
    row_ptr = plan.scratch((rows.number + 1) * size)
    (find_rows,) = plan.gpu.load(KERNELS, f"find_rows<u{8 * size}>")
    search = FindRowsArguments(sorted_ids=ids, row_ptr=row_ptr, edges=rows.edges, groups=rows.number)
    plan.launch(find_rows, search, ceil_div(rows.number + 1, tuning.ROW_SEARCHES * THREADS), THREADS)
    rows = rows._replace(scores=moved or scores, row_ptr=Numbers(row_ptr), origin=origin)
    Planner(plan, options, rows, scores.dtype, row_k, out, indices).select()


class Planner(Problem):
    def block_can_finish(self, threads: int) -> bool:
        return not self.sorts or self.job.k <= threads * self.sort_items

    def chunking(self) -> tuple[int, int]:
        """Returns the most chunks and candidates of the longest row. Without chunks, all scores are candidates."""
        length, k = self.longest, self.job.k
        if k > length // tuning.CHUNKED_SCORES_PER_WINNER:
            return 0, length
        shift = min(max((length.bit_length() - k.bit_length()) // 2, tuning.MIN_CHUNK_SHIFT), tuning.MAX_CHUNK_SHIFT)
        return ceil_div(length + arguments.OCTET - 1, 1 << shift), k << shift

    def select(self) -> None:
        job = self.job
        if self.mask:
            self.plan.fill(self.mask, 0, self.mask.nbytes)
        if not ((job.width or job.k) and job.tasks):
            return
        if not self.ragged and (methods.try_network(self) or methods.try_streaming(self) or methods.try_sorting(self)):
            return
        few_short = tuning.FEW_TASKS_PER_WINNER * self.thread_k or tuning.FEW_TASKS
        if self.ragged:
            few_edges = min(tuning.FEW_EDGES, max(PIECE, tuning.FEW_EDGES_PER_ROW * self.rows.number))
            few = job.tasks <= tuning.FEW_TASKS and job.edges <= few_edges
            one_launch = few and self.block_can_finish(WARP_KERNEL_THREADS)
        elif self.longest <= tuning.SHORT_ROW and job.width <= tuning.SHORT_WIDTH and job.tasks > few_short:
            self.short_rows(TopKArguments(job=job))
            return
        else:
            fills = job.tasks >= tuning.FILLING_ROWS_PER_MULTIPROCESSOR * self.multiprocessors
            fits = self.longest <= PIECE or (fills and 0 < self.chunking()[0] <= tuning.WARP_CHUNKS)
            one_launch = fits and (job.k <= tuning.WARP_RESULTS or (fills and not self.sorts))
        if one_launch:
            blocks = ceil_div(32 * job.tasks, WARP_KERNEL_THREADS)
            kernel = self.load("few_rows", self.warp_k)
            self.plan.launch(kernel, job, blocks, WARP_KERNEL_THREADS, pdl=self.ragged and not self.mask)
        else:
            self.all_rows()

    def short_rows(self, call: TopKArguments) -> None:
        blocks = ceil_div(self.job.tasks, SHORT_KERNEL_THREADS)
        self.plan.launch(self.load("short_rows", self.thread_k), call, blocks, SHORT_KERNEL_THREADS)

    def persistent(self, kernel: Kernel, call: TopKArguments, blocks: int, threads: int, pdl: bool) -> None:
        """Launches at most the blocks that the GPU holds at once, which then loop over the work."""
        self.plan.launch(kernel, call, min(blocks, kernel.resident_blocks(threads)), threads, pdl=pdl)

    def teams(self, keys: int) -> int:
        """Counts the teams of `giant_rows` for rows that select among so many keys. With none, it does not run."""
        if self.ragged:
            return int(keys > tuning.GRID_OVERHEAD * self.job.heads)
        blocks = self.multiprocessors // self.job.tasks
        return self.job.tasks if keys * (blocks - 1) > tuning.GRID_OVERHEAD * blocks else 0

    def all_rows(self) -> None:
        plan, job, ragged = self.plan, self.job, self.ragged
        chunks, candidates = self.chunking()
        teams = self.teams(chunks + candidates)
        listed = row_pieces = pieces = 0
        if ragged:
            chunked = job.edges * job.heads
            if job.rows.address:
                chunked = min(chunked, max(self.workload, tuning.CHUNKED_SCORES_OF_WANTED_ROWS))
            listed, pieces = job.tasks, 2 * (ceil_div(chunked, PIECE) + job.heads) if job.edges > PIECE else 0
        elif chunks and self.longest > (PIECE if job.tasks > self.multiprocessors else tuning.BLOCK_UNCHUNKED_ROW):
            row_pieces = ceil_div(self.longest + arguments.OCTET - 1, PIECE)
            pieces = row_pieces * job.tasks
        counters = plan.scratch(counter_bytes := arguments.COUNTER_BYTES * max(teams, 1))
        lists = WorkLists(
            counters=counters,
            middle=plan.scratch(listed * self.position_bytes),
            long_rows=plan.scratch(listed * self.position_bytes * 2),
            piece_owners=plan.scratch(pieces * self.position_bytes * ragged),
            maxima=plan.scratch(pieces * tuning.PIECE_CHUNKS * self.key_bytes),
            best_chunks=plan.scratch(pieces * tuning.PIECE_BEST_CHUNKS * 4),
            piece_room=pieces, row_pieces=row_pieces, has_grid=teams > 0, workload=self.workload,
        )  # fmt: skip
        call = TopKArguments(job=job, lists=lists)
        if ragged or teams:
            plan.fill(counters, 0, counter_bytes)
        if ragged:
            tiles = ceil_div(job.tasks, SHORT_KERNEL_THREADS)
            call = call._replace(network=methods.network_of(self)._replace(tiles=plan.scratch(8 * tiles)))
            self.short_rows(call)
            if call.network.k:
                kernel = self.load("network_rows", call.network.k)
                self.persistent(kernel, call, tiles << call.network.lane_shift, WARP_KERNEL_THREADS, pdl=True)
        if ragged or pieces:
            blocks = ceil_div(32 * (pieces + listed), WARP_KERNEL_THREADS)
            self.persistent(self.load("middle_rows", self.warp_k), call, blocks, WARP_KERNEL_THREADS, pdl=ragged)
        self.long_rows(call, by_blocks=ragged or not teams, teams=teams, pdl=ragged or pieces > 0)

    def long_rows(self, call: TopKArguments, *, by_blocks: bool, teams: int, pdl: bool) -> None:
        plan, tasks, small = self.plan, self.job.tasks, tuning.SMALL_BLOCK_THREADS
        width = 0 if self.block_can_finish(GRID_THREADS) else self.job.k
        by_radix = bool(width) and methods.suits_radix_sort(self)
        sizes = self.score_bytes if by_radix else self.key_bytes, self.position_bytes
        keys, positions = (plan.scratch(tasks * width * size) for size in sizes)
        counts = plan.scratch(tasks * 8 * bool(width))
        handover = plan.scratch(teams * self.sort_items * GRID_THREADS * self.item_bytes)
        spill = Spill(positions=positions, counts=counts, width=width, handover=handover)
        call = call._replace(
            spill=spill._replace(scores=keys) if by_radix else spill._replace(keys=keys),
            grid_scratch=plan.scratch(bool(teams) * self.multiprocessors * arguments.GRID_SCRATCH_BYTES_PER_BLOCK),
            grid_histogram=plan.scratch(teams * arguments.GRID_HISTOGRAM_COUNTS * self.position_bytes),
        )
        if width:
            plan.fill(counts, 0, 8 * tasks)
        if by_blocks:
            threads = small if self.block_can_finish(small) and tasks > self.multiprocessors else GRID_THREADS
            self.persistent(self.load("long_rows", threads), call, tasks, threads, pdl=pdl and not width)
        if teams:
            grid = self.multiprocessors // teams, teams
            plan.launch(self.load("giant_rows"), call, grid, GRID_THREADS, cooperative=True)
        if by_radix:
            methods.sort_winners(self, call.spill)
        elif width:
            pairs = SortColumns(keys=keys, payloads=positions)
            plan_sort(
                plan, pairs, pairs, rows=tasks, length=width, key_bytes=self.key_bytes,
                payload_bytes=self.position_bytes, live_lengths=counts,
            )  # fmt: skip
            plan.launch(self.load("spilled_rows"), call, ceil_div(tasks * width, THREADS), THREADS)
