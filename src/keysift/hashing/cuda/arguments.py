"""Declares the arguments of the hashing kernels. In C++, `T` is the kernel's instance of `Table`."""

from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Scalar
from keysift.hashing.geometry import SKETCH_REGISTERS

RECORD_BYTES: Final = 64
"""The workspace has this much room for the `Tallies`, and again for the `Job`."""
SKETCH_BYTES: Final = 4 * (SKETCH_REGISTERS + 1)


@struct
class Slots(NamedTuple):
    at: Annotated[Pointer, "Slot*"]
    size: int  # The spare slots follow these.
    regions: Annotated[int, "u64"]
    last_in_region: Annotated[int, "u64"]
    tag_bits: Annotated[int, "u64"]  # A slot stores these bits of its tag. Any others are its half of the filter.


@struct
class Table(NamedTuple):
    header: Annotated[Pointer, "Header*"]
    slots: Slots
    marks: Annotated[Pointer, "u32*"]
    keys: Annotated[Pointer, "Key*"]
    values: Annotated[Pointer, "Value*"]
    rows: int


@struct
class Batch(NamedTuple):
    keys: Annotated[Pointer, "const Key*"]
    mask: Annotated[Pointer, "const u8*"]
    size: int


@struct
class Source(NamedTuple):
    """Stands for an array or for one number, which is `data[0]` if `index_bits` is zero, or `bits` without `data`."""

    data: Annotated[Pointer, "const T*"]
    index_bits: int
    bits: Annotated[Scalar, "u64"]


@struct
class Scratch(NamedTuple):
    """Points into a write's workspace. What the write cannot need is null."""

    tallies: Annotated[Pointer, "Tallies*"]
    where: Annotated[Pointer, "i64*"]  # Each position has its slot or its cell here, as each phase says.
    firsts: Annotated[Pointer, "u32*"]  # Each position has a bit.
    ranks: Annotated[Pointer, "u32*"]  # `GridBitRanks` works here.
    seen: Annotated[Pointer, "u32*"]  # Each position has two words, if the table is fixed.
    accepted: Annotated[Pointer, "u8*"]  # Each position has a byte, if the table is fixed.


@struct
class Bins(NamedTuple):
    """Points to `size` bins of `room` records each. A cursor counts the records that were meant for its bin."""

    records: Annotated[Pointer, "Slot*"]
    cursors: Annotated[Pointer, "u32*"]
    size: int
    room: int


_Table = Annotated[Table, "T"]
_Batch = Annotated[Batch, "typename T::Batch"]
_Source = Annotated[Source, "Source<typename T::Value>"]


@struct
class LookupArguments(NamedTuple):
    table: _Table
    batch: _Batch
    missing: _Source
    missing_per_key: int  # If this is zero, one default serves all keys.
    values: Annotated[Pointer, "typename T::Value*"]  # Either output may be null.
    found: Annotated[Pointer, "u8*"]


@struct
class AssignIdsArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    ids: Annotated[Pointer, "typename T::Value*"]  # This may be `scratch.where`.
    is_new: Annotated[Pointer, "u8*"]  # This may be null.


@struct
class InsertArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    values: _Source
    won: Annotated[Pointer, "u8*"]  # This may be null.


@struct
class BulkArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    values: _Source
    job: Annotated[Pointer, "Job*"]
    groups: Bins
    regions: Bins
    bins: int  # This counts groups and regions, whose cursors are one array.
    shift: int  # A group has two to this power of regions.
    fits_in_cache: int


@struct
class BuildArguments(NamedTuple):
    table: _Table
    job: Annotated[Pointer, "Job*"]
    regions: Bins


@struct
class FoldArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    values: _Source
    positions: Annotated[Pointer, "const u32*"]


@struct
class EraseArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    holes: Annotated[Pointer, "i64*"]


@struct
class EstimateArguments(NamedTuple):
    table: _Table
    batch: _Batch
    sketch: Annotated[Pointer, "Sketch*"]  # It starts as zeros.
    entries: Annotated[Pointer, "Index*"]


@struct
class SeedArguments(NamedTuple):
    header: Annotated[Pointer, "Header*"]
    seed: Scalar


@struct
class RehashArguments(NamedTuple):
    old_header: Annotated[Pointer, "const Header*"]
    old_slots: Slots
    header: Annotated[Pointer, "Header*"]
    slots: Slots
    kept: int


@struct
class ListArguments(NamedTuple):
    table: _Table
    listed: Annotated[Pointer, "u64*"]  # It starts as zero.
    sort_keys: Annotated[Pointer, "SortKey*"]
    keys: Annotated[Pointer, "typename T::Key*"]
    length: int
