"""The arguments of the top-k kernels. A task is one head of one row."""

from __future__ import annotations

import enum
from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import DeviceArray, Pointer, Word
from keysift.selection.tuning import GRID_THREADS

OCTET: Final = 8  # A lane loads this many aligned scores at once.
COUNTER_BYTES: Final = 64
CDF_ROW_BYTES: Final = 24
GRID_SCRATCH_BYTES_PER_BLOCK: Final = 32
GRID_HISTOGRAM_COUNTS: Final = 12 * GRID_THREADS


class NumberType(enum.IntEnum):
    I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 = range(12)


@struct
class Numbers(NamedTuple):
    address: Annotated[Pointer, "const void*"] = None
    type: NumberType = NumberType.I8


def numbers(array: DeviceArray | None) -> Numbers:
    return Numbers(array, NumberType[array.dtype.cuda.upper()]) if array else Numbers()


@struct
class RowWord(NamedTuple):
    array: Numbers = Numbers()
    step: bool = False  # It says whether the array has a word for each row.
    number: Word = 0  # It serves if there is no array.


@struct
class Randomness(NamedTuple):
    seed: RowWord = RowWord()
    offset: RowWord = RowWord()


@struct
class Graphs(NamedTuple):
    """Each graph of a joined batch has this many rows, scores, and numbers of its own in `row_ptr`."""

    rows: int = 0
    edges: int = 0
    bounds: int = 0


@struct
class Job(NamedTuple):
    scores: Annotated[Pointer, "const void*"]  # They lie row after row, except in groups with several heads.
    indices: Annotated[Pointer, "void*"]
    tasks: int
    edges: int  # No score lies past these.
    k: int  # In a top-k it is at most the longest row's length.
    width: int  # A row has this many results, padding included.
    row_ptr: Numbers
    rows: Numbers  # They are absent if all rows are wanted.
    stored_rows: int
    values: Annotated[Pointer, "void*"] = None  # This may be the mask, which starts as all false.
    heads: int = 1
    length: int = 0  # Equal rows have this length. Of other rows, one warp may take those up to this length.
    stride: int = 0  # Equal rows start this many scores apart,
    lengths: Numbers = Numbers()  # and these may end them early.
    row_k: Numbers = Numbers()  # They are absent if all rows keep `k`.
    origin: Annotated[Pointer, "const void*"] = None  # For groups, it holds each score's place in the caller's array.
    graphs: Graphs = Graphs()
    random: Randomness = Randomness()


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
    workload: int = 0  # All tasks have about this many scores.


@struct
class Network(NamedTuple):
    k: int = 0  # `network_rows` keeps this many keys of a row. With 0 it does not run.
    longest: int = 0
    lane_shift: int = 0  # A row has 2^lane_shift lanes.
    tiles: Annotated[Pointer, "NetworkTile*"] = None


@struct
class Spill(NamedTuple):
    """Winners that are too many for a block to sort wait here for another sort, in `width` entries for each row."""

    keys: Annotated[Pointer, "KeyOf<V>*"] = None  # The merge sort takes these,
    scores: Annotated[Pointer, "typename V::Score*"] = None  # and the radix sort these.
    positions: Annotated[Pointer, "PositionOf<V>*"] = None
    counts: Annotated[Pointer, "i64*"] = None  # They start as zeros.
    width: int = 0
    handover: Annotated[Pointer, "SortItem<V>*"] = None  # Fewer winners pass through here from a grid to one block.


@struct
class TopKArguments(NamedTuple):
    job: Job
    lists: Annotated[WorkLists, "WorkLists<V>"] = WorkLists()
    network: Network = Network()
    spill: Annotated[Spill, "Spill<V>"] = Spill()
    grid_scratch: Annotated[Pointer, "TwoValues<u64>*"] = None
    grid_histogram: Annotated[Pointer, "Pack<PositionOf<V>, 4>*"] = None


@struct
class WinnersPass(NamedTuple):
    job: Job
    scores: Annotated[Pointer, "const Score*"]  # Null stands for the rows themselves.
    positions: Annotated[Pointer, "const Position*"]
    new_scores: Annotated[Pointer, "Score*"]  # Null stands for the results.
    new_positions: Annotated[Pointer, "Position*"]
    width: int  # Each row has this many entries in those four arrays.
    spilled: Annotated[Pointer, "const i64*"]  # It counts each row's entries, and is null if rows are sorted whole.
    counts: Annotated[Pointer, "Position*"]
    totals: Annotated[Pointer, "Position*"]
    tiles: int
    shift: int


@struct
class StreamArguments(NamedTuple):
    job: Job
    capacity: int  # A block holds this many candidates,
    ring_bytes: int  # after these bytes, which hold its tiles and in the end a copy of the candidates.


@struct
class FloydArguments(NamedTuple):
    """Each array has `k` entries for each row."""

    job: Job
    draws: Annotated[Pointer, "Word*"] = None
    sorted: Annotated[Pointer, "Word*"] = None
    steps: Annotated[Pointer, "Word*"] = None  # They tell which step made each of the sorted draws.
    repeats: Annotated[Pointer, "bool*"] = None
    sorted_lengths: Annotated[Pointer, "i64*"] = None  # A row has one, which is 0 if the row is taken whole.


@struct
class CdfArguments(NamedTuple):
    """Each piece of a long row has an owner, a total and the sums of its chunks."""

    job: Job
    warp_rows: int  # A warp of `weighted_rows` takes this many.
    counters: Annotated[Pointer, "CdfCounters*"] = None  # They start as zeros.
    long_rows: Annotated[Pointer, "CdfRow*"] = None
    piece_owners: Annotated[Pointer, "u64*"] = None
    totals: Annotated[Pointer, "u64*"] = None
    sums: Annotated[Pointer, "u64*"] = None
    piece_room: int = 0  # Only rows that overlap or repeat, or a few wanted ones that are very long, can exhaust it.


@struct
class FindRowsArguments(NamedTuple):
    sorted_ids: Annotated[Pointer, "const Position*"]
    row_ptr: Annotated[Pointer, "Position*"]
    edges: int
    groups: int
