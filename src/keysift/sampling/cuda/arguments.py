"""The sampling kernels' argument, and the sizes that the planner and the kernels must agree on."""

from __future__ import annotations

import enum
from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Word


class Parameter(enum.IntEnum):
    """Numbers the per-row parameters, so that a block can read one in each of its first threads."""

    TOP_K, SEED, OFFSET, TOP_P, TEMPERATURE, MIN_P, REPETITION, FREQUENCY, PRESENCE = range(9)


PARAMETERS: Final = len(Parameter)
SHARED_STORAGE_BYTES: Final = 33168
EDIT_STORAGE_BYTES: Final = 7296
ESTIMATE_STORAGE_BYTES: Final = 39312
BIAS_ENTRY_BYTES: Final = 12
OUTCOME_BYTES: Final = 32


@struct
class Table(NamedTuple):
    """Describes an array as rows, which are single numbers if `width` is 1. An absent array is null."""

    data: Annotated[Pointer, "const void*"] = None
    stride: Word = 0
    rows: int = 0
    width: int = 0
    is_wide: int = False
    """This and the next describe integers of 4 or 8 bytes."""
    is_unsigned: int = False


@struct
class StageArguments(NamedTuple):
    """A plain call leaves all of these out."""

    allowed: Table = Table()
    allowed_rows: Table = Table()
    slots: Table = Table()
    bias_ids: Table = Table()
    bias_values: Table = Table()
    bias_lengths: Table = Table()
    counts: Table = Table()
    prompt: Table = Table()
    drafts: Table = Table()
    row_ptr: Table = Table()
    draft_values: Table = Table()
    slot_count: int = 0
    logit_rows: int = 0
    positions: int = 1
    """Each request has so many rows: one more than its drafts."""
    spilled_biases: Annotated[Pointer, "void*"] = None
    """Has room for each block's biases past `SHARED_BIASES`."""
    outcomes: Annotated[Pointer, "struct Outcome*"] = None
    """The draw tells the later kernels here what became of each row."""


@struct
class SampleArguments(NamedTuple):
    values: Annotated[Pointer, "const void*"]
    arrays: Annotated[tuple[Pointer, ...], "const u32*[PARAMETERS]"]
    """A parameter's array is null where its scalar applies."""
    tokens: Annotated[Pointer, "void*"]
    floats: Annotated[Pointer, "f32*"]
    """Receives a logprob for each row, or the filtered rows."""
    stride: Word
    inner: Word
    """If it is nonzero, rows come in runs of so many, which start `outer_stride` apart."""
    outer_stride: Word
    scalars: Annotated[tuple[Word, ...], "u64[PARAMETERS]"]
    """Each is an integer, or the bits of a float64."""
    default_token: Word
    is_wide: Annotated[int, "u64"]
    """This and the next two have a bit for each parameter. A wide one has 8 bytes, and any other has 4."""
    is_unsigned: Annotated[int, "u64"]
    is_per_row: Annotated[int, "u64"]
    period: int
    """A request's stream of random numbers is its number modulo this, or that number itself if this is 0."""
    reciprocal: Annotated[int, "u64"]
    """This is 2^64 - 1 divided by the period."""
    rows: int
    vocab: int
    token_bytes: int
    batches: int = 0
    lanes: int = 0
    """So many threads share a short row, and each takes `items` tokens."""
    items: int = 0
    stage: StageArguments = StageArguments()


@struct
class ScoreArguments(NamedTuple):
    sample: SampleArguments
    ranks: Annotated[Pointer, "void*"]
    top_tokens: Annotated[Pointer, "void*"]
    top_logprobs: Annotated[Pointer, "f32*"]
    top_count: int
    is_filtered: int


@struct
class TileArguments(NamedTuple):
    sample: SampleArguments
    tiles: int
    bests: Annotated[Pointer, "u64*"]
    """Each of a row's `tiles` leaves the sort key of its best token here,"""
    masses: Annotated[Pointer, "u64*"]
    """and here its mass, if it holds probabilities."""


@struct
class ChainArguments(NamedTuple):
    drafts: Table
    outcomes: Annotated[Pointer, "const struct Outcome*"]
    tokens: Annotated[Pointer, "void*"]
    lengths: Annotated[Pointer, "void*"]
    token_bytes: int
