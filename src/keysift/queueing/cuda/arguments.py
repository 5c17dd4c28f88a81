"""The arguments of the queue's kernels."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from keysift.cuda.grid_sort import GridSort
from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Word


@struct
class Queue(NamedTuple):
    header: Annotated[Pointer, "Header*"]
    sort_keys: Annotated[Pointer, "SortKey*"]
    slots: Annotated[Pointer, "u32*"]
    free: Annotated[Pointer, "u32*"]
    records: Annotated[Pointer, "u8*"]
    record_bytes: int
    capacity: int
    largest: int
    levels: int
    starts: Annotated[tuple[int, ...], "i64[MAX_LEVELS + 1]"]


@struct
class Fields(NamedTuple):
    """Gives the caller's array, the bytes of a row, and their offset in a record, for the keys and then each leaf."""

    arrays: Annotated[tuple[Pointer, ...], "u8*[FIELDS]"]
    bytes: Annotated[tuple[int, ...], "i64[FIELDS]"]
    offsets: Annotated[tuple[int, ...], "i64[FIELDS]"]


@struct
class PushArguments(NamedTuple):
    queue: Annotated[Queue, "Queue<SortKey>"]
    mask: Annotated[Pointer, "const u8*"]
    n: int
    chunk: int
    tiles: Annotated[Pointer, "Tiles<SortKey>*"]
    dropped: Annotated[Pointer, "u32*"]
    fields: Annotated[Fields, "Fields<FIELDS>"]


@struct
class PopArguments(NamedTuple):
    queue: Annotated[Queue, "Queue<SortKeyOf<T>>"]
    valid: Annotated[Pointer, "u8*"]
    n: int
    remove: int
    padding: Annotated[int, "u64"]
    limit_array: Annotated[Pointer, "const Bits<NumberOf<T>>*"]
    has_limit: int
    limit: Annotated[Word, "u64"]
    fields: Annotated[Fields, "Fields<FIELDS>"]


@struct
class LongPushArguments(NamedTuple):
    queue: Annotated[Queue, "Queue<SortKey>"]
    mask: Annotated[Pointer, "const u8*"]
    n: int
    most_listed: int
    """A radix select shortens a longer list than this before it is sorted."""
    sort: Annotated[GridSort, "GridSort<SortKey>"]
    scratch: Annotated[Pointer, "LongPushScratch*"]
    spare_keys: Annotated[Pointer, "SortKey*"]
    spare_slots: Annotated[Pointer, "u32*"]
    spare_length: int
    fields: Annotated[Fields, "Fields<FIELDS>"]


@struct
class DrainArguments(NamedTuple):
    request: Annotated[PopArguments, "PopArguments<T, FIELDS>"]
    barrier: Annotated[Pointer, "u32*"]
    """Peeks may run side by side, so this is not the header's."""
    spare_keys: Annotated[Pointer, "SortKeyOf<T>*"]
    spare_slots: Annotated[Pointer, "u32*"]
