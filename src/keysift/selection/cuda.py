"""Plans top-k of rows on a GPU. `topk.cuh` describes the kernels, and its headers explain the constants below."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from keysift.core.dtypes import NUMBERS, DType
from keysift.core.operation import Layout, Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu, Kernel, Launch
from keysift.cuda.sort import plan_sort
from keysift.selection.operations import Options

_SHORT_ROW = 32
_PIECE, _PIECE_KEYS, _PIECE_RUNS = 4096, 512, 320
_WARP_RESULTS = 128
_LONGEST_RUN_SHIFT = 10
_WARP_KERNEL_THREADS, _SHORT_KERNEL_THREADS, _GRID_THREADS = 128, 128, 1024
_GRID_OVERHEAD = 16384
_COUNTER_BYTES, _LIST_FIELDS = 56, 9

# Up to here, more launches would cost more than balancing the work could save.
FEW_TASKS, FEW_EDGES = 32768, 65536
# One warp may take a row longer than a piece if it is no more than such a share of the job.
SHARES_PER_MULTIPROCESSOR = 64
# Positions take 64 bits from here on.
WIDE = 2**31


class Shape(NamedTuple):
    """What a plan depends on, besides its options."""

    rows: int
    edges: int
    heads: int
    width: int
    """A row's results with their padding; 0 for a mask."""
    dtype: DType
    row_ptr: DType | None
    """`None` for rows of equal length."""
    row_k: DType | None
    grouped: bool = False

    @property
    def tasks(self) -> int:
        return self.rows * self.heads

    @property
    def longest(self) -> int:
        return self.edges if self.row_ptr else self.edges // max(self.rows, 1)

    @property
    def position_bytes(self) -> int:
        return 8 if max(self.edges, (self.rows + 1) * max(self.width, 1)) * self.heads >= WIDE else 4

    @property
    def key_bytes(self) -> int:
        return max(self.dtype.size, 4)


def plan_rows(gpu: Gpu, options: Options, row_ptr: Spec | None, scores: Spec, row_k: Spec | None) -> Plan:
    width = options[0] if options[2] else 0
    if row_ptr is None:
        shape = Shape(math.prod(scores.shape[:-1]), scores.size, 1, width, scores.dtype, None, None)
    else:
        heads, k_dtype = math.prod(scores.shape[1:]), row_k.dtype if row_k else None
        shape = Shape(row_ptr.size - 1, scores.shape[0], heads, width, scores.dtype, row_ptr.dtype, k_dtype)
    return plan_selection(gpu, options, shape)


def plan_selection(gpu: Gpu, options: Options, shape: Shape) -> Plan:
    """Its launch is `launch(stream, workspace, row_ptr, scores, row_k, out, indices, origin=0)`."""
    planner = _Planner(gpu, options, shape)
    mask_bytes = shape.edges * shape.heads if planner.mask else 0
    run = planner.plan() if (shape.width or planner.k) and shape.tasks else lambda *arguments: None
    codes = [NUMBERS.index(dtype) if dtype else 0 for dtype in (shape.row_ptr, shape.row_k)]
    share = shape.edges * shape.heads // (SHARES_PER_MULTIPROCESSOR * gpu.multiprocessors)
    length = min(share, 4 * _PIECE) if shape.row_ptr else shape.longest
    constants = shape.tasks, shape.edges, shape.heads, length, planner.k, shape.width, *codes

    def launch(
        stream: int, workspace: int, row_ptr: int, scores: int, row_k: int, out: int, indices: int, origin: int = 0
    ) -> None:
        if mask_bytes:
            gpu.fill(stream, out, 0, mask_bytes)
        run(stream, workspace, (row_ptr, scores, row_k, origin, out, indices, *constants))

    return Plan(launch, planner.layout.nbytes)


_Run = Callable[[int, int, tuple[int, ...]], None]
"""`run(stream, workspace, job)`, with the fields of a `Job`."""


class _Planner:
    def __init__(self, gpu: Gpu, options: Options, shape: Shape) -> None:
        k, largest, index_dtype, _ = options
        self.gpu, self.shape, self.mask = gpu, shape, index_dtype is None
        self.k = shape.longest if shape.row_k else min(k, shape.longest)
        """The most winners that a row can have."""
        self.layout = Layout()
        types = shape.dtype.cuda, f"u{8 * shape.position_bytes}", index_dtype.cuda if index_dtype else "bool"
        rows = "GROUPED" if shape.grouped else "RAGGED" if shape.row_ptr else "EQUAL"
        self.variant = f"Variant<{', '.join(types)}, {str(largest).lower()}, {rows}, {str(shape.heads > 1).lower()}>"
        most = shape.width or self.k
        self.lane_leaders = 8 if shape.row_k else most if most <= 16 else 0
        self.warp_leaders = self.lane_leaders if self.lane_leaders <= 8 else 0
        self.candidate_bytes = 2 * max(shape.key_bytes, shape.position_bytes)

    def load(self, name: str, *parameters: int) -> Kernel:
        return self.gpu.load("selection/topk.cuh", f"{name}<{', '.join(map(str, (self.variant, *parameters)))}>")[0]

    def reserve(self, *sizes: int) -> list[int]:
        return [self.layout.add(size) for size in sizes]

    def block_can_finish(self, threads: int) -> bool:
        return self.mask or self.k <= threads * (5 if self.candidate_bytes == 8 else 2)

    def summary(self) -> tuple[int, int]:
        """The keys in the summary of the longest row, and in its shortlist; or none, and the whole row."""
        length = self.shape.longest
        if self.k > length // 16:
            return 0, length
        shift = min(max((length.bit_length() - self.k.bit_length()) // 2, 3), _LONGEST_RUN_SHIFT)
        return ((length + 6) >> shift) + 1, self.k << shift

    def plan(self) -> _Run:
        shape = self.shape
        if shape.row_ptr:
            few = shape.tasks <= FEW_TASKS and shape.edges <= min(FEW_EDGES, max(_PIECE, 512 * shape.rows))
            return self.few_rows() if few and self.block_can_finish(_WARP_KERNEL_THREADS) else self.all_rows()
        if shape.longest <= _SHORT_ROW and shape.width <= 64 and shape.tasks > FEW_TASKS:
            short_rows = self.short_rows()
            return lambda stream, workspace, job: short_rows(stream, *job, *[0] * _LIST_FIELDS)
        # A warp to each long row is best only if that fills the GPU.
        fills = shape.tasks >= 16 * self.gpu.multiprocessors
        fits = shape.longest <= _PIECE or (fills and 0 < self.summary()[0] <= _PIECE_KEYS + 4)
        return self.few_rows() if fits and self.k <= _WARP_RESULTS else self.all_rows()

    def few_rows(self) -> _Run:
        grid = ceil_div(32 * self.shape.tasks, _WARP_KERNEL_THREADS)
        few_rows = self.load("few_rows", self.warp_leaders).configure(grid, _WARP_KERNEL_THREADS)
        return lambda stream, workspace, job: few_rows(stream, *job)

    def short_rows(self) -> Launch:
        grid = ceil_div(self.shape.tasks, _SHORT_KERNEL_THREADS)
        return self.load("short_rows", self.lane_leaders).configure(grid, _SHORT_KERNEL_THREADS)

    def resident(self, kernel: Kernel, threads: int, blocks: int, overlap: bool) -> Launch:
        """A launch of the blocks that the GPU holds at once, if there may be work for so many."""
        return kernel.configure(min(blocks, kernel.resident_blocks(threads)), threads, overlap=overlap)

    def all_rows(self) -> _Run:
        gpu, shape = self.gpu, self.shape
        ragged = shape.row_ptr is not None
        runs, shortlist = self.summary()
        has_grid = runs + shortlist > _GRID_OVERHEAD * (shape.heads if ragged else shape.tasks)
        if ragged:
            listed, row_pieces = shape.tasks, 0
            pieces = 2 * ceil_div(shape.edges, _PIECE) * shape.heads if shape.edges > _PIECE else 0
        else:
            listed, row_pieces = 0, ceil_div(shape.longest + 7, _PIECE) if runs and shape.longest > _PIECE else 0
            pieces = row_pieces * shape.tasks
        offsets = self.reserve(
            _COUNTER_BYTES,
            listed * shape.position_bytes,
            listed * shape.position_bytes * 2,
            pieces * shape.position_bytes * ragged,
            pieces * _PIECE_KEYS * shape.key_bytes,
            pieces * _PIECE_RUNS * 4,
        )
        launches = [self.short_rows()] if ragged else []
        if ragged or pieces:
            blocks = ceil_div(32 * (pieces + listed), _WARP_KERNEL_THREADS)
            kernel = self.load("middle_rows", self.warp_leaders)
            launches.append(self.resident(kernel, _WARP_KERNEL_THREADS, blocks, overlap=ragged))
        finish = self.long_rows(by_blocks=ragged or not has_grid, by_grid=has_grid, overlap=bool(launches))

        def run(stream: int, workspace: int, job: tuple[int, ...]) -> None:
            job_and_lists = (*job, *[workspace + offset for offset in offsets], pieces, row_pieces, has_grid)
            if ragged or has_grid:
                gpu.fill(stream, workspace + offsets[0], 0, _COUNTER_BYTES)
            for launch in launches:
                launch(stream, *job_and_lists)
            finish(stream, workspace, job_and_lists)

        return run

    def long_rows(self, *, by_blocks: bool, by_grid: bool, overlap: bool) -> _Run:
        """Its arguments are the job and then the lists."""
        gpu, shape = self.gpu, self.shape
        width = 0 if self.block_can_finish(_GRID_THREADS) else self.k
        keys, positions, counts, passing, meeting = self.reserve(
            shape.tasks * width * shape.key_bytes,
            shape.tasks * width * shape.position_bytes,
            shape.tasks * 8 * bool(width),
            by_grid * 5 * _GRID_THREADS * self.candidate_bytes,
            by_grid * (3 * 4 * _GRID_THREADS * shape.position_bytes + 2 * gpu.multiprocessors * 16),
        )
        if by_blocks:
            threads = 256 if self.block_can_finish(256) and shape.tasks > gpu.multiprocessors else _GRID_THREADS
            long_rows = self.resident(self.load("long_rows", threads), threads, shape.tasks, overlap and not width)
        if by_grid:
            giant_rows = self.load("giant_rows").configure(gpu.multiprocessors, _GRID_THREADS, cooperative=True)
        if width:
            sort = plan_sort(gpu, shape.tasks, width, shape.key_bytes, shape.position_bytes)
            (sort_space,) = self.reserve(sort.workspace)
            spilled_rows = self.load("spilled_rows").configure(ceil_div(shape.tasks * width, 256), 256)

        def run(stream: int, workspace: int, arguments: tuple[int, ...]) -> None:
            pairs = workspace + keys, workspace + positions
            spill = *pairs, workspace + counts, width, workspace + passing
            if width:
                gpu.fill(stream, workspace + counts, 0, 8 * shape.tasks)
            if by_blocks:
                long_rows(stream, *arguments, *spill)
            if by_grid:
                giant_rows(stream, *arguments, *spill, workspace + meeting)
            if width:
                sort.launch(stream, workspace + sort_space, *pairs, *pairs, workspace + counts)
                spilled_rows(stream, *arguments[:-_LIST_FIELDS], *spill)

        return run
