"""Plans `pack` and `unpack` on the GPU."""

from __future__ import annotations

import math

from keysift.core.dtypes import BOOL
from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan
from keysift.packing.cuda.arguments import Leaf, PackArguments
from keysift.packing.ops import Leaves
from keysift.packing.tuning import BLOCKS_PER_SM, LEAVES_PER_LAUNCH, THREADS, TILE_WORDS


def _plan(plan: Plan, packs: bool, words: DeviceArray, arrays: tuple[DeviceArray, ...]) -> None:
    if words.size == 0:
        return
    entries, entry_bytes, offset, leaves = math.prod(words.shape[:-1]), 4 * words.shape[-1], 0, []
    for array in arrays:
        dtype, shift = array.dtype, array.dtype.size.bit_length() - 1
        if array.size:
            leaves.append(Leaf(array, array.size // entries, shift, offset, dtype.infinity_bits, dtype is BOOL))
        offset += array.nbytes // entries
    (kernel,) = plan.gpu.load("packing/cuda/words.cuh", f"move_leaves<{int(packs)}>")
    tile = min(TILE_WORDS, THREADS * ceil_div(words.size, THREADS * BLOCKS_PER_SM * plan.gpu.multiprocessors))
    for start in range(0, len(leaves), LEAVES_PER_LAUNCH):
        group = leaves[start : start + LEAVES_PER_LAUNCH]
        padded = (*group, *[Leaf()] * (LEAVES_PER_LAUNCH - len(group)))
        arguments = PackArguments(words, words.size, entry_bytes, tile, start, leaf_count=len(group), leaves=padded)
        plan.launch(kernel, arguments, ceil_div(words.size, tile), THREADS)


def plan_pack(plan: Plan, batch_axes: int, *arrays: DeviceArray) -> None:
    _plan(plan, True, arrays[-1], arrays[:-1])


def plan_unpack(plan: Plan, options: Leaves, words: DeviceArray, *leaves: DeviceArray) -> None:
    _plan(plan, False, words, leaves)
