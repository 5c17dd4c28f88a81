"""What differs between NumPy, PyTorch and JAX. Knows no family of operations."""

from keysift.backends.base import Array, Backend
from keysift.backends.checks import as_count, as_flag, as_integer, as_mask, as_shape, require_numbers, wants_check
from keysift.backends.literals import is_empty_list, is_literal, is_number, scalar_bits
from keysift.backends.registry import as_dtype, backend_of, backend_on

__all__ = [
    "Array",
    "Backend",
    "as_count",
    "as_dtype",
    "as_flag",
    "as_integer",
    "as_mask",
    "as_shape",
    "backend_of",
    "backend_on",
    "is_empty_list",
    "is_literal",
    "is_number",
    "require_numbers",
    "scalar_bits",
    "wants_check",
]
