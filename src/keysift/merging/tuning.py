"""The merge's tuned numbers. They were tuned on an NVIDIA H200 and its host."""

from __future__ import annotations

from typing import Final, NamedTuple


class Tiling(NamedTuple):
    """These are the last parameters of `Tiling` in tile.cuh."""

    threads: int
    items: int
    alignment: int

    @property
    def size(self) -> int:
        return self.threads * self.items


# A short merge waits on one block's steps, so its tiles are small. A long one waits on memory, so it has few splits to
# search for, and reads whole cache lines.
SHORT, LONG, LONG_WIDE_KEYS = Tiling(128, 15, 16), Tiling(256, 23, 128), Tiling(256, 15, 128)
WITH_LEAVES = Tiling(256, 7, 16)
LIST_LANES: Final = 2
"""This many lanes search for each listed split."""
LIST_THREADS = 128
LEAVES_PER_LAUNCH: Final = 8
SHORT_WINDOW, LONG_WINDOW = WITH_LEAVES.size, 4 * WITH_LEAVES.size
"""A block moves a leaf in windows of this many loads, each of up to 16 bytes. A short one is one wait for memory."""
LEAF_BLOCKS_PER_SM = 4

CPU_KEYS_PER_PART = 1 << 15
CPU_BYTES_PER_PART = 1 << 20
