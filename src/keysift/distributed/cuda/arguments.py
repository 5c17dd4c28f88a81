"""Declares the one argument of the kernels in `partition.cuh`."""

from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Scalar

SHARED_BYTES_PER_RANK: Final = 12


@struct
class PartitionArguments(NamedTuple):
    keys: Annotated[Pointer, "K"]
    mask: Annotated[Pointer, "const u8*"]
    length: int
    ranks: int
    seed: Annotated[Scalar, "u64"]
    seen: Annotated[Pointer, "u32*"]
    seen_entries: int
    cursors: Annotated[Pointer, "u64*"]
    grouped: Annotated[Pointer, "typename K::Word*"]
    positions: Annotated[Pointer, "Position*"]
    counts: Annotated[Pointer, "u64*"]
