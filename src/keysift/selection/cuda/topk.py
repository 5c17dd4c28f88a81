"""Plans top-k on a GPU. `topk.cuh` describes the kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from keysift.core.dtypes import SIGNED, DType
from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan, Pointer
from keysift.cuda.radix_sort import plan_radix_sort
from keysift.cuda.sort import SortColumns, plan_sort
from keysift.selection import tuning
from keysift.selection.cuda import arguments
from keysift.selection.cuda.arguments import FindRowsArguments, Job, NumberType, Spill, TopKArguments, WorkLists
from keysift.selection.ops import Options
from keysift.selection.tuning import GRID_THREADS, PIECE, SHORT_KERNEL_THREADS, WARP_KERNEL_THREADS

_KERNELS = "selection/cuda/topk.cuh"
WIDE = 2**31  # Positions take 64 bits from here on.
_THREADS = 256  # The block size of kernels whose threads work alone.


class Rows(NamedTuple):
    """Describes where a call's rows are."""

    number: int
    edges: int
    heads: int
    scores: Pointer
    row_ptr: Pointer = None  # Rows of equal length have none.
    row_ptr_dtype: DType | None = None
    origin: Pointer = None  # Only rows made from groups have one.


def plan_rows(
    plan: Plan, options: Options, row_ptr: DeviceArray | None, scores: DeviceArray, row_k: DeviceArray | None,
    out: DeviceArray, indices: DeviceArray | None,
) -> None:  # fmt: skip
    if row_ptr is None:
        rows = Rows(math.prod(scores.shape[:-1]), scores.size, 1, scores)
    else:
        rows = Rows(row_ptr.size - 1, scores.shape[0], math.prod(scores.shape[1:]), scores, row_ptr, row_ptr.dtype)
    _Planner(plan, options, rows, scores.dtype, row_k, out, indices).select()


def plan_groups(
    plan: Plan, options: Options, groups: DeviceArray, scores: DeviceArray, row_k: DeviceArray | None,
    out: DeviceArray, indices: DeviceArray | None,
) -> None:  # fmt: skip
    """Makes rows of the groups with a radix sort, which puts invalid ids past the last row."""
    rows = Rows(options.num_groups, groups.size, math.prod(scores.shape[1:]), scores)
    size = _position_bytes(options, rows)
    # One head's scores travel with the ids. Several stay where they are, and are read through `origin`.
    ids, origin, moved = plan_radix_sort(
        plan, groups, scores if rows.heads == 1 else None, limit=rows.number, position_bytes=size
    )
    row_ptr = plan.scratch((rows.number + 1) * size)
    (find_rows,) = plan.gpu.load(_KERNELS, f"find_rows<u{8 * size}>")
    search = FindRowsArguments(sorted_ids=ids, row_ptr=row_ptr, edges=rows.edges, groups=rows.number)
    plan.launch(find_rows, search, ceil_div(rows.number + 1, tuning.ROW_SEARCHES * _THREADS), _THREADS)
    rows = rows._replace(scores=moved or scores, row_ptr=row_ptr, row_ptr_dtype=SIGNED[size], origin=origin)
    _Planner(plan, options, rows, scores.dtype, row_k, out, indices).select()


def _position_bytes(options: Options, rows: Rows) -> int:
    return 8 if max(rows.edges, (rows.number + 1) * max(options.width, 1)) * rows.heads >= WIDE else 4


def _number_type(dtype: DType | None) -> NumberType:
    return NumberType[dtype.cuda.upper()] if dtype else NumberType.I8


class _Planner:
    def __init__(
        self, plan: Plan, options: Options, rows: Rows, dtype: DType, row_k: DeviceArray | None, out: DeviceArray,
        indices: DeviceArray | None,
    ) -> None:  # fmt: skip
        self.plan, self.rows, self.out, self.multiprocessors = plan, rows, out, plan.gpu.multiprocessors
        self.mask, self.ragged = indices is None, rows.row_ptr is not None
        self.longest = rows.edges if self.ragged else rows.edges // max(rows.number, 1)
        self.key_bytes, self.position_bytes = max(dtype.size, 4), _position_bytes(options, rows)
        self.item_bytes = 2 * max(self.key_bytes, self.position_bytes)
        self.sort_items = tuning.NARROW_SORT_ITEMS if self.item_bytes == 8 else tuning.WIDE_SORT_ITEMS
        share = rows.edges * rows.heads // (tuning.SHARES_PER_MULTIPROCESSOR * self.multiprocessors)
        self.job = Job(
            row_ptr=rows.row_ptr, scores=rows.scores, row_k=row_k, origin=rows.origin, values=out, indices=indices,
            tasks=rows.number * rows.heads, edges=rows.edges, heads=rows.heads,
            length=min(share, tuning.LONGEST_WARP_ROW) if self.ragged else self.longest,
            k=self.longest if row_k else min(options.k, self.longest), width=options.width,
            row_ptr_type=_number_type(rows.row_ptr_dtype), row_k_type=_number_type(row_k.dtype if row_k else None),
        )  # fmt: skip
        types = f"{dtype.cuda}, u{8 * self.position_bytes}, {indices.dtype.cuda if indices else 'bool'}"
        layout = "GROUPED" if rows.origin else "RAGGED" if self.ragged else "EQUAL"
        self.variant = f"Variant<{types}, {str(options.largest).lower()}, {layout}, {str(rows.heads > 1).lower()}>"
        most = tuning.WARP_REGISTER_K if row_k else self.job.width or self.job.k
        self.thread_k = most if most <= tuning.THREAD_REGISTER_K else 0
        self.warp_k = most if most <= tuning.WARP_REGISTER_K else 0

    def load(self, name: str, *parameters: int) -> Kernel:
        return self.plan.gpu.load(_KERNELS, f"{name}<{', '.join(map(str, (self.variant, *parameters)))}>")[0]

    def block_can_finish(self, threads: int) -> bool:
        return self.mask or self.job.k <= threads * self.sort_items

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
            self.plan.fill(self.out, 0, self.out.nbytes)
        if not ((job.width or job.k) and job.tasks):
            return
        if self.ragged:
            few_edges = min(tuning.FEW_EDGES, max(PIECE, tuning.FEW_EDGES_PER_ROW * self.rows.number))
            few = job.tasks <= tuning.FEW_TASKS and job.edges <= few_edges
            one_launch = few and self.block_can_finish(WARP_KERNEL_THREADS)
        elif self.longest <= tuning.SHORT_ROW and job.width <= tuning.SHORT_WIDTH and job.tasks > tuning.FEW_TASKS:
            self.short_rows(TopKArguments(job=job))
            return
        else:
            fills = job.tasks >= tuning.FILLING_ROWS_PER_MULTIPROCESSOR * self.multiprocessors
            fits = self.longest <= PIECE or (fills and 0 < self.chunking()[0] <= tuning.WARP_CHUNKS)
            one_launch = fits and job.k <= tuning.WARP_RESULTS
        if one_launch:
            blocks = ceil_div(32 * job.tasks, WARP_KERNEL_THREADS)
            self.plan.launch(self.load("few_rows", self.warp_k), job, blocks, WARP_KERNEL_THREADS)
        else:
            self.all_rows()

    def short_rows(self, call: TopKArguments) -> None:
        blocks = ceil_div(self.job.tasks, SHORT_KERNEL_THREADS)
        self.plan.launch(self.load("short_rows", self.thread_k), call, blocks, SHORT_KERNEL_THREADS)

    def persistent(self, kernel: Kernel, call: TopKArguments, blocks: int, threads: int, pdl: bool) -> None:
        """Launches at most the blocks that the GPU holds at once, which then loop over the work."""
        self.plan.launch(kernel, call, min(blocks, kernel.resident_blocks(threads)), threads, pdl=pdl)

    def all_rows(self) -> None:
        plan, job, ragged = self.plan, self.job, self.ragged
        chunks, candidates = self.chunking()
        has_grid = chunks + candidates > tuning.GRID_OVERHEAD * (job.heads if ragged else job.tasks)
        listed = row_pieces = pieces = 0
        if ragged:
            listed, pieces = job.tasks, 2 * ceil_div(job.edges, PIECE) * job.heads if job.edges > PIECE else 0
        elif chunks and self.longest > PIECE:
            row_pieces = ceil_div(self.longest + arguments.OCTET - 1, PIECE)
            pieces = row_pieces * job.tasks
        counters = plan.scratch(arguments.COUNTER_BYTES)
        lists = WorkLists(
            counters=counters,
            middle=plan.scratch(listed * self.position_bytes),
            long_rows=plan.scratch(listed * self.position_bytes * 2),
            piece_owners=plan.scratch(pieces * self.position_bytes * ragged),
            maxima=plan.scratch(pieces * tuning.PIECE_CHUNKS * self.key_bytes),
            best_chunks=plan.scratch(pieces * tuning.PIECE_BEST_CHUNKS * 4),
            piece_room=pieces, row_pieces=row_pieces, has_grid=has_grid,
        )  # fmt: skip
        call = TopKArguments(job=job, lists=lists)
        if ragged or has_grid:
            plan.fill(counters, 0, arguments.COUNTER_BYTES)
        if ragged:
            self.short_rows(call)
        if ragged or pieces:
            blocks = ceil_div(32 * (pieces + listed), WARP_KERNEL_THREADS)
            self.persistent(self.load("middle_rows", self.warp_k), call, blocks, WARP_KERNEL_THREADS, pdl=ragged)
        self.long_rows(call, by_blocks=ragged or not has_grid, by_grid=has_grid, pdl=ragged or pieces > 0)

    def long_rows(self, call: TopKArguments, *, by_blocks: bool, by_grid: bool, pdl: bool) -> None:
        plan, tasks, small = self.plan, self.job.tasks, tuning.SMALL_BLOCK_THREADS
        width = 0 if self.block_can_finish(GRID_THREADS) else self.job.k
        keys, positions = (plan.scratch(tasks * width * size) for size in (self.key_bytes, self.position_bytes))
        counts = plan.scratch(tasks * 8 * bool(width))
        handover = plan.scratch(by_grid * self.sort_items * GRID_THREADS * self.item_bytes)
        call = call._replace(
            spill=Spill(keys=keys, positions=positions, counts=counts, width=width, handover=handover),
            grid_scratch=plan.scratch(by_grid * self.multiprocessors * arguments.GRID_SCRATCH_BYTES_PER_BLOCK),
            grid_histogram=plan.scratch(by_grid * arguments.GRID_HISTOGRAM_COUNTS * self.position_bytes),
        )
        if width:
            plan.fill(counts, 0, 8 * tasks)
        if by_blocks:
            threads = small if self.block_can_finish(small) and tasks > self.multiprocessors else GRID_THREADS
            self.persistent(self.load("long_rows", threads), call, tasks, threads, pdl=pdl and not width)
        if by_grid:
            plan.launch(self.load("giant_rows"), call, self.multiprocessors, GRID_THREADS, cooperative=True)
        if width:
            pairs = SortColumns(keys=keys, payloads=positions)
            plan_sort(
                plan, pairs, pairs, rows=tasks, length=width, key_bytes=self.key_bytes,
                payload_bytes=self.position_bytes, live_lengths=counts,
            )  # fmt: skip
            plan.launch(self.load("spilled_rows"), call, ceil_div(tasks * width, _THREADS), _THREADS)
