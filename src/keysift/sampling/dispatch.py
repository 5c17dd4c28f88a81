"""How the arguments of every sampling call reach an operation."""

from __future__ import annotations

from typing import Any

from keysift.backends import Array, as_integer, backend_of
from keysift.backends.seeds import take_offset, take_seed
from keysift.core.dtypes import FLOAT32, FLOAT64, INT32, INT64
from keysift.sampling import rounding
from keysift.sampling.ops import SAMPLE, STAGE
from keysift.sampling.options import (
    ANY_FILTER,
    FILTER,
    NO_FILTER,
    ONLY_TOP_P,
    OVER_ALL,
    OVER_TOP_K,
    OVER_TOP_K_AND_MIN_P,
    SORTED_TOP_K,
    Inputs,
    Options,
    Scalars,
)
from keysift.sampling.parameters import floats, rows_in_place, spread, take_top_k, widened
from keysift.sampling.stage import Stage, convert
from keysift.sampling.tuning import MAX_SORTED_K

_OVERS = {"top_k": OVER_TOP_K, "top_k_and_min_p": OVER_TOP_K_AND_MIN_P, "all": OVER_ALL}
_OPTIONS = {
    (name, job, dtype.size, over, filters): Options(name, job, dtype, code if filters >= ANY_FILTER else 0, filters)
    for name in ("probs", "logits")
    for job in range(FILTER + 1)
    for dtype in (INT32, INT64)
    for over, code in _OVERS.items()
    for filters in (NO_FILTER, ONLY_TOP_P, ANY_FILTER, SORTED_TOP_K)
}
"""An eager call looks its options up, which is quicker than building them."""


def run(
    name: str, job: int, values: Array, top_k: Any, top_p: Any, temperature: Any, min_p: Any, over: Any,
    stage: Stage | None = None, seed: Any = 0, offset: Any = 0, generator: Any = None, default: Any = -1, **more: Any,
) -> list[Array]:  # fmt: skip
    """Returns the `Outputs`. `more` are further `Options`, which only a call with a stage has."""
    backend = backend_of(values, name)
    if backend.is_ready(values) and (shape := values.shape):
        stride, inner, outer_stride = shape[-1], 0, 0
    else:
        values, stride, inner, outer_stride = rows_in_place(backend, values, name)
    if backend.dtype(values) is FLOAT64:
        values = backend.detach(values)
        is_edited = stage is not None and (stage.bias is not None or stage.penalties is not None)
        rounded = backend.cast(values, FLOAT32) if is_edited else rounding.round_rows(backend, values, name)
        outputs = run(
            name, job, rounded, top_k, top_p, temperature, min_p, over, stage, seed, offset, generator, default, **more
        )
        if job != FILTER or name != "logits" or is_edited:
            return outputs
        kept = rounding.where_kept(backend, outputs[1], values)
        return run(name, job, kept, 0, 1.0, temperature, 0.0, over, stage and Stage(slots=stage.slots))
    if type(over) is not str or over not in _OVERS:
        raise ValueError(f'top_p_over must be "top_k", "top_k_and_min_p" or "all", got {over!r}')
    are_numbers = type(top_k) is int and type(top_p) is type(temperature) is type(min_p) is float
    if are_numbers and 0 <= top_k < 2**63 and top_p + temperature + min_p >= 0:  # A NaN fails this test.
        k_array = p_array = temperature_array = min_p_array = None
    else:
        k_array, top_k = take_top_k(backend, top_k)
        p_array, top_p = floats(backend, top_p, "top_p")
        temperature_array, temperature = floats(backend, temperature, "temperature")
        min_p_array, min_p = floats(backend, min_p, "min_p")
    offset_array, offset = take_offset(backend, offset)
    if offset_array is not None:
        offset_array = widened(backend, offset_array, "offset")
    index_dtype = backend.index_dtype
    if type(default) is not int or default != -1:
        default = as_integer(default, "default")
        if not index_dtype.lowest <= default <= index_dtype.highest:
            raise ValueError(f"default must fit in {index_dtype}, as the tokens do; got {default}")
    if seed is None or type(seed) is int:
        seeded = ()
    elif stage is not None and stage.slots is not None:
        seeded = getattr(seed, "shape", ())[:1]
    else:
        seeded = values.shape[:-1] if stage is None or stage.drafts is None else stage.drafts.shape[:1]
    seed_array, seed = take_seed(backend, seed, generator, seeded)
    if seed_array is not None:
        seed_array = widened(backend, seed_array, "seed")
    if 0 < top_k <= MAX_SORTED_K and top_k < values.shape[-1]:
        filters = SORTED_TOP_K
    elif top_k > 0 or k_array is not None or min_p > 0 or min_p_array is not None or (top_p <= 0 and p_array is None):
        filters = ANY_FILTER
    else:
        filters = ONLY_TOP_P if top_p < 1 else NO_FILTER  # Beside an array, the number is 0.
    options = _OPTIONS[name, job, index_dtype.size, over, filters]
    arrays = [k_array, p_array, temperature_array, min_p_array]

    if stage is None:
        if values.ndim > 2:
            *arrays, offset_array = [
                spread(backend, each, tuple(values.shape[:-1])) for each in (*arrays, offset_array)
            ]
        scalars = stride, inner, outer_stride, top_k, top_p, temperature, min_p, seed, offset, default
        return backend.run(SAMPLE, (values, *arrays, seed_array, offset_array), options, scalars)

    rows = tuple(values.shape[:-1])
    batch = rows if stage.drafts is None else tuple(stage.drafts.shape[:1])
    if stage.slots is None:
        arrays = [spread(backend, each, batch) for each in arrays]
    more_inputs, more_scalars = convert(backend, stage, rows, batch)
    arrays += seed_array, spread(backend, offset_array, batch)
    inputs = Inputs(values, *arrays, **more_inputs)
    numbers = Scalars(
        stride, inner, outer_stride, top_k, top_p, temperature, min_p, seed, offset, default, **more_scalars
    )
    return backend.run(STAGE, tuple(inputs), Options(*options[:6], **more), tuple(numbers))
