"""The types of the public signatures. They recognise an array library by a method, and so need none installed."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

A = TypeVar("A", default=NDArray[Any])
"""A function's results have this array type. An input that is no tensor, JAX or CuPy array leaves the default."""
A_co = TypeVar("A_co", covariant=True, default=Any)
"""A named tuple holds arrays of this type. A bare `TopK` holds any."""


class _Tensor(Protocol[A_co]):
    def contiguous(self) -> A_co: ...


class _JaxArray(Protocol[A_co]):
    def block_until_ready(self) -> A_co: ...


class _CupyArray(Protocol[A_co]):
    def reduced_view(self) -> A_co: ...


class _Column(Protocol):
    def to_numpy(self) -> Any: ...


class _ArrowTable(Protocol):
    def __arrow_c_stream__(self) -> Any: ...


Like: TypeAlias = (
    _Tensor[A] | _JaxArray[A] | _CupyArray[A] | NDArray[Any] | np.generic | Sequence[Any] | _Column | _ArrowTable
)
"""A main input of this type gives results of type `A`. They do not take on its dtype, which indices do not share."""
Integers: TypeAlias = int | Like[Any]
Floats: TypeAlias = float | Like[Any]
Shape: TypeAlias = tuple[int, ...]

Yes: TypeAlias = Literal[True]
No: TypeAlias = Literal[False]
Reduce: TypeAlias = Literal["last", "first", "sum", "min", "max"]
Evict: TypeAlias = Literal["lru", "lfu"]
Logprobs: TypeAlias = Literal["raw", "filtered"]
TopPOver: TypeAlias = Literal["top_k", "top_k_and_min_p", "all"]
