"""Packs and unpacks on the CPU, where NumPy copies each leaf to or from a strided view of the words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.core.dtypes import BOOL, DType
from keysift.core.operation import Buffer
from keysift.packing.ops import Leaves


def _views(words: Buffer, leaves: tuple[Buffer, ...]) -> Iterator[tuple[NDArray[Any], NDArray[Any], DType]]:
    """Yields each leaf's bits as `[entries, elements]`, their place in the words, and the leaf's dtype."""
    entries, offset = math.prod(words.shape[:-1]), 0
    for leaf in leaves:
        if leaf.size:
            bits = leaf.bits.reshape(entries, -1)
            strides = 4 * words.shape[-1], bits.itemsize
            yield bits, np.ndarray(bits.shape, bits.dtype, words.bits, offset, strides), leaf.dtype
            offset += bits[0].nbytes


def pack(batch_axes: int, *buffers: Buffer) -> None:
    words = buffers[-1]
    if words.size:
        words.bits.reshape(-1, words.shape[-1])[:, -1] = 0
    for bits, place, dtype in _views(words, buffers[:-1]):
        place[...] = bits != 0 if dtype is BOOL else bits
        if dtype.is_float:
            place[bits == dtype.sign_bit] = 0
            place[bits & (dtype.sign_bit - 1) > dtype.infinity_bits] = dtype.infinity_bits | dtype.infinity_bits >> 1


def unpack(options: Leaves, words: Buffer, *leaves: Buffer) -> None:
    for bits, place, dtype in _views(words, leaves):
        bits[...] = place != 0 if dtype is BOOL else place
