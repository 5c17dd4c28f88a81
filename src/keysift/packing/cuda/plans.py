"""Plans `pack` and `unpack` on the GPU."""

from __future__ import annotations

import math

from keysift.core.dtypes import BOOL
from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan
from keysift.packing.cuda.arguments import Leaf, PackArguments
from keysift.packing.ops import Leaves
from keysift.packing.tuning import LEAVES_PER_LAUNCH, THREADS, TILE_BYTES


def _plan(plan: Plan, packs: bool, words: DeviceArray, arrays: tuple[DeviceArray, ...]) -> None:
    if words.size == 0:
        return
    entries, entry_bytes, offset, leaves = math.prod(words.shape[:-1]), 4 * words.shape[-1], 0, []
    for array in arrays:
        dtype = array.dtype
        leaves.append(Leaf(array, array.size // entries, dtype.size, offset, dtype.infinity_bits, dtype is BOOL))
        offset += array.nbytes // entries
    if packs and offset < entry_bytes:
        leaves.append(Leaf(elements=entry_bytes - offset, element_bytes=1, offset=offset))
    (kernel,) = plan.gpu.load("packing/cuda/words.cuh", f"move_leaves<{int(packs)}>")
    tile = max(1, min(TILE_BYTES // entry_bytes, entries // plan.gpu.multiprocessors))
    for start in range(0, len(leaves), LEAVES_PER_LAUNCH):
        group = leaves[start : start + LEAVES_PER_LAUNCH]
        padded = (*group, *[Leaf()] * (LEAVES_PER_LAUNCH - len(group)))
        arguments = PackArguments(words, entries, entry_bytes, tile, leaf_count=len(group), leaves=padded)
        plan.launch(kernel, arguments, ceil_div(entries, tile), THREADS)


def plan_pack(plan: Plan, batch_axes: int, *arrays: DeviceArray) -> None:
    _plan(plan, True, arrays[-1], arrays[:-1])


def plan_unpack(plan: Plan, options: Leaves, words: DeviceArray, *leaves: DeviceArray) -> None:
    _plan(plan, False, words, leaves)
