"""Plans merges on the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

from keysift.core.dtypes import DType
from keysift.core.operation import Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu


class _Tiling(NamedTuple):
    """As in tile.cuh."""

    threads: int
    items: int
    alignment: int

    @property
    def size(self) -> int:
        return self.threads * self.items


# A short merge waits on one block's steps, so its tiles are small. A long one waits on memory, so it has few splits to
# search for, and reads whole cache lines.
_SHORT, _LONG, _LONG_WIDE_KEYS = _Tiling(128, 15, 16), _Tiling(256, 23, 128), _Tiling(256, 15, 128)
_WITH_LEAVES = _Tiling(256, 7, 16)
_LIST_LANES, _LIST_THREADS = 2, 128
# These two mirror merge.cuh.
_LEAVES_PER_LAUNCH = 8
_WINDOW_BYTES = 4 * _WITH_LEAVES.size * 16


class _Tiles:
    """The launches of a merge: `list_splits` if any are `listed`, then `merge`, then any number of `merge_again`."""

    def __init__(
        self, gpu: Gpu, kernel: str, tiling: _Tiling, descending: bool, a: Spec, b: Spec, slices: int = 1
    ) -> None:
        rows, count = math.prod(a.shape[:-1]), ceil_div(a.size + b.size, tiling.size)
        parameters = f"Tiling<{a.dtype.cuda}, {int(descending)}, {int(rows > 1)}, {', '.join(map(str, tiling))}>"
        names = kernel.format(parameters), f"list_splits<{parameters}, {_LIST_LANES}>"
        merge, list_splits = gpu.load("merging/merge.cuh", *names)
        self.lengths = rows, a.shape[-1], b.shape[-1]
        self.first_listed, self.listed = count, 0
        # A search by each block saves a launch but reads more, so of many blocks only the first make one.
        if count > 2 * (resident := merge.resident_blocks(tiling.threads)):
            self.first_listed = resident // 2 if gpu.arch >= 90 else 0
            self.listed = count - self.first_listed + 1
        self.list_splits = list_splits.configure(ceil_div(self.listed * _LIST_LANES, _LIST_THREADS), _LIST_THREADS)
        self.merge = merge.configure((count, slices), tiling.threads, overlap=self.listed > 0)
        self.merge_again = merge.configure((count, slices), tiling.threads)


def plan_merge(gpu: Gpu, options: tuple[bool, DType | None], a: Spec, b: Spec) -> Plan:
    descending, index_dtype = options
    kernel = f"merge_with_index<{{}}, {index_dtype.cuda}>" if index_dtype else "merge_keys<{}>"
    tiling = _SHORT if a.nbytes + b.nbytes <= gpu.l2_bytes else _LONG_WIDE_KEYS if a.dtype.size == 8 else _LONG
    tiles = _Tiles(gpu, kernel, tiling, descending, a, b)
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
    tile_bytes = min(a.size + b.size, _WITH_LEAVES.size) * max(entry_bytes, default=0)
    slices = max(1, min(ceil_div(tile_bytes, _WINDOW_BYTES), 65535))
    tiles = _Tiles(gpu, "merge_with_leaves<{}>", _WITH_LEAVES, options[0], a, b, slices)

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
