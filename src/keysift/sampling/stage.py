"""The arguments of a server's sampler stage, and how they become an operation's inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.backends import Array, Backend, is_literal
from keysift.core.dtypes import BOOL, FLOAT32, INT32
from keysift.core.typing import Floats, Integers, Like
from keysift.sampling import parameters
from keysift.sampling.ops import LABELS
from keysift.sampling.options import MATRICES, PENALTIES, TABLES


class Bias(NamedTuple):
    """Adds `values` `[..., n]` to the logits of the tokens `ids` `[..., n]`, or of the first `lengths` `[...]`.

    Ids outside the vocabulary are skipped, and of equal ids the first counts.

    >>> ks.filter_logits([1.0, 2.0, 3.0], bias=ks.Bias([2, -1], [-5.0, 9.0])).tolist()
    [1.0, 2.0, -2.0]
    """

    ids: Like[Any]
    values: Like[Any]
    lengths: Integers | None = None


class Penalties(NamedTuple):
    """Lowers the logits of the tokens in the output so far, whose `counts` are `[..., vocab]`, or in the set `prompt`.

    All of them are divided by `repetition` if positive, and else multiplied. Then those in the output lose `frequency`
    for each occurrence, and `presence` once.

    >>> ks.filter_logits([4.0, 4.0, 4.0], penalties=ks.Penalties([3, 0, 0], [False, True, False], 2.0, 0.5)).tolist()
    [0.5, 2.0, 4.0]
    """

    counts: Like[Any]
    prompt: Like[Any] | None = None
    repetition: Floats | None = 1.0
    frequency: Floats | None = 0.0
    presence: Floats | None = 0.0


class Stage(NamedTuple):
    """Holds the keywords of a call that is not a plain one, as the caller gave them."""

    allowed: Any = None
    allowed_rows: Any = None
    bias: Any = None
    penalties: Any = None
    slots: Any = None
    drafts: Any = None
    """This and the next two have been converted already."""
    row_ptr: Any = None
    draft_values: Any = None


def convert(backend: Backend, stage: Stage, rows: tuple[int, ...], batch: tuple[int, ...]) -> tuple[Any, Any]:
    """Returns inputs and scalars by name. The logits have the leading shape `rows`, and the requests `batch`."""
    given = {"allowed": stage.allowed, "allowed_rows": stage.allowed_rows, "slots": stage.slots}
    for name, kind in (("bias", Bias), ("penalties", Penalties)):
        if (value := getattr(stage, name)) is not None:
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a ks.{kind.__name__} or None, got {type(value).__name__}")
            for field, part in zip(kind._fields, value, strict=True):
                if part is None and field not in kind._field_defaults:
                    raise TypeError(f"{name}.{field} must be an array, got None")
                given[f"bias_{field}" if kind is Bias else field] = part
    inputs, scalars = {}, {}
    for name, value in given.items():
        label = LABELS.get(name, name)
        shape = rows if name.startswith("allowed") else batch
        keeps_shape = (
            stage.allowed_rows is not None if name == "allowed" else stage.slots is not None and name in TABLES
        )
        if name in PENALTIES:
            value, scalars[name] = parameters.floats(backend, value, name)
            if value is None and name == "repetition" and scalars[name] <= 0:
                raise ValueError(f"{label} must be above 0, where 1 is off; got {scalars[name]}")
        elif value is not None and name in MATRICES:
            value, scalars[f"{name}_stride"] = _matrix(backend, value, name, label)
        elif value is not None:
            value = indices(backend, value, label)
        inputs[name] = value if keeps_shape else parameters.spread(backend, value, shape, name in MATRICES)
        if inputs[name] is not value and name in MATRICES:
            scalars[f"{name}_stride"] = value.shape[-1]
    if stage.draft_values is not None:
        inputs["draft_values"], scalars["draft_values_stride"] = stage.draft_values
    return {**inputs, "drafts": stage.drafts, "row_ptr": stage.row_ptr}, scalars


def indices(backend: Backend, value: Any, name: str) -> Array:
    """Returns an argument as contiguous integers of 4 or 8 bytes."""
    array = backend.asarray(value, name, backend.index_dtype if is_literal(value) else None)
    return parameters.widened(backend, array, name)


def _matrix(backend: Backend, value: Any, name: str, label: str) -> tuple[Array, int]:
    """Returns an array of rows and their stride. It stays in place if the kernels can read its dtype."""
    is_set = name in ("allowed", "prompt")
    if is_literal(value):
        if is_set:
            value = backend.asarray(value, label, BOOL if _is_bool(value) else INT32)
        else:
            value = backend.asarray(value, label, FLOAT32 if name == "bias_values" else backend.index_dtype)
    array, stride = backend.as_rows(value, label)
    dtype = wanted = backend.dtype(array)
    if is_set:
        if dtype is not BOOL and not (dtype.is_integer and dtype.size == 4):
            raise TypeError(f"{label} must be bool, or int32 words with a bit for each token; got {dtype}")
    elif name == "bias_values":
        if not dtype.is_number:
            raise TypeError(f"{label} must hold numbers, got {dtype}")
        wanted = FLOAT32
    elif not dtype.is_integer:
        raise TypeError(f"{label} must hold integers, got {dtype}")
    elif name == "bias_ids" and dtype.size < 4:
        wanted = INT32
    return (array, stride) if wanted is dtype else backend.as_rows(backend.cast(array, wanted), label)


def _is_bool(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return isinstance(value, (bool, np.bool_))
