"""The arguments of the top-k kernels. A task is one head of one row."""

from __future__ import annotations

import enum
from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer
from keysift.selection.tuning import GRID_THREADS

OCTET: Final = 8  # A lane loads this many aligned scores at once.
COUNTER_BYTES: Final = 56
GRID_SCRATCH_BYTES_PER_BLOCK: Final = 32
GRID_HISTOGRAM_COUNTS: Final = 12 * GRID_THREADS


class NumberType(enum.IntEnum):
    I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 = range(12)


@struct
class Job(NamedTuple):
    row_ptr: Annotated[Pointer, "const void*"]
    scores: Annotated[Pointer, "const void*"]  # They lie row after row, except in groups with several heads.
    row_k: Annotated[Pointer, "const void*"]  # It is null if all rows keep `k`.
    origin: Annotated[Pointer, "const void*"]  # For groups, it holds each score's position in the caller's array.
    values: Annotated[Pointer, "void*"]  # This may be the mask, which starts as all false.
    indices: Annotated[Pointer, "void*"]
    tasks: int
    edges: int
    heads: int
    length: int  # Equal rows have this length. Of other rows, one warp may take those up to this length.
    k: int  # It is at most the longest row's length.
    width: int  # A row has this many results, padding included.
    row_ptr_type: NumberType
    row_k_type: NumberType


@struct
class WorkLists(NamedTuple):
    """`short_rows` leaves these to later kernels. Their order varies, and affects no result."""

    counters: Annotated[Pointer, "Counters*"] = None  # They start as zeros.
    middle: Annotated[Pointer, "PositionOf<V>*"] = None  # Light rows fill it from the front, heavy ones from the back.
    long_rows: Annotated[Pointer, "LongRow<V>*"] = None  # Giant rows fill it from the back.
    piece_owners: Annotated[Pointer, "PositionOf<V>*"] = None
    maxima: Annotated[Pointer, "KeyOf<V>*"] = None
    best_chunks: Annotated[Pointer, "u32*"] = None
    piece_room: int = 0  # Only overlapping rows can exhaust it, and they then go without chunk maxima.
    row_pieces: int = 0  # Equal rows need no lists: all are long, and each has this many pieces.
    has_grid: bool = False  # It says whether `giant_rows` will run.


@struct
class Spill(NamedTuple):
    """Winners that are too many for a block to sort wait here for the merge sort, in `width` entries for each row."""

    keys: Annotated[Pointer, "KeyOf<V>*"] = None
    positions: Annotated[Pointer, "PositionOf<V>*"] = None
    counts: Annotated[Pointer, "i64*"] = None  # They start as zeros.
    width: int = 0
    handover: Annotated[Pointer, "SortItem<V>*"] = None  # Fewer winners pass through here from a grid to one block.


@struct
class TopKArguments(NamedTuple):
    job: Job
    lists: Annotated[WorkLists, "WorkLists<V>"] = WorkLists()
    spill: Annotated[Spill, "Spill<V>"] = Spill()
    grid_scratch: Annotated[Pointer, "TwoValues<u64>*"] = None
    grid_histogram: Annotated[Pointer, "Pack<PositionOf<V>, 4>*"] = None


@struct
class FindRowsArguments(NamedTuple):
    sorted_ids: Annotated[Pointer, "const Position*"]
    row_ptr: Annotated[Pointer, "Position*"]
    edges: int
    groups: int
