"""Plans the cooperative radix sort, for other planners to embed. Its numbers were tuned on an NVIDIA H200."""

from __future__ import annotations

from typing import Annotated, Final, NamedTuple

from keysift.core.operation import ceil_div
from keysift.cuda.headers import struct
from keysift.cuda.plan import Plan, Pointer

GRID_SORT_MAX_BLOCKS: Final = 512
GRID_SORT_GROUP: Final = 16
"""Counts are summed for groups of this many blocks, so that a block finds its offsets from few of them."""
GRID_SORT_STATE_BYTES: Final = 16 + 1024 * (GRID_SORT_MAX_BLOCKS + 8 * GRID_SORT_MAX_BLOCKS // GRID_SORT_GROUP)
THREADS = 1024
ROUNDS = {4: 8, 8: 8}
"""A thread holds at most this many keys of a tile, by their width."""
LEAST_SHARE = 2048
_STATIC_SHARED = 20 << 10


@struct
class GridSort(NamedTuple):
    keys: Annotated[tuple[Pointer, ...], "Key*[2]"]
    payloads: Annotated[tuple[Pointer, ...], "u32*[2]"]
    state: Annotated[Pointer, "GridSortState*"]
    least_share: int
    """Blocks stay idle rather than take fewer keys than this."""


def reserve_grid_sort(plan: Plan, most: int, key_bytes: int) -> GridSort:
    """Returns scratch for at most `most` pairs, which a kernel of the caller fills as grid_sort.cuh describes."""
    return GridSort(
        keys=(plan.scratch(most * key_bytes), plan.scratch(most * key_bytes)),
        payloads=(plan.scratch(most * 4), plan.scratch(most * 4)),
        state=plan.scratch(GRID_SORT_STATE_BYTES),
        least_share=LEAST_SHARE,
    )


def plan_grid_sort(plan: Plan, sort: GridSort, most: int, key_bytes: int) -> None:
    """Adds a stable, ascending sort of unsigned keys of 4 or 8 bytes. The pairs end in `keys[0]` and `payloads[0]`."""
    pair_bytes = 2 * key_bytes
    rounds = min(ROUNDS[key_bytes], (plan.gpu.max_shared - _STATIC_SHARED) // (THREADS * pair_bytes))
    (kernel,) = plan.gpu.load("cuda/include/grid_sort.cuh", f"grid_sort<u{8 * key_bytes}, {THREADS}, {rounds}>")
    shared = THREADS * rounds * pair_bytes
    blocks = min(ceil_div(most, sort.least_share), kernel.resident_blocks(THREADS, shared), GRID_SORT_MAX_BLOCKS)
    plan.launch(kernel, sort, blocks, THREADS, shared=shared, cooperative=True)
