"""The sampling kernel's argument, and the sizes that the planner and the kernel must agree on."""

from __future__ import annotations

import enum
from typing import Annotated, Final, NamedTuple

from keysift.cuda.headers import struct
from keysift.cuda.plan import Pointer, Scalar


class Parameter(enum.IntEnum):
    """Numbers the per-row parameters, so that a block can read one in each of its first threads."""

    TOP_K, TOP_P, TEMPERATURE, MIN_P, SEED, OFFSET = range(6)


PARAMETERS: Final = len(Parameter)
SHARED_STORAGE_BYTES: Final = 33152


@struct
class SampleArguments(NamedTuple):
    values: Annotated[Pointer, "const void*"]
    arrays: Annotated[tuple[Pointer, ...], "const u32*[PARAMETERS]"]
    """A parameter's array is null where its scalar applies."""
    tokens: Annotated[Pointer, "void*"]
    floats: Annotated[Pointer, "f32*"]
    """Receives a logprob for each row, or the filtered rows."""
    stride: Scalar
    scalars: Annotated[tuple[Scalar, ...], "u64[PARAMETERS]"]
    """Each is an integer, or the bits of a float64."""
    default_token: Scalar
    is_wide: Annotated[int, "u64"]
    """This and the next two have a bit for each parameter. A wide one has 8 bytes, and any other has 4."""
    is_unsigned: Annotated[int, "u64"]
    is_per_row: Annotated[int, "u64"]
    rows: int
    vocab: int
    batches: int
    token_bytes: int
