"""Plans merges on the GPU."""

from __future__ import annotations

import math

from keysift.runtime.dtypes import DType
from keysift.runtime.gpu import Gpu
from keysift.runtime.operation import Plan, Spec, ceil_div

_THREADS = 256
_ITEMS = {1: 15, 2: 15, 4: 15, 8: 9}
_ITEMS_WITH_LEAVES = 7
_LEAVES_PER_LAUNCH = 8
_WINDOW_BYTES_PER_KEY = 64
_LIST_LANES = 2
_SEARCH_WAVES = 1.0
_LIST_FROM_WAVES = 2.0
_SOURCE = "merging/merge.cuh"


class _Tiles:
    """The tiles of one merge, the kernel that makes them, and how they come by their splits."""

    def __init__(self, gpu: Gpu, kernel: str, descending: bool, a: Spec, b: Spec, items: int, slices: int = 1) -> None:
        rows = math.prod(a.shape[:-1])
        tiling = f"Tiling<{a.dtype.cuda}, {int(descending)}, {int(rows > 1)}, {_THREADS}, {items}>"
        merge, list_splits = gpu.load(_SOURCE, kernel.format(tiling), f"list_splits<{tiling}, {_LIST_LANES}>")
        count, wave = ceil_div(a.size + b.size, _THREADS * items), merge.resident_blocks(_THREADS)
        # A search by each block saves a launch but reads more, so only the first blocks of a long merge make one.
        if count <= _LIST_FROM_WAVES * wave:
            self.first_listed = count
        else:
            self.first_listed = int(_SEARCH_WAVES * wave) if gpu.arch >= 90 else 0
        self.listed = count - self.first_listed + 1 if self.first_listed < count else 0
        self.lengths = rows, a.shape[-1], b.shape[-1]
        self.list_splits = list_splits.configure(ceil_div(self.listed * _LIST_LANES, 128), 128)
        self.merge = merge.configure((count, slices), _THREADS, overlap=self.listed > 0)
        self.merge_again = merge.configure((count, slices), _THREADS)


def plan_merge(gpu: Gpu, options: tuple[bool, DType | None], a: Spec, b: Spec) -> Plan:
    descending, index_dtype = options
    kernel = f"merge_with_index<{{}}, {index_dtype.cuda}>" if index_dtype else "merge_keys<{}>"
    tiles = _Tiles(gpu, kernel, descending, a, b, _ITEMS[a.dtype.size])
    (rows, n, m), first_listed, listed, merge = tiles.lengths, tiles.first_listed, tiles.listed, tiles.merge

    def launch(stream: int, workspace: int, a: int, b: int, *outputs: int) -> None:
        if listed:
            tiles.list_splits(stream, a, b, rows, n, m, workspace, first_listed, listed)
        merge(stream, a, b, rows, n, m, workspace, first_listed, *outputs)

    return Plan(launch, 8 * listed)


def plan_merge_by_key(gpu: Gpu, options: tuple[bool, object], a: Spec, b: Spec, *leaves: Spec) -> Plan:
    """`leaves` come in pairs: one of `a`, then its partner of `b`."""
    entry_bytes = [math.prod(leaf.shape[len(a.shape) :]) * leaf.dtype.size for leaf in leaves[::2]]
    moved = [number for number, size in enumerate(entry_bytes) if size]
    groups = [moved[start : start + _LEAVES_PER_LAUNCH] for start in range(0, len(moved) or 1, _LEAVES_PER_LAUNCH)]
    tile_bytes = min(a.size + b.size, _THREADS * _ITEMS_WITH_LEAVES) * max(entry_bytes, default=0)
    slices = max(1, min(ceil_div(tile_bytes, _WINDOW_BYTES_PER_KEY * _THREADS * _ITEMS_WITH_LEAVES), 65535))
    tiles = _Tiles(gpu, "merge_with_leaves<{}>", options[0], a, b, _ITEMS_WITH_LEAVES, slices)

    def launch(stream: int, workspace: int, a: int, b: int, *arrays: int) -> None:
        merged, *targets = arrays[len(leaves) :]
        common = a, b, *tiles.lengths, workspace, tiles.first_listed
        tiles.list_splits(stream, *common, tiles.listed)
        merge = tiles.merge
        for group in groups:
            table: list[int] = []
            for number in group:
                table += arrays[2 * number], arrays[2 * number + 1], targets[number], entry_bytes[number]
            merge(stream, *common, merged, len(group), *table, *[0] * (4 * _LEAVES_PER_LAUNCH - len(table)))
            merge, merged = tiles.merge_again, 0

    return Plan(launch, 8 * tiles.listed)


def plan_find_disorder(gpu: Gpu, descending: bool, keys: Spec) -> Plan:
    (kernel,) = gpu.load("merging/disorder.cuh", f"find_disorder<Precedes<{keys.dtype.cuda}, {int(descending)}>>")
    find = kernel.configure(min(ceil_div(keys.size, 256), kernel.resident_blocks(256)), 256)

    def launch(stream: int, workspace: int, address: int, first: int) -> None:
        gpu.fill(stream, first, 0xFF, 8)
        find(stream, address, keys.size, keys.shape[-1], first)

    return Plan(launch)
