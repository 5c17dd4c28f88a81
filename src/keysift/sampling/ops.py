"""The one operation behind the four sampling calls, and how their arguments reach it.

Inputs: the values, then an array or `None` for each of `PARAMETERS`.
Outputs: tokens or `None`; logprobs, filtered rows or `None`.
Scalars: the stride from row to row, a number for each of `PARAMETERS`, and the default token.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from keysift.backends import Array, Backend, as_integer, backend_of, is_literal, literals
from keysift.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType, to_signed
from keysift.core.operation import Folded, Operation, Spec
from keysift.sampling import rounding
from keysift.sampling.layout import INDEX_BITS

PARAMETERS = ("top_k", "top_p", "temperature", "min_p", "seed", "offset")
MAX_VOCAB = 1 << INDEX_BITS

# A job says what the operation returns.
TOKENS: Final = 0
RAW_LOGPROBS: Final = 1
FILTERED_LOGPROBS: Final = 2
FILTER: Final = 3


class Options(NamedTuple):
    name: str
    """The values are `"probs"` or `"logits"`."""
    job: int
    index_dtype: DType


_OPTIONS = {
    (name, job, dtype.size): Options(name, job, dtype)
    for name in ("probs", "logits")
    for job in (TOKENS, RAW_LOGPROBS, FILTERED_LOGPROBS, FILTER)
    for dtype in (INT32, INT64)
}
"""An eager call looks its options up, which is quicker than building them."""

_SCALARS = (int, float, np.generic, str, type(None))
_OFF = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "min_p": 0.0}
"""What `None` stands for."""
_HUGE = 2**200
"""It is infinite in float32, and still converts to a Python float."""


def _results(options: Options, values: Spec, *parameters: Spec | None) -> list[Spec | None]:
    name, job = options.name, options.job
    if values.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {values.dtype}")
    if not values.shape:
        raise ValueError(f"{name} must have the shape [..., vocab], got a single number")
    batch, vocab = values.shape[:-1], values.shape[-1]
    if vocab > MAX_VOCAB:
        raise ValueError(f"{name} has {vocab} tokens along its last axis, but at most {MAX_VOCAB} are supported")
    for label, parameter in zip(PARAMETERS, parameters, strict=True):
        if parameter and parameter.shape and parameter.shape != batch:
            raise ValueError(
                f"{label} must be a scalar or have the shape {batch}, one for each row of {name} {values.shape}; "
                f"got the shape {parameter.shape}"
            )
    if job == FILTER:
        return [None, Spec(values.shape, FLOAT32)]
    return [Spec(batch, options.index_dtype), None if job == TOKENS else Spec(batch, FLOAT32)]


def _fold(options: Options, values: Spec, *parameters: Spec | None) -> Folded | None:
    """With one seed, a row's stream is its number in its own element. A single row's is 0, as with a seed per row."""
    batch, seed = values.shape[:-1], parameters[PARAMETERS.index("seed")]
    if options.job != FILTER and not (seed and (seed.shape or math.prod(batch) == 1)):
        return None
    return Folded(options, [values.shape, *[parameter and batch for parameter in parameters]])


SAMPLE = Operation(
    "sample", _results, scalars=8, fold=_fold,
    cpu="keysift.sampling.cpu.kernels:sample", cuda="keysift.sampling.cuda.planner:plan_sample",
)  # fmt: skip


def run(
    name: str,
    job: int,
    values: Array,
    top_k: Any,
    top_p: Any,
    temperature: Any,
    min_p: Any,
    seed: Any = 0,
    offset: Any = 0,
    generator: Any = None,
    default: Any = -1,
) -> list[Array]:
    backend = backend_of(values, name)
    if isinstance(values, (list, tuple)):
        values = backend.asarray(values, name, FLOAT64)
    values, stride = backend.as_rows(values, name)
    if backend.dtype(values) is FLOAT64:
        values = backend.detach(values)
        rounded = rounding.round_rows(backend, values, name)
        outputs = run(name, job, rounded, top_k, top_p, temperature, min_p, seed, offset, generator, default)
        if job != FILTER or name != "logits":
            return outputs
        return run(name, job, rounding.where_kept(backend, outputs[1], values), 0, 1.0, temperature, 0.0)
    k_array, top_k = _integers(backend, top_k, "top_k")
    p_array, top_p = _floats(backend, top_p, "top_p")
    temperature_array, temperature = _floats(backend, temperature, "temperature")
    min_p_array, min_p = _floats(backend, min_p, "min_p")
    offset_array, offset = _integers(backend, offset, "offset")
    index_dtype = backend.index_dtype
    if type(default) is not int or default != -1:
        default = as_integer(default, "default")
        if not index_dtype.lowest <= default <= index_dtype.highest:
            raise ValueError(f"default must fit in {index_dtype}, as the tokens do; got {default}")
    if seed is None:
        seed = _fresh_seed(backend, generator)
    elif generator is not None:
        raise ValueError("seed and generator were both given; pass one of them")
    seed_array, seed = _integers(backend, seed, "seed", values)
    return backend.run(
        SAMPLE,
        (values, k_array, p_array, temperature_array, min_p_array, seed_array, offset_array),
        _OPTIONS[name, job, index_dtype.size],
        (stride, top_k, top_p, temperature, min_p, seed, offset, default),
    )


def _fresh_seed(backend: Backend, generator: Any) -> int | Array:
    """The generator's position goes into the seed, so that no `offset` of the caller's can lead back to a used one."""
    seed, position = backend.draw_seed(generator)
    return (seed + position * 0x9E3779B97F4A7C15) % 2**64 if position else seed


def _integers(backend: Backend, value: Any, name: str, rows: Array = None) -> tuple[Array | None, int]:
    """A parameter as an array of 4 or 8-byte integers, or as one number. A seed comes with the `rows` it is for."""
    if isinstance(value, _SCALARS):
        number = _as_word(value, name)
        if backend.compiles_scalars and name != "top_k":  # Or a decode loop would compile once for each step.
            return backend.as_seed(number, name, ()), 0
        return None, number
    if isinstance(value, (list, tuple, range)):
        return backend.asarray(_map_lists(_as_word, value, name), name, backend.index_dtype), 0
    array = backend.asarray(value, name) if rows is None else backend.as_seed(value, name, tuple(rows.shape[:-1]))
    dtype = backend.dtype(array)
    if not dtype.is_integer:
        raise TypeError(f"{name} must hold integers, got {dtype}")
    return array if dtype.size >= 4 else backend.cast(array, INT32), 0


def _as_word(value: Any, name: str) -> int:
    number: int = value if type(value) is int else as_integer(_or_off(value, name), name)
    if -(2**63) <= number < 2**63:
        return number
    if name == "top_k":
        return 0
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} must fit in 64 bits, got {number}")
    return to_signed(number)


def _or_off(value: Any, name: str) -> Any:
    return _OFF.get(name) if value is None else value


def _map_lists(convert: Callable[[Any, str], Any], value: Any, name: str, depth: int = 0) -> Any:
    if isinstance(value, (list, tuple, range)):
        literals.require_shallow(depth, name)
        return [_map_lists(convert, item, name, depth + 1) for item in value]
    return convert(value, name)


def _floats(backend: Backend, value: Any, name: str) -> tuple[Array | None, float]:
    """A parameter as an array of float32 or float64, or as one number."""
    if type(value) is not float:
        value = _map_lists(_or_off, value, name)
        if not isinstance(value, _SCALARS):
            array = backend.asarray(value, name, FLOAT32 if is_literal(value) else None)
            dtype = backend.dtype(array)
            if not dtype.is_number:
                raise TypeError(f"{name} must hold numbers, got {dtype}")
            return array if dtype is FLOAT32 or dtype is FLOAT64 else backend.cast(array, FLOAT32), 0.0
        if isinstance(value, (bool, np.bool_, str)):
            raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
        value = float(max(-_HUGE, min(value, _HUGE))) if type(value) is int else float(value)  # type: ignore[arg-type]
    if value != value:
        raise ValueError(f"{name} must be a number, got NaN")
    return None, value
