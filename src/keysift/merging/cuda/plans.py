"""Plans merges on the GPU."""

from __future__ import annotations

import math

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Kernel
from keysift.cuda.plan import DeviceArray, Plan
from keysift.merging import tuning
from keysift.merging.cuda.arguments import DisorderArguments, Inputs, Leaf, LeafArguments, MergeArguments, Splits
from keysift.merging.ops import ByKeyOptions, MergeOptions


def _prepare(
    plan: Plan, kernel: str, tiling: tuning.Tiling, descending: bool, a: DeviceArray, b: DeviceArray
) -> tuple[Kernel, MergeArguments, int]:
    """Lists the splits that need it. Returns the merge kernel, its arguments without outputs, and its tiles."""
    rows, tiles = math.prod(a.shape[:-1]), ceil_div(a.size + b.size, tiling.size)
    types = f"Tiling<{a.dtype.cuda}, {int(descending)}, {int(rows > 1)}, {', '.join(map(str, tiling))}>"
    merge, list_splits = plan.gpu.load("merging/cuda/merge.cuh", kernel.format(types), f"list_splits<{types}>")
    first_listed, listed = tiles, 0
    # A search by each block saves a launch but reads more, so of many blocks only the first make one.
    if tiles > 2 * (resident := merge.resident_blocks(tiling.threads)):
        first_listed = resident // 2 if plan.gpu.arch >= 90 else 0
        listed = tiles - first_listed + 1
    arguments = MergeArguments(
        inputs=Inputs(a=a, b=b, rows=rows, n=a.shape[-1], m=b.shape[-1]),
        splits=Splits(list=plan.scratch(8 * listed), first_listed=first_listed, listed=listed),
    )
    plan.launch(list_splits, arguments, ceil_div(listed * tuning.LIST_LANES, tuning.LIST_THREADS), tuning.LIST_THREADS)
    return merge, arguments, tiles


def _may_overlap(plan: Plan, arguments: MergeArguments, blocks: int) -> bool:
    """A merge overlaps its own list of splits, or if short, the kernel before. More blocks would be spread unevenly."""
    return arguments.splits.listed > 0 or blocks <= plan.gpu.multiprocessors


def plan_merge(
    plan: Plan, options: MergeOptions, a: DeviceArray, b: DeviceArray, merged: DeviceArray,
    index: DeviceArray | None = None,
) -> None:  # fmt: skip
    name = f"merge_with_index<{{}}, {index.dtype.cuda}>" if index else "merge_keys<{}>"
    long = tuning.LONG_WIDE_KEYS if a.dtype.size == 8 else tuning.LONG
    tiling = tuning.SHORT if merged.nbytes <= plan.gpu.l2_bytes else long
    kernel, arguments, tiles = _prepare(plan, name, tiling, options.descending, a, b)
    arguments = arguments._replace(merged=merged, positions=index)
    plan.launch(kernel, arguments, tiles, tiling.threads, pdl=_may_overlap(plan, arguments, tiles))


def _windows(plan: Plan, tile: int, tiles: int, entry_bytes: list[int]) -> tuple[int, int]:
    """Returns the units in a window, and how many blocks share a tile. Few tiles are spread over the whole GPU."""
    units = tile * max((size // math.gcd(size, 16) for size in entry_bytes), default=0)
    idle = tuning.LEAF_BLOCKS_PER_SM * plan.gpu.multiprocessors // max(1, tiles)
    window = tuning.SHORT_WINDOW if ceil_div(units, tuning.SHORT_WINDOW) <= idle else tuning.LONG_WINDOW
    needed = ceil_div(tile * max(entry_bytes, default=0), 16 * tuning.LONG_WINDOW)
    return window, max(1, min(max(needed, idle), ceil_div(units, window), 65535))


def plan_merge_by_key(plan: Plan, options: ByKeyOptions, a: DeviceArray, b: DeviceArray, *arrays: DeviceArray) -> None:
    merged, triples = options.split(arrays)
    leaves = [Leaf(a=x, b=y, merged=out, entry_bytes=out.nbytes // merged.size) for x, y, out in triples if out.nbytes]
    tiling, most = tuning.WITH_LEAVES, tuning.LEAVES_PER_LAUNCH
    kernel, keys, tiles = _prepare(plan, "merge_with_leaves<{}>", tiling, options.descending, a, b)
    window, slices = _windows(plan, min(merged.size, tiling.size), tiles, [leaf.entry_bytes for leaf in leaves])
    for start in range(0, len(leaves) or 1, most):
        group = leaves[start : start + most]
        arguments = LeafArguments(
            keys=keys if start else keys._replace(merged=merged),
            window=window,
            leaf_count=len(group),
            leaves=(*group, *[Leaf()] * (most - len(group))),
        )
        plan.launch(
            kernel,
            arguments,
            (tiles, slices),
            tiling.threads,
            pdl=not start and _may_overlap(plan, keys, tiles * slices),
        )


def plan_find_disorder(plan: Plan, descending: bool, keys: DeviceArray, first: DeviceArray) -> None:
    (kernel,) = plan.gpu.load("merging/cuda/disorder.cuh", f"find_disorder<{keys.dtype.cuda}, {int(descending)}>")
    arguments = DisorderArguments(keys=keys, size=keys.size, row_length=keys.shape[-1], first=first)
    plan.fill(first, 0xFF, 8)
    plan.launch(kernel, arguments, min(ceil_div(keys.size, 256), kernel.resident_blocks(256)), 256)
