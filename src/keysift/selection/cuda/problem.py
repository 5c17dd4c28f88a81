"""What the top-k planners know of a call: where its rows are, its kernels' variant, and their common arguments."""

from __future__ import annotations

from typing import NamedTuple

from keysift.core.dtypes import DType
from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan, Pointer
from keysift.selection import tuning
from keysift.selection.cuda.arguments import Graphs, Job, Numbers, Randomness, numbers
from keysift.selection.ops import Options

KERNELS = "selection/cuda/topk.cuh"
WIDE = 2**31  # Positions take 64 bits from here on.
THREADS = 256  # Kernels whose threads work alone have blocks of this size.


class Rows(NamedTuple):
    """Describes where a call's rows are."""

    number: int
    edges: int
    heads: int
    scores: Pointer
    row_ptr: Numbers = Numbers()  # Rows of equal length have none.
    stored: int = 0  # `row_ptr` has this many rows,
    wanted: Numbers = Numbers()  # of which these may pick some.
    origin: Pointer = None  # Only rows made from groups have one.
    length: int = 0
    stride: int = 0
    lengths: Numbers = Numbers()
    graphs: Graphs = Graphs()


def position_bytes(options: Options, rows: Rows) -> int:
    return 8 if max(rows.edges, rows.stored, (rows.number + 1) * max(options.width, 1)) * rows.heads >= WIDE else 4


class Problem:
    def __init__(
        self, plan: Plan, options: Options, rows: Rows, dtype: DType, row_k: DeviceArray | None,
        out: DeviceArray | None, indices: DeviceArray | None, random: Randomness | None = None,
    ) -> None:  # fmt: skip
        self.plan, self.rows, self.multiprocessors = plan, rows, plan.gpu.multiprocessors
        self.mask, self.ragged = None if indices else out, rows.row_ptr.address is not None
        self.sorts, self.score_bytes = options.sorted and not self.mask, dtype.size
        self.longest = (rows.graphs.edges or rows.edges) if self.ragged else rows.length
        # Where only some rows are wanted, they are taken to be as long as the others.
        self.mean = ceil_div(rows.edges, max(rows.stored or rows.number, 1)) if self.ragged else rows.length
        self.workload = self.mean * rows.number * rows.heads
        self.key_bytes, self.position_bytes = max(dtype.size, 4), position_bytes(options, rows)
        self.item_bytes = 2 * max(self.key_bytes, self.position_bytes)
        self.sort_items = tuning.NARROW_SORT_ITEMS if self.item_bytes == 8 else tuning.WIDE_SORT_ITEMS
        share = self.workload // (tuning.SHARES_PER_MULTIPROCESSOR * self.multiprocessors)
        self.job = Job(
            row_ptr=rows.row_ptr, rows=rows.wanted, stored_rows=rows.stored, scores=rows.scores, row_k=numbers(row_k),
            origin=rows.origin, values=out, indices=indices, tasks=rows.number * rows.heads, edges=rows.edges,
            heads=rows.heads, length=min(share, tuning.LONGEST_WARP_ROW) if self.ragged else self.longest,
            stride=rows.stride, lengths=rows.lengths, k=self.longest if row_k else min(options.k, self.longest),
            width=options.width, random=random or Randomness(), graphs=rows.graphs,
        )  # fmt: skip
        types = f"{dtype.cuda}, u{8 * self.position_bytes}, {indices.dtype.cuda if indices else 'bool'}"
        layout = "GROUPED" if rows.origin else "JOINED" if rows.graphs.rows else "RAGGED" if self.ragged else "EQUAL"
        goal = "DRAW" if random else "MARK" if self.mask else "BY_RANK" if self.sorts else "BY_POSITION"
        largest, heads = str(options.largest).lower(), str(rows.heads > 1).lower()
        self.variant = f"Variant<{types}, {largest}, {layout}, {heads}, {goal}>"
        most = tuning.WARP_REGISTER_K if row_k else self.job.width or self.job.k
        self.thread_k = most if most <= tuning.THREAD_REGISTER_K else 0
        self.warp_k = most if most <= tuning.WARP_REGISTER_K else 0

    def load(self, name: str, *parameters: int, path: str = KERNELS) -> Kernel:
        return self.plan.gpu.load(path, f"{name}<{', '.join(map(str, (self.variant, *parameters)))}>")[0]
