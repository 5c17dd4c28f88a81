"""The arguments of the packing kernels."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer


@struct
class Leaf(NamedTuple):
    array: Annotated[Pointer, "u8*"] = None
    """The padding is a leaf without an array."""
    elements: int = 0
    """An entry has this many."""
    element_bytes: int = 0
    offset: int = 0
    infinity: Annotated[int, "u64"] = 0
    """These are the bits of `+inf`, or 0 if the dtype has none."""
    is_bool: int = 0


@struct
class PackArguments(NamedTuple):
    words: Annotated[Pointer, "u8*"]
    entries: int
    entry_bytes: int
    tile: int
    """A block takes this many entries."""
    leaf_count: int
    leaves: Annotated[tuple[Leaf, ...], "Leaf[LEAVES_PER_LAUNCH]"]
