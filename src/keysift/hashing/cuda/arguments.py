"""Declares the arguments of the hashing kernels. In C++, `T` is the kernel's instance of `Table`."""

from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Scalar
from keysift.hashing.geometry import SKETCH_REGISTERS

RECORD_BYTES: Final = 128
"""The workspace has this much room for the `Tallies`, and again for the `Job`."""
SKETCH_BYTES: Final = 4 * (SKETCH_REGISTERS + 1)


@struct
class Slots(NamedTuple):
    at: Annotated[Pointer, "Stored*"]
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
    bits: Annotated[Scalar | int, "u64"]


NO_VALUES = Source(data=None, index_bits=0, bits=0)


@struct
class Scratch(NamedTuple):
    """Points into a write's workspace. What the write cannot need is null."""

    tallies: Annotated[Pointer, "Tallies*"]
    where: Annotated[Pointer, "i64*"]  # Each position has its slot or its cell here, as each phase says.
    firsts: Annotated[Pointer, "u32*"]  # Each position has a bit.
    ranks: Annotated[Pointer, "u32*"]  # `GridBitRanks` works here.
    seen: Annotated[Pointer, "u32*"]  # Each position has two words, which each phase uses in its own way.
    accepted: Annotated[Pointer, "u8*"]  # Each position has a byte, if the table is fixed.
    links: Annotated[Pointer, "u32*"]  # With rows, a position that loses the lead of its key names the winner here.
    sums: Annotated[Pointer, "f32*"] = None  # 16-bit floats add up here.


@struct
class Bins(NamedTuple):
    """Points to `size` bins of `room` records each. A cursor counts the records that were meant for its bin."""

    records: Annotated[Pointer, "void*"]
    cursors: Annotated[Pointer, "u32*"]
    size: int
    room: int


@struct
class Partition(NamedTuple):
    """Says where `radix_partition` puts the records: first by group, and then by region."""

    job: Annotated[Pointer, "Job*"]
    groups: Bins
    regions: Bins  # Their cursors follow those of the groups.
    shift: int  # A group has two to this power of regions.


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
class DecodeArguments(NamedTuple):
    table: _Table
    ids: Annotated[Pointer, "const typename T::Value*"]
    size: int
    keys: Annotated[Pointer, "typename T::Key*"]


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
class PartitionArguments(NamedTuple):
    batch: _Batch
    values: _Source
    partition: Partition


@struct
class BulkArguments(NamedTuple):
    table: _Table
    batch: _Batch
    scratch: Scratch
    values: _Source
    partition: Partition
    left: Annotated[Pointer, "u8*"]  # Each position has a byte, for the mask of the keys that were left over.
    only_if_empty: int
    ids: Annotated[Pointer, "typename T::Value*"] = None  # An indexer has the outputs of `AssignIdsArguments`.
    is_new: Annotated[Pointer, "u8*"] = None


@struct
class UniqueArguments(NamedTuple):
    batch: _Batch
    seed: Annotated[Scalar, "u64"]
    survey: Annotated[Pointer, "Survey*"]  # It, the `sketch` and the next two start as zeros if there is a sketch.
    repeats: Annotated[Pointer, "u32*"]  # Each position has a bit, which is set if its key came earlier.
    repeated: Annotated[Pointer, "u32*"]  # For `counts`, this bit is set at the first position of a key that repeats.
    links: Annotated[Pointer, "u32*"]  # Such a position counts its repeats. For `inverse`, they name earlier ones.
    ranks: Annotated[Pointer, "u32*"]
    slots: Annotated[Pointer, "u64*"]
    tallies: Annotated[Pointer, "u32*"]  # For `counts`, each slot counts the repeats of its key.
    most_slots: int
    sketch: Annotated[Pointer, "Sketch*"]
    partition: Partition  # It has no regions if the bulk path is ruled out.
    bulk_from: int  # Fewer distinct keys than this are numbered directly.
    keys: Annotated[Pointer, "typename T::Key*"]
    firsts: Annotated[Pointer, "typename T::Value*"]  # This and the next two may be null.
    inverse: Annotated[Pointer, "typename T::Value*"]
    counts: Annotated[Pointer, "typename T::Value*"]
    distinct: Annotated[Pointer, "typename T::Value*"]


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
