"""Packs and unpacks on the CPU. A thread moves all leaves of a tile of entries before it goes on to the next tile."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keysift.core.dtypes import BOOL
from keysift.core.operation import Buffer
from keysift.cpu import jit, pool
from keysift.cpu.memory import read, write
from keysift.cpu.order import canonical_bits
from keysift.packing.ops import Leaves
from keysift.packing.tuning import CPU_GRAIN, CPU_TILE_BYTES

Array = Any


@jit.helper
def _canonical(bits: int, size: int, infinity: int) -> Any:
    """Gives true, zero and NaN one form each."""
    return np.int64(bits != 0) if size == 1 and infinity else canonical_bits(bits, infinity)


@jit.helper
def _move(
    to: int, to_step: int, source: int, source_step: int, count: int, width: int, size: int, infinity: int
) -> None:
    """Copies `count` rows of `width` elements: by rows if they are long or adjoin on both sides, else by columns."""
    if to_step == source_step == width * size:
        count, width = 1, count * width
    if width * size >= 32:
        for i in range(count):
            for k in range(width):
                write(to + i * to_step, k, size, _canonical(read(source + i * source_step, k, size), size, infinity))
    else:
        for k in range(width):
            for i in range(count):
                write(to + i * to_step, k, size, _canonical(read(source + i * source_step, k, size), size, infinity))


@jit.parallel
def _move_leaves(part: int, parts: int, words: int, entries: int, step: int, leaves: Array, packing: bool) -> None:
    """An entry's words take `step` bytes.

    A leaf has an address, a width, an element's size, and the bits of its infinity: 1 for bools, 0 to copy as it is.
    """
    tile, end, used = max(1, CPU_TILE_BYTES // step), entries * (part + 1) // parts, 0
    for leaf in range(len(leaves)):
        used += leaves[leaf, 1] * leaves[leaf, 2]
    padded = packing and used < step
    for first in range(entries * part // parts, end, tile):
        count, place = min(tile, end - first), words + first * step
        for i in range(count if padded else 0):
            write(place + (i + 1) * step, -1, 4, 0)
        for leaf in range(len(leaves)):
            width, size, infinity = leaves[leaf, 1], leaves[leaf, 2], leaves[leaf, 3]
            own, nbytes = leaves[leaf, 0] + first * width * size, width * size
            to, to_step, source, source_step = (place, step, own, nbytes) if packing else (own, nbytes, place, step)
            # With a constant size, each call becomes loops of its own.
            if size == 8:
                _move(to, to_step, source, source_step, count, width, 8, infinity)
            elif size == 4:
                _move(to, to_step, source, source_step, count, width, 4, infinity)
            elif size == 2:
                _move(to, to_step, source, source_step, count, width, 2, infinity)
            else:
                _move(to, to_step, source, source_step, count, width, 1, infinity)
            place += nbytes


def _run(words: Buffer, leaves: tuple[Buffer, ...], packing: bool) -> None:
    if words.size:
        entries = math.prod(words.shape[:-1])
        described = []
        for leaf in leaves:
            infinity = 1 if leaf.dtype is BOOL else leaf.dtype.infinity_bits if packing else 0
            described.append((leaf.address, leaf.size // entries, leaf.dtype.size, infinity))
        parts, step = pool.parts_for(4 * words.size, CPU_GRAIN), 4 * words.shape[-1]
        pool.run(_move_leaves, parts, words.address, entries, step, np.array(described, np.int64), packing)


def pack(batch_axes: int, *buffers: Buffer) -> None:
    _run(buffers[-1], buffers[:-1], True)


def unpack(options: Leaves, words: Buffer, *leaves: Buffer) -> None:
    _run(words, leaves, False)
