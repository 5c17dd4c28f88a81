"""Starts the rows of new keys afresh in a matrix. This is the twin of reset.cuh."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.core.dtypes import BFLOAT16
from keysift.core.operation import Buffer
from keysift.cpu import half, jit, pool
from keysift.cpu.intrinsics import bit_cast
from keysift.cpu.memory import read, write
from keysift.cpu.philox import philox
from keysift.hashing.eviction.tuning import CPU_RESET_GRAIN

Array = Any


@jit.parallel
def _reset(
    part: int, parts: int, matrix: int, width: int, size: int, is_bfloat16: bool, rows: Array, new: Array, keys: int,
    number: float, seed: int,
) -> None:  # fmt: skip
    for i in range(len(rows) * part // parts, len(rows) * (part + 1) // parts):
        random = 0
        for column in range(width if new[i] else 0):
            value: Any = number
            if keys:
                random = random >> 32 if column & 1 else philox(seed, read(keys, i, 8), column >> 1, 0)
                value = np.float32(np.int32(random) >> 7 | 1) * np.float32(2.0**-24) * np.float32(number)
            bits = bit_cast(np.float64(value), np.int64) if size == 8 else half.bits_of_float32(value)
            if size == 2:
                bits = half.narrow_bfloat16(bits) if is_bfloat16 else half.narrow_float16(bits)
            write(matrix, rows[i] * width + column, size, bits)


def reset_rows(
    options: tuple[()], matrix: Buffer, rows: Buffer, new: Buffer, keys: Buffer | None, number: float, seed: int
) -> None:
    width, dtype = matrix.shape[1], matrix.dtype
    parts = pool.parts_for(int(np.count_nonzero(new.bits)) * width, CPU_RESET_GRAIN)
    of_matrix = matrix.address, width, dtype.size, dtype is BFLOAT16
    pool.run(_reset, parts, *of_matrix, rows.numbers, new.bits, keys.address if keys else 0, number, seed)
