"""`merge` and `merge_by_key`."""

from __future__ import annotations

from typing import Any, Generic, TypedDict, overload

import numpy as np
from typing_extensions import NamedTuple, Unpack

from keysift.backends import (
    Array,
    Backend,
    as_dtype,
    as_flag,
    backend_of,
    columns,
    is_literal,
    literals,
    require_numbers,
    trees,
    wants_check,
)
from keysift.core import dtypes
from keysift.core.typing import A, A_co, Like, No, Yes
from keysift.merging.ops import FIND_DISORDER, MERGE, MERGE_BY_KEY, ByKeyOptions, MergeOptions

_USUAL = MergeOptions(False, dtypes.INT64)
"""Most calls have these options, and building them would show in a small call's time."""


class Merged(NamedTuple, Generic[A_co]):
    """`merge` returns the merged keys and where each came from. Unpacking it does not wait for the GPU.

    >>> keys, index = ks.merge([1, 5], [3])
    >>> keys.tolist(), index.tolist()
    ([1, 3, 5], [0, 2, 1])
    """

    keys: A_co
    """The merged keys, `[..., n + m]`."""
    index: A_co  # type: ignore[assignment]  # The field hides `tuple.index`.
    """Each key's position in the concatenation of `a` and `b`."""


class _Keywords(TypedDict, total=False):
    """The overloads of `merge` share these keywords."""

    descending: bool
    index_dtype: Any
    check: bool | None


@overload
def merge(a: Like[A], b: Like[Any], *, return_index: Yes = True, **kw: Unpack[_Keywords]) -> Merged[A]: ...
@overload
def merge(a: Like[A], b: Like[Any], *, return_index: No, **kw: Unpack[_Keywords]) -> A: ...
@overload
def merge(a: Like[Any], b: Like[Any], *, return_index: bool, **kw: Unpack[_Keywords]) -> Any: ...
def merge(
    a: Like[Any],
    b: Like[Any],
    *,
    descending: bool = False,
    return_index: bool = True,
    index_dtype: Any = None,
    check: bool | None = None,
) -> Any:
    """Merge `a` `[..., n]` and `b` `[..., m]`, each sorted along its last axis, as a stable sort of both would.

    On equal keys `a` comes first. NaN is the greatest key. Mixed dtypes promote to the smallest that holds both.
    Returns `Merged(keys, index)`, or with `return_index=False` the keys alone. `index_dtype` is int64 or int32.
    Floating-point keys are differentiable.

    Unsorted input is a `ValueError` where it is checked: with `check=None` in host memory only, with `True` always.
    The call waits for the GPU only with `check=True`, or if `b` is in host memory.

    >>> ks.merge([1, 4, 4], [2, 4]).index.tolist()
    [0, 3, 1, 2, 4]
    >>> ks.merge([9, 2], [5], descending=True, return_index=False).tolist()
    [9, 5, 2]
    """
    backend = backend_of(a, "a")
    if type(descending) is not bool or type(return_index) is not bool:
        descending, return_index = as_flag(descending, "descending"), as_flag(return_index, "return_index")
    index_dtype = backend.index_dtype if index_dtype is None else as_dtype(index_dtype, "index_dtype")
    keys: tuple[Array, Array] = a, b
    if not (are_ready := backend.is_ready(a) and backend.is_ready(b) and keys[0].dtype is keys[1].dtype):
        keys = _take_pair(backend, a, b, "a", "b", keys=True)
    tracked = backend.tracks_gradient(keys[0]) or backend.tracks_gradient(keys[1])
    index_dtype = index_dtype if return_index or tracked else None
    is_usual = index_dtype is dtypes.INT64 and not descending
    outputs = backend.run(MERGE, keys, _USUAL if is_usual else MergeOptions(descending, index_dtype))
    if not (are_ready and check is None and backend.on_gpu):
        _check_order(backend, (a, b), keys, descending, check)
    if tracked:
        outputs[0] = _link_gradient(backend, outputs[0], keys, outputs[1])
    if not return_index:
        return outputs[0]
    return tuple.__new__(Merged, outputs) if are_ready else Merged(*outputs)  # Dynamo cannot follow the quicker way.


def merge_by_key(
    a: Like[A], a_values: Any, b: Like[Any], b_values: Any, *, descending: bool = False, check: bool | None = None
) -> tuple[A, Any]:
    """Merge the keys `a` and `b` as `merge` does, and their values with them. Returns `(keys, values)`.

    The values are two arrays, or two pytrees (dict, list, tuple, namedtuple, dataclass) of one structure. Each leaf has
    the shape of its keys followed by any inner shape, and any dtype. Floating-point keys and leaves are differentiable.

    The call waits for the GPU only with `check=True`, or if some of its arguments are in host memory.

    >>> keys, values = ks.merge_by_key([1, 4], {"xy": [[0, 1], [2, 3]]}, [2], {"xy": [[8, 9]]})
    >>> keys.tolist(), values["xy"].tolist()
    ([1, 2, 4], [[0, 1], [8, 9], [2, 3]])
    """
    backend = backend_of(a, "a")
    descending = as_flag(descending, "descending")
    a_leaves, structure = trees.flatten(a_values)
    b_leaves = trees.flatten_like(b_values, structure, "b_values")
    paths = tuple(trees.leaf_names(structure, ""))
    pairs = [_take_pair(backend, a, b, "a", "b", keys=True)]
    for path, a_leaf, b_leaf in zip(paths, a_leaves, b_leaves, strict=True):
        pairs.append(_take_pair(backend, a_leaf, b_leaf, f"a_values{path}", f"b_values{path}"))
    outputs = backend.run(MERGE_BY_KEY, [array for pair in pairs for array in pair], ByKeyOptions(descending, paths))
    _check_order(backend, (a, b), pairs[0], descending, check)
    index = None
    for number, pair in enumerate(pairs):
        if backend.tracks_gradient(pair[0]) or backend.tracks_gradient(pair[1]):
            if index is None:
                index = backend.run(MERGE, pairs[0], MergeOptions(descending, backend.index_dtype))[1]
            outputs[number] = _link_gradient(backend, outputs[number], pair, index)
    return outputs[0], trees.unflatten(structure, outputs[1:])


def _take_pair(backend: Backend, a: Any, b: Any, a_name: str, b_name: str, keys: bool = False) -> tuple[Array, Array]:
    """Returns two arguments as arrays of one dtype. A list is taken in its partner's."""
    if type(a) is not type(b) and is_literal(a) != is_literal(b):
        if is_literal(a):
            return _take_pair(backend, b, a, b_name, a_name, keys)[::-1]
        x = backend.asarray(a, a_name)
        if keys:
            require_numbers(backend.dtype(x), a_name)
        return x, backend.asarray(b, b_name, backend.dtype(x))
    x, y = backend.asarray(a, a_name), backend.asarray(b, b_name)
    if y is not b and not keys and (paired := columns.in_order_of(a, b, a_name, b_name)) is not b:
        y = backend.asarray(paired, b_name)
    if x.dtype == y.dtype:
        return x, y
    x_dtype, y_dtype = backend.dtype(x), backend.dtype(y)
    if keys:
        require_numbers(x_dtype, a_name)
        require_numbers(y_dtype, b_name)
    dtype = dtypes.promote(x_dtype, y_dtype)
    if is_literal(a):
        if 0 in x.shape or 0 in y.shape:
            dtype = y_dtype if 0 in x.shape else x_dtype
        elif dtype is None and x_dtype.is_number and y_dtype.is_number:
            dtype = dtypes.FLOAT64 if x_dtype.is_float or y_dtype.is_float else dtypes.UINT64
            if dtype.is_float:
                literals.require_unrounded(*((b, b_name) if x_dtype.is_float else (a, a_name)), dtype)
        x, y = a, b  # Both lists are converted again, in the dtype that suits both.
    if dtype is None:
        raise TypeError(
            f"{a_name} is {x_dtype} and {b_name} is {y_dtype}, and no dtype holds both exactly; convert one of them"
        )
    return backend.asarray(x, a_name, dtype), backend.asarray(y, b_name, dtype)


def _check_order(
    backend: Backend, given: tuple[Any, Any], keys: tuple[Array, Array], descending: bool, check: Any
) -> None:
    if check is None and backend.on_gpu and given[1] is keys[1]:  # Both are on the GPU, so neither is checked.
        return
    if wants_check(check, given[0], "a"):
        _require_sorted(backend, keys[0], "a", descending)
    if wants_check(check, given[1], "b"):
        _require_sorted(backend, keys[1], "b", descending)


def _require_sorted(backend: Backend, keys: Array, name: str, descending: bool) -> None:
    if backend.is_traced(keys):
        return
    first = int(backend.to_numpy(backend.run(FIND_DISORDER, (keys,), descending)[0]).view(np.int64)[0])
    if first >= 0:
        position = ", ".join(map(str, np.unravel_index(first, tuple(keys.shape))))
        before, key = backend.detach(keys).reshape(-1)[first - 1 : first + 1].tolist()
        order = "descending, NaN first" if descending else "ascending, NaN last"
        raise ValueError(
            f"{name} must be sorted along its last axis ({order}), but {name}[{position}] is {key} and follows {before}"
        )


def _link_gradient(backend: Backend, merged: Array, pair: tuple[Array, Array], index: Array) -> Array:
    axis = index.ndim - 1
    return backend.link_gradient(merged, backend.concatenate(pair, axis), index, axis)
