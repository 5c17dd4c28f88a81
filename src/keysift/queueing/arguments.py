"""Checks and describes the arguments of a queue's calls."""

from __future__ import annotations

from typing import Any, NamedTuple

from keysift.backends import Array, Backend, as_shape, backend_of, is_empty_list, is_literal, require_numbers, trees
from keysift.core.dtypes import BOOL, FLOAT32, INT32, DType
from keysift.core.operation import Spec
from keysift.queueing.geometry import MAX_CAPACITY, Form, Leaves

MAX_LEAVES = 127
"""The leaves' addresses must fit in a kernel's parameters."""


class Batch(NamedTuple):
    """The arguments of a push, checked and converted."""

    keys: Array
    mask: Array | None
    leaves: list[Array]

    def unmasked(self) -> int:
        """Waits for the GPU if there is a mask."""
        return len(self.keys) if self.mask is None else int(self.mask.sum())


def is_empty_push(keys: Any, values: Any, mask: Any) -> bool:
    """Whether the arguments are all empty lists, which settle no dtype."""
    if not is_empty_list(keys):
        return False
    return all(is_empty_list(leaf) and len(leaf) == 0 for leaf in (keys, *trees.flatten((values, mask))[0]))


def as_key_shape(value: Any) -> tuple[int, ...]:
    shape = as_shape(value, "key_shape")
    if shape not in ((), (2,)):
        raise ValueError(f"key_shape must be () or, for pairs, (2,); got {shape}")
    return shape


def require_key_dtype(dtype: DType, key_shape: tuple[int, ...], name: str) -> None:
    require_numbers(dtype, name)
    if key_shape and dtype.size > 4:
        narrower = FLOAT32 if dtype.is_float else INT32
        raise TypeError(f"{name} is {dtype}, but the numbers of a pair have at most 4 bytes; use {narrower}")


def key_dtype_of(keys: Any, key_shape: tuple[int, ...], name: str, backend: Backend) -> DType:
    """Returns the dtype that these keys settle. Python numbers settle pairs as int32 or float32."""
    dtype = spec_of(keys, name, backend).dtype
    if key_shape and is_literal(keys) and dtype.is_number and dtype.size > 4:
        dtype = FLOAT32 if dtype.is_float else INT32
    require_key_dtype(dtype, key_shape, name)
    return dtype


def require_capacity(capacity: int, name: str) -> None:
    if capacity > MAX_CAPACITY:
        raise ValueError(f"{name} asks for {capacity:,} entries, but a queue holds at most {MAX_CAPACITY:,}")


def batch_length(keys: Array, key_shape: tuple[int, ...]) -> Any:
    if keys.ndim == 0 or tuple(keys.shape[1:]) != key_shape:
        wanted = "have shape [n, 2], as this queue's keys are pairs" if key_shape else "have one axis"
        hint = "; for pairs, make the queue with key_shape=(2,)" if tuple(keys.shape[1:]) == (2,) else ""
        raise ValueError(f"keys must {wanted}, got shape {tuple(keys.shape)}{hint}")
    return keys.shape[0]


def spec_of(value: Any, name: str, backend: Backend | None) -> Spec:
    """Returns a value's shape and dtype. Python numbers get the dtype that `backend` gives them."""
    if backend is None or not is_literal(value):
        backend = backend_of(value, name)
    return backend.spec(backend.asarray(value, name))


def describe_values(tree: Any, name: str, batch_axes: int, backend: Backend | None) -> tuple[trees.Structure, Leaves]:
    """Returns the structure and the leaves of one entry's values, from an example with 0 or 1 batch axes."""
    leaves, structure = trees.flatten(tree)
    if len(leaves) > MAX_LEAVES:
        raise ValueError(f"{name} may hold at most {MAX_LEAVES} arrays, got {len(leaves)}; stack some of them")
    described = []
    for leaf, leaf_name in zip(leaves, trees.leaf_names(structure, name), strict=True):
        shape, dtype = spec_of(leaf, leaf_name, backend)
        if dtype is not BOOL:
            require_numbers(dtype, leaf_name)
        described.append((shape[batch_axes:], dtype))
    return structure, tuple(described)


def saved_batch(backend: Backend, form: Form, contents: dict[str, Array]) -> Batch:
    """Returns saved contents as a batch, after checking that they agree with the settings."""
    n = len(contents["keys"]) if contents["keys"].ndim else 0
    names = ["keys", *(f"values.{i}" for i in range(len(form.leaves)))]
    expected = {name: ((n, *shape), dtype) for name, (shape, dtype) in zip(names, form.fields, strict=True)}
    found = {name: tuple(backend.spec(array)) for name, array in contents.items()}
    if found != expected:
        raise ValueError(f"the queue's arrays should be {expected}, but are {found}")
    if n > form.capacity:
        raise ValueError(f"the queue has {n} entries, but a capacity of {form.capacity}")
    keys, *leaves = (contents[name] for name in names)
    return Batch(keys, None, leaves)
