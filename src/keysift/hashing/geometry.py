"""The layout of a table, on every device.

A table is one array: a header, the slots, and as needed marks, keys and values. All zeros but the seed is an empty one.

A **slot** is a 64-bit tag and a 64-bit payload; two make a bucket, which is one 32-byte read. The **tag** is the key
through a seeded bijection; for a key of more than 8 bytes it is a hash, and the key itself is compared too. Its top
bits choose a **region** of 1,024 slots and its low bits a bucket there. Probing is linear (a frozen table on a GPU has
its own order) and wraps within the region. So regions can be built apart: by a block in shared memory, or by a CPU
thread without atomics.

| table | payload | beside the slots |
|---|---|---|
| scalar values of up to 4 bytes | value and mark | |
| scalar values of 8 bytes | value | a mark for each slot |
| vector values, wide keys, indexers | row | a key, a value and a mark for each row; rows have no gaps |

With 16 regions or more, the region implies a tag's top 4 bits. A bucket uses those 2 × 4 bits as a **filter** of the
tags that found it full, so that nearly every miss ends after one read. A free slot is zero, so the 16 tags whose other
60 bits are zero each have a **spare** bucket, after the regions.

A **mark** is 32 bits through which the duplicates of a key meet during a write.

A **compact** slot is half as large: a 32-bit tag and a value of up to 4 bytes, four to a bucket, with no filter and no
mark. Such a table has at least 4 regions, which imply a tag's top 2 bits, so those bits can hold the slot's state.
"""

from __future__ import annotations

import functools
import math
from typing import Final, NamedTuple

from keysift.core.dtypes import DType
from keysift.core.operation import Layout, ceil_div

REGION: Final = 1024
SLOT_BYTES: Final = 16
SPARE_SLOTS: Final = 32
LOW_TAG_BITS: Final = (1 << 60) - 1
COMPACT_TAG_BITS: Final = (1 << 31) - 1
COMPACT_REGIONS: Final = 4
ROW_BITS: Final = (1 << 48) - 1
MULTIPLIER: Final = 0xD6E8FEB86659FD93
INVERSE_MULTIPLIER: Final = pow(MULTIPLIER, -1, 2**64)
HEADER_BYTES: Final = 256
COUNT: Final = 0
"""The header begins with three 64-bit words: the count, the seed, and whether the table has overflowed."""
SEED: Final = 1
OVERFLOWED: Final = 2
SKETCH_REGISTERS: Final = 4096
"""A growing table is sized by a HyperLogLog sketch of the keys that it lacks, and can take a quarter more than its
capacity: 12 standard errors. Only a sample of the keys is looked up, of which that quarter holds over a thousand."""
SKETCH_ALPHA: Final = 0.7213
SKETCH_MARGIN: Final = 64
"""This is added to an estimate, to cover the error of a small one."""
SAMPLED_ENTRIES: Final = 8192
"""The sample halves with each doubling of the count from here on, up to `MAX_SAMPLE_BITS` times."""
MAX_SAMPLE_BITS: Final = 19


class Schema(NamedTuple):
    """Says what a table stores. An indexer has no `value_shape`, and the dtype of its ids for `value`."""

    key: DType
    key_shape: tuple[int, ...]
    value: DType
    value_shape: tuple[int, ...] | None
    may_be_compact: bool = False

    @property
    def key_width(self) -> int:
        return math.prod(self.key_shape)

    @property
    def key_units(self) -> tuple[int, int]:
        """Returns the size of the widest words that a key can be copied in, and how many it has."""
        nbytes = self.key_width * self.key.size
        return math.gcd(nbytes, 8), nbytes // math.gcd(nbytes, 8)

    @property
    def value_width(self) -> int:
        return 0 if self.value_shape is None else math.prod(self.value_shape)

    @property
    def wide(self) -> bool:
        return self.key_width * self.key.size > 8

    @property
    def in_rows(self) -> bool:
        return self.wide or self.value_width != 1

    @property
    def packed(self) -> bool:
        return not self.in_rows and self.value.size <= 4

    @property
    def compact(self) -> bool:
        """Keys of one or two bytes are too few to gain from it."""
        return self.may_be_compact and self.packed and 2 < self.key_width * self.key.size <= 4

    @property
    def slot_bytes(self) -> int:
        return SLOT_BYTES // 2 if self.compact else SLOT_BYTES

    @property
    def payload_bits(self) -> int:
        """These bits of a payload are not part of a mark."""
        return ROW_BITS if self.in_rows else (1 << 8 * self.value.size) - 1


class Offsets(NamedTuple):
    """Says where the parts of a table begin, in bytes."""

    slots: int
    marks: int
    keys: int
    values: int
    end: int


class Geometry(NamedTuple):
    schema: Schema
    slots: int
    """This is a power of two or a number of whole regions. It leaves out the spare slots."""
    rows: int
    """The table may hold at most this many entries."""
    fixed: bool = False
    """Writes to a fixed table turn away what exceeds `rows`. For any other, their caller makes room first."""
    frozen: bool = False

    @property
    def regions(self) -> int:
        return max(1, self.slots // REGION)

    @property
    def last_in_region(self) -> int:
        return min(self.slots, REGION) - 1

    @property
    def tag_bits(self) -> int:
        """A slot stores these bits of its tag. The mask is signed."""
        return COMPACT_TAG_BITS if self.schema.compact else LOW_TAG_BITS if self.regions >= 16 else -1

    @property
    def capacity(self) -> int:
        """The slots are half full at this many entries."""
        return self.slots // 2

    @property
    def offsets(self) -> Offsets:
        return _offsets(self)


@functools.lru_cache(maxsize=1024)
def _offsets(geometry: Geometry) -> Offsets:
    schema, layout = geometry.schema, Layout()
    rows = max(1, geometry.rows) if schema.in_rows else 0
    needs_marks = schema.value_width and not (schema.packed or geometry.frozen)
    layout.add(HEADER_BYTES)
    return Offsets(
        layout.add((geometry.slots + SPARE_SLOTS) * schema.slot_bytes),
        layout.add(4 * (rows or geometry.slots + SPARE_SLOTS) if needs_marks else 0),
        layout.add(rows * schema.key_width * schema.key.size),
        layout.add(rows * schema.value_width * schema.value.size),
        layout.nbytes,
    )


def for_writing(schema: Schema, capacity: int, fixed: bool) -> Geometry:
    """Returns a geometry that is half full at `capacity`."""
    slots = _whole_slots(schema, 2 * capacity)
    return Geometry(schema, slots, capacity if fixed else slots // 8 * 5, fixed)


def for_reading(schema: Schema, count: int) -> Geometry:
    """Rounds down to whole regions where that leaves them at most 5/8 full, so slots take under 32 bytes an entry."""
    regions = (2 * count - 128) // REGION
    slots = regions * REGION if regions >= 5 else _whole_slots(schema, 2 * count)
    return Geometry(schema, slots, count, frozen=True)


def _whole_slots(schema: Schema, wanted: int) -> int:
    wanted = max(wanted, COMPACT_REGIONS * REGION if schema.compact else 16)
    return ceil_div(wanted, REGION) * REGION if wanted > REGION else 1 << (wanted - 1).bit_length()
