"""Declares the arguments of the eviction kernels. In C++, `T` is the kernel's instance of `Table`."""

from typing import Annotated, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Scalar
from keysift.hashing.cuda.arguments import Batch, Table


@struct
class VictimQueue(NamedTuple):
    """Points into the array that layout.py describes."""

    header: Annotated[Pointer, "QueueHeader*"]
    usage: Annotated[Pointer, "Usage*"]
    sides: Annotated[tuple[Pointer, Pointer], "Entry*[2]"]  # One is the queue, and the other is spare.
    young: Annotated[Pointer, "Entry*"]
    candidates: Annotated[Pointer, "Entry*"]
    flags: Annotated[Pointer, "u32*"]
    rows: int
    room: int
    min_idle: int


@struct
class EvictArguments(NamedTuple):
    table: Annotated[Table, "T"]
    batch: Annotated[Batch, "typename T::Batch"]
    queue: VictimQueue
    ticks: int
    now_array: Annotated[Pointer, "const typename T::Value*"]  # If this is null, `now` counts.
    now: Scalar
    where: Annotated[Pointer, "i64*"]  # Each position has a row, NONE, or its key's entry of `seen`. It may be `ids`.
    seen: Annotated[Pointer, "u32*"]  # Each position has four words.
    flags: Annotated[Pointer, "u32*"]
    positions: Annotated[Pointer, "u32*"]  # Each new key has that of its first occurrence.
    victims: Annotated[Pointer, "i64*"]  # Each has its row, and later its `Doomed` slot.
    digit_counts: Annotated[Pointer, "u32*"]  # Each thread has one.
    ids: Annotated[Pointer, "typename T::Value*"]
    is_new: Annotated[Pointer, "u8*"]  # This may be null, and so may the next two together.
    evicted_keys: Annotated[Pointer, "typename T::Key*"]
    evicted: Annotated[Pointer, "u8*"]


@struct
class ReadUsageArguments(NamedTuple):
    rows_in_use: Annotated[Pointer, "const i64*"]
    usage: Annotated[Pointer, "const Usage*"]
    ids: Annotated[Pointer, "const Index*"]
    length: int
    last_used: Annotated[Pointer, "Index*"]
    uses: Annotated[Pointer, "Index*"]


@struct
class WriteUsageArguments(NamedTuple):
    header: Annotated[Pointer, "QueueHeader*"]
    usage: Annotated[Pointer, "Usage*"]
    last_used: Annotated[Pointer, "const Index*"]
    uses: Annotated[Pointer, "const Index*"]
    length: int
    clock: Scalar


@struct
class HalveArguments(NamedTuple):
    usage: Annotated[Pointer, "Usage*"]
    rows: int


@struct
class ResetArguments(NamedTuple):
    matrix: Annotated[Pointer, "Number*"]
    width: int
    rows: Annotated[Pointer, "const i64*"]
    is_new: Annotated[Pointer, "const u8*"]
    keys: Annotated[Pointer, "const u64*"]  # This may be null.
    length: int
    number: Annotated[Scalar, "f64"]
    seed: Annotated[Scalar, "u64"]
