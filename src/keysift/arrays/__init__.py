"""What differs between NumPy, PyTorch and JAX. Knows no family of operations."""

from keysift.arrays.checks import as_count, as_flag, as_integer, as_shape, require_numbers, take_mask, wants_check
from keysift.arrays.literals import is_empty_list, is_literal, is_number, scalar_bits
from keysift.arrays.locate import as_dtype, place_of, place_on
from keysift.arrays.place import Array, Place

__all__ = [
    "Array",
    "Place",
    "as_count",
    "as_dtype",
    "as_flag",
    "as_integer",
    "as_shape",
    "is_empty_list",
    "is_literal",
    "is_number",
    "place_of",
    "place_on",
    "require_numbers",
    "scalar_bits",
    "take_mask",
    "wants_check",
]
