"""What differs between array libraries. Nothing here knows a family of operations or a container."""

from keysift.backends import cupy, jax, numpy, torch  # noqa: F401 (Each registers its library.)
from keysift.backends.base import Array, Backend
from keysift.backends.checks import as_count, as_flag, as_integer, as_mask, as_shape, require_numbers, wants_check
from keysift.backends.literals import is_empty_list, is_literal, is_number, scalar_bits
from keysift.backends.registry import as_dtype, backend_of, backend_on
from keysift.backends.torch import trace_method
from keysift.backends.torch.hooks import is_compiling, untraced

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
    "is_compiling",
    "is_empty_list",
    "is_literal",
    "is_number",
    "require_numbers",
    "scalar_bits",
    "trace_method",
    "untraced",
    "wants_check",
]
