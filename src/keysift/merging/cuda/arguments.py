"""The arguments of the merge kernels."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer


@struct
class Inputs(NamedTuple):
    a: Annotated[Pointer, "const Key*"]
    b: Annotated[Pointer, "const Key*"]
    rows: int
    n: int
    m: int


@struct
class Splits(NamedTuple):
    """Tiles before `first_listed` search for their splits. The others read them from the list."""

    list: Annotated[Pointer, "i64*"]
    first_listed: int
    listed: int


@struct
class MergeArguments(NamedTuple):
    inputs: Annotated[Inputs, "Inputs<Tiling>"]
    splits: Splits
    merged: Annotated[Pointer, "typename Tiling::Key*"] = None
    positions: Annotated[Pointer, "Index*"] = None


@struct
class Leaf(NamedTuple):
    """Values that follow their keys, `entry_bytes` of them for each key."""

    a: Annotated[Pointer, "const char*"] = None
    b: Annotated[Pointer, "const char*"] = None
    merged: Annotated[Pointer, "char*"] = None
    entry_bytes: int = 0


@struct
class LeafArguments(NamedTuple):
    keys: Annotated[MergeArguments, "MergeArguments<Tiling>"]
    window: int
    leaf_count: int
    leaves: Annotated[tuple[Leaf, ...], "Leaf[LEAVES_PER_LAUNCH]"]


@struct
class DisorderArguments(NamedTuple):
    keys: Annotated[Pointer, "const Key*"]
    size: int
    row_length: int
    first: Annotated[Pointer, "u64*"]
