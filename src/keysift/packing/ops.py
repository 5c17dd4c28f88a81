"""The operations behind `pack` and `unpack`. An entry's words are its leaves' bytes, joined and padded with zeros."""

from __future__ import annotations

from typing import Any

from keysift.core.dtypes import UINT32, DType
from keysift.core.operation import Operation, Spec, ceil_div

Leaves = tuple[tuple[tuple[int, ...], DType], ...]
"""The shape and dtype of each leaf of one entry, in the order of the words."""


def count_words(leaves: Leaves) -> int:
    return ceil_div(sum(Spec(*leaf).nbytes for leaf in leaves), 4)


def _packed(batch_axes: int, *leaves: Spec) -> list[Spec]:
    words = count_words(tuple((leaf.shape[batch_axes:], leaf.dtype) for leaf in leaves))
    return [Spec((*leaves[0].shape[:batch_axes], words), UINT32)]


def _unpacked(leaves: Leaves, words: Spec) -> list[Spec]:
    if words.shape[-1:] != (count_words(leaves),):
        raise ValueError(f"words must have shape [..., {count_words(leaves)}] to hold `like`, got shape {words.shape}")
    return [Spec((*words.shape[:-1], *shape), dtype) for shape, dtype in leaves]


def _operation(name: str, results: Any) -> Operation:
    cpu, cuda = f"keysift.packing.cpu.words:{name}", f"keysift.packing.cuda.plans:plan_{name}"
    return Operation(name, results, cpu=cpu, cuda=cuda)


PACK = _operation("pack", _packed)
UNPACK = _operation("unpack", _unpacked)
