"""The one operation behind the four sampling calls, and how their arguments reach it.

Inputs: the values, then an array or `None` for each of `PARAMETERS`.
Outputs: tokens or `None`; logprobs, filtered rows or `None`.
Scalars: the stride from row to row, a number for each of `PARAMETERS`, and the default token.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from keysift.arrays import Array, Place, as_integer, is_literal, literals, place_of
from keysift.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, DType, to_signed
from keysift.core.operation import Operation, Spec
from keysift.sampling import rounding

PARAMETERS = ("top_k", "top_p", "temperature", "min_p", "seed", "offset")
MAX_VOCAB = 1 << 23
TOKENS, RAW_LOGPROBS, FILTERED_LOGPROBS, FILTER = range(4)

Options = tuple[str, int, DType]
"""The name of the values, `"probs"` or `"logits"`; the job; the dtype of a token."""

_SCALARS = (int, float, np.generic, str, type(None))
_OFF = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "min_p": 0.0}
"""What `None` stands for."""
_HUGE = 2**200
"""It is infinite in float32, and still converts to a Python float."""


def _results(options: Options, values: Spec, *parameters: Spec | None) -> list[Spec | None]:
    name, job, index_dtype = options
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
    return [Spec(batch, index_dtype), None if job == TOKENS else Spec(batch, FLOAT32)]


SAMPLE = Operation("sample", _results, cpu="keysift.sampling.cpu:sample", cuda="keysift.sampling.cuda:plan_sample")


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
    place = place_of(values, name)
    if isinstance(values, (list, tuple)):
        values = place.take(values, name, FLOAT64)
    values, stride = place.take_rows(values, name)
    if place.dtype(values) is FLOAT64:
        values = place.detach(values)
        rounded = rounding.round_rows(place, values, name)
        outputs = run(name, job, rounded, top_k, top_p, temperature, min_p, seed, offset, generator, default)
        if job != FILTER or name != "logits":
            return outputs
        return run(name, job, rounding.where_kept(place, outputs[1], values), 0, 1.0, temperature, 0.0)
    k_array, top_k = _integers(place, top_k, "top_k")
    p_array, top_p = _floats(place, top_p, "top_p")
    temperature_array, temperature = _floats(place, temperature, "temperature")
    min_p_array, min_p = _floats(place, min_p, "min_p")
    offset_array, offset = _integers(place, offset, "offset")
    index_dtype = place.index_dtype
    if type(default) is not int or default != -1:
        default = as_integer(default, "default")
        if not index_dtype.lowest <= default <= index_dtype.highest:
            raise ValueError(f"default must fit in {index_dtype}, as the tokens do; got {default}")
    if seed is None:
        seed = _fresh_seed(place, generator)
    elif generator is not None:
        raise ValueError("seed and generator were both given; pass one of them")
    seed_array, seed = _integers(place, seed, "seed", values)
    return place.run(
        SAMPLE,
        (values, k_array, p_array, temperature_array, min_p_array, seed_array, offset_array),
        (name, job, index_dtype),
        (stride, top_k, top_p, temperature, min_p, seed, offset, default),
    )


def _fresh_seed(place: Place, generator: Any) -> int | Array:
    """The generator's position goes into the seed, so that no `offset` of the caller's can lead back to a used one."""
    seed, position = place.draw_seed(generator)
    return (seed + position * 0x9E3779B97F4A7C15) % 2**64 if position else seed


def _integers(place: Place, value: Any, name: str, rows: Array = None) -> tuple[Array | None, int]:
    """A parameter as an array of 4 or 8-byte integers, or as one number. A seed comes with the `rows` it is for."""
    if isinstance(value, _SCALARS):
        number = _as_word(value, name)
        if place.compiles_scalars and name != "top_k":  # Or a decode loop would compile once for each step.
            return place.take_seed(number, name, ()), 0
        return None, number
    if isinstance(value, (list, tuple, range)):
        return place.take(_map_lists(_as_word, value, name), name, place.index_dtype), 0
    array = place.take(value, name) if rows is None else place.take_seed(value, name, tuple(rows.shape[:-1]))
    dtype = place.dtype(array)
    if not dtype.is_integer:
        raise TypeError(f"{name} must hold integers, got {dtype}")
    return array if dtype.size >= 4 else place.cast(array, INT32), 0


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


def _floats(place: Place, value: Any, name: str) -> tuple[Array | None, float]:
    """A parameter as an array of float32 or float64, or as one number."""
    if type(value) is not float:
        value = _map_lists(_or_off, value, name)
        if not isinstance(value, _SCALARS):
            array = place.take(value, name, FLOAT32 if is_literal(value) else None)
            dtype = place.dtype(array)
            if not dtype.is_number:
                raise TypeError(f"{name} must hold numbers, got {dtype}")
            return array if dtype is FLOAT32 or dtype is FLOAT64 else place.cast(array, FLOAT32), 0.0
        if isinstance(value, (bool, np.bool_, str)):
            raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
        value = float(max(-_HUGE, min(value, _HUGE))) if type(value) is int else float(value)  # type: ignore[arg-type]
    if value != value:
        raise ValueError(f"{name} must be a number, got NaN")
    return None, value
