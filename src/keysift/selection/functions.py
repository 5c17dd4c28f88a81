"""The public top-k functions."""

from __future__ import annotations

from typing import Any, Generic

import numpy as np
from typing_extensions import NamedTuple

from keysift.backends import Array, Backend, as_count, as_flag, backend_of, is_literal, wants_check
from keysift.core.dtypes import FLOAT64, INT64
from keysift.core.typing import A, A_co, Integers, Like
from keysift.selection.ops import GROUP_TOPK, ROW_TOPK, Options


class TopK(NamedTuple, Generic[A_co]):
    """Holds each row's best scores, best first, and their positions. Short rows are padded with index -1.

    >>> best = ks.topk([3.0, 5.0], 3)
    >>> best.values.tolist(), best.indices.tolist(), best.valid.tolist()
    ([5.0, 3.0, -inf], [1, 0, -1], [True, True, False])
    """

    values: A_co
    indices: A_co

    @property
    def valid(self) -> A_co:
        """This mask is true at real scores and false at padding. It does not wait for the GPU."""
        return self.indices >= 0  # type: ignore[operator, return-value]


def segment_topk(
    row_ptr: Like[Any], scores: Like[A], k: int, *, largest: bool = True, check: bool | None = None
) -> TopK[A]:
    """Return the `k` best of each row `scores[row_ptr[r]:row_ptr[r + 1]]`, best first.

    Among equal scores the earlier wins, and NaN is the greatest. `scores` `[edges]` gives results `[rows, k]`, and
    `[edges, heads]` gives `[rows, k, heads]`. Indices are positions in `scores`. A short row is padded with index -1
    and the worst value. The values are differentiable in `scores`.

    `check=None` checks `row_ptr` if it is in host memory. The call waits for the GPU only with `check=True`, or to
    copy `row_ptr` there.

    >>> ks.segment_topk([0, 3, 4], [2.0, 9.0, 4.0, 7.0], 2).indices.tolist()
    [[1, 2], [3, -1]]
    """
    backend = backend_of(scores, "scores")
    scores = backend.asarray(scores, "scores")
    options = Options(as_count(k, "k"), as_flag(largest, "largest"), backend.index_dtype)
    values, indices = backend.run(ROW_TOPK, (_take_row_ptr(backend, row_ptr, scores, check), scores, None), options)
    return TopK(
        _with_gradient(backend, values, scores, indices) if backend.tracks_gradient(scores) else values, indices
    )


def segment_topk_mask(
    row_ptr: Like[Any], scores: Like[A], k: Integers, *, largest: bool = True, check: bool | None = None
) -> A:
    """Return a bool array like `scores`, true at those that `segment_topk` picks.

    `k` is an integer, or an array with one for each row; a row whose `k` is 0 or less keeps nothing. The call waits
    for the GPU only with `check=True`, or to copy an argument there.

    >>> ks.segment_topk_mask([0, 3, 5], [2.0, 9.0, 4.0, 7.0, 1.0], [2, 1]).tolist()
    [False, True, True, True, False]
    """
    backend = backend_of(scores, "scores")
    scores = backend.asarray(scores, "scores")
    bounds = _take_row_ptr(backend, row_ptr, scores, check)
    k, row_k = _take_k(backend, k, max(bounds.shape[0] - 1, 0) if bounds.ndim else 0)
    return backend.run(ROW_TOPK, (bounds, scores, row_k), Options(k, as_flag(largest, "largest"), None))[0]


def group_topk(
    groups: Like[Any], scores: Like[A], k: int, num_groups: int, *, largest: bool = True, check: bool | None = None
) -> TopK[A]:
    """Do `segment_topk` for edges in any order: row `g` holds the scores whose entry in `groups` is `g`.

    Ids run from 0 to `num_groups - 1`, and entries of group -1 are skipped. `check=None` checks them if they are in
    host memory. The call waits for the GPU only with `check=True`, or to copy `groups` there.

    >>> ks.group_topk([1, 0, 1, -1, 1], [2.0, 9.0, 4.0, 7.0, 1.0], 2, num_groups=2).indices.tolist()
    [[1, -1], [2, 0]]
    """
    backend = backend_of(scores, "scores")
    scores = backend.asarray(scores, "scores")
    num_groups = as_count(num_groups, "num_groups")
    options = Options(as_count(k, "k"), as_flag(largest, "largest"), backend.index_dtype, num_groups)
    values, indices = backend.run(GROUP_TOPK, (_take_groups(backend, groups, num_groups, check), scores, None), options)
    return TopK(
        _with_gradient(backend, values, scores, indices) if backend.tracks_gradient(scores) else values, indices
    )


def group_topk_mask(
    groups: Like[Any], scores: Like[A], k: Integers, num_groups: int, *, largest: bool = True, check: bool | None = None
) -> A:
    """Return a bool array like `scores`, true at those that `group_topk` picks.

    `k` is an integer, or an array with one for each group. The call waits for the GPU only with `check=True`, or to
    copy an argument there.

    >>> ks.group_topk_mask([1, 0, 1, -1, 1], [2.0, 9.0, 4.0, 7.0, 1.0], 1, num_groups=2).tolist()
    [False, True, True, False, False]
    """
    backend = backend_of(scores, "scores")
    scores = backend.asarray(scores, "scores")
    num_groups = as_count(num_groups, "num_groups")
    k, row_k = _take_k(backend, k, num_groups)
    inputs = (_take_groups(backend, groups, num_groups, check), scores, row_k)
    return backend.run(GROUP_TOPK, inputs, Options(k, as_flag(largest, "largest"), None, num_groups))[0]


def topk(scores: Like[A], k: int, *, largest: bool = True) -> TopK[A]:
    """Return the `k` best along the last axis, best first, with their positions on that axis.

    Order, padding and gradients are those of `segment_topk`. The call does not wait for the GPU.

    >>> ks.topk([[1, 7, 7, 3], [4, 0, 2, 8]], 2).indices.tolist()
    [[1, 2], [3, 0]]
    """
    backend = backend_of(scores, "scores")
    scores = backend.asarray(scores, "scores")
    options = Options(as_count(k, "k"), as_flag(largest, "largest"), backend.index_dtype)
    values, indices = backend.run(ROW_TOPK, (None, scores, None), options)
    if backend.tracks_gradient(scores):
        values = backend.link_gradient(values, scores, indices, indices.ndim - 1)
    return TopK(values, indices)


def _with_gradient(backend: Backend, values: Array, scores: Array, indices: Array) -> Array:
    flat = (values.shape[0] * values.shape[1], *values.shape[2:])
    return backend.link_gradient(values.reshape(flat), scores, indices.reshape(flat), 0).reshape(values.shape)


def _take_k(backend: Backend, k: Any, rows: int) -> tuple[int, Array | None]:
    """Returns a mask's `k` as one integer, or as an array with one for each row."""
    if isinstance(k, list | tuple | range):
        return 0, _take_integers(backend, k, "k")
    if is_literal(k) or not hasattr(k, "__array__"):
        return as_count(k, "k", sizes_memory=False), None
    row_k = backend.asarray(k, "k")
    return 0, row_k if row_k.ndim else backend.broadcast(row_k, (rows,))


def _take_integers(backend: Backend, value: Any, name: str) -> Array:
    return backend.asarray(value, name, INT64 if is_literal(value) else None)


def _take_row_ptr(backend: Backend, row_ptr: Any, scores: Array, check: bool | None) -> Array:
    taken = backend.asarray(row_ptr, "row_ptr")
    if wants_check(check, row_ptr, "row_ptr") and (bounds := _to_check(row_ptr, "row_ptr")).size and scores.ndim:
        if bounds.dtype.kind == "f" and (at := _first(bounds != np.floor(bounds))) is not None:
            raise ValueError(f"row_ptr must hold whole numbers, got row_ptr[{at}] = {bounds[at]}")
        if (at := _first(bounds[1:] < bounds[:-1])) is not None:
            raise ValueError(f"row_ptr must never decrease, got row_ptr[{at}] = {bounds[at]} and then {bounds[at + 1]}")
        if bounds[0].item() < 0 or bounds[-1].item() > scores.shape[0]:
            raise ValueError(
                f"row_ptr must stay between 0 and len(scores) = {scores.shape[0]}, got {bounds[0]} to {bounds[-1]}"
            )
    return taken


def _take_groups(backend: Backend, groups: Any, num_groups: int, check: bool | None) -> Array:
    taken = _take_integers(backend, groups, "groups")
    if wants_check(check, groups, "groups") and backend.dtype(taken).is_integer:
        ids = _to_check(groups, "groups")
        if ids.size and (ids.min().item() < -1 or ids.max().item() >= num_groups):
            at = int(ids.argmin() if ids.min().item() < -1 else ids.argmax())
            raise ValueError(
                f"groups must hold ids below num_groups = {num_groups}, or -1 to skip, got groups[{at}] = {ids[at]}"
            )
    return taken


def _to_check(value: Any, name: str) -> Any:
    """Returns an argument in NumPy, or an empty array if its shape or dtype is wrong. The operation reports that."""
    backend = backend_of(value, name)
    array = backend.asarray(value, name)
    dtype = backend.dtype(array)
    if array.ndim != 1 or not dtype.is_number:
        return np.empty(0)
    return backend.to_numpy(backend.cast(array, FLOAT64) if dtype.is_float else array)


def _first(faults: Any) -> int | None:
    return int(faults.argmax()) if faults.any() else None
