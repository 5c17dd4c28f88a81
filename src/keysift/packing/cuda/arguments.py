"""The arguments of the packing kernels."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer


@struct
class Leaf(NamedTuple):
    array: Annotated[Pointer, "u8*"] = None
    elements: int = 0
    """An entry has this many."""
    element_shift: int = 0
    """An element has two to this power of bytes."""
    offset: int = 0
    infinity: Annotated[int, "u64"] = 0
    """These are the bits of `+inf`, or 0 if the dtype has none."""
    is_bool: int = 0


@struct
class PackArguments(NamedTuple):
    words: Annotated[Pointer, "u32*"]
    size: int
    entry_bytes: int
    tile: int
    """A block takes this many words."""
    keeps_words: int
    """Unless this is zero, the words already hold leaves."""
    leaf_count: int
    leaves: Annotated[tuple[Leaf, ...], "Leaf[LEAVES_PER_LAUNCH]"]
