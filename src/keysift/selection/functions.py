"""The public top-k functions."""

from __future__ import annotations

import math
from typing import Any, Generic

from typing_extensions import NamedTuple

from keysift.backends import Array, Backend, as_count, as_dtype, as_flag, as_integer, backend_of
from keysift.core.dtypes import INT64
from keysift.core.typing import A, A_co, Integers, Like
from keysift.selection.arguments import take_groups, take_integers, take_k, take_rows
from keysift.selection.ops import DENSE_TOPK, GROUP_TOPK, ROW_TOPK, Options

_USUAL = tuple(Options(k, True, INT64) for k in range(129))
"""Most small calls have these options, and building them would show in their time."""
_new_tuple = tuple.__new__
"""It makes a named tuple in half the time that the class takes, but Dynamo cannot follow it."""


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
    row_ptr: Like[Any], scores: Like[A], k: int, *, largest: bool = True, check: bool | None = None,
    rows: Like[Any] | None = None, sorted: bool = True, index_dtype: Any = None,
) -> TopK[A]:  # fmt: skip
    """Return the `k` best of each row `scores[row_ptr[r]:row_ptr[r + 1]]`, best first.

    Among equal scores the earlier wins, and NaN is the greatest. `scores` `[edges]` gives results `[rows, k]`, and
    `[edges, heads]` gives `[rows, k, heads]`. Indices are positions in `scores`. A short row is padded with index -1
    and the worst value. The values are differentiable in `scores`.

    `rows` lists the rows wanted, in any order and with repeats; row -1 is all padding. With `sorted=False` the same
    winners come in order of position. `index_dtype` is int64 or int32.

    `check=None` checks `row_ptr` and `rows` if they are in host memory. The call waits for the GPU only with
    `check=True`, or to copy an argument there.

    >>> ks.segment_topk([0, 3, 4], [2.0, 9.0, 4.0, 7.0], 2).indices.tolist()
    [[1, 2], [3, -1]]
    """
    backend = backend_of(scores, "scores")
    if not backend.is_ready(scores):
        scores = backend.asarray(scores, "scores")
    options = _options(backend, k, largest, sorted, index_dtype)
    if not (rows is None and check is None and backend.on_gpu and backend.is_ready(row_ptr)):
        row_ptr, rows = take_rows(backend, row_ptr, rows, check, "len(scores)", _length(scores))
    values, indices = backend.run(ROW_TOPK, (row_ptr, scores, None, rows), options)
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
    bounds, _ = take_rows(backend, row_ptr, None, check, "len(scores)", _length(scores))
    k, row_k = take_k(backend, k, max(bounds.shape[0] - 1, 0) if bounds.ndim else 0)
    return backend.run(ROW_TOPK, (bounds, scores, row_k, None), Options(k, as_flag(largest, "largest"), None))[0]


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
    values, indices = backend.run(GROUP_TOPK, (take_groups(backend, groups, num_groups, check), scores, None), options)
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
    k, row_k = take_k(backend, k, num_groups)
    inputs = (take_groups(backend, groups, num_groups, check), scores, row_k)
    return backend.run(GROUP_TOPK, inputs, Options(k, as_flag(largest, "largest"), None, num_groups))[0]


def topk(
    scores: Like[A], k: int, *, largest: bool = True, dim: int = -1, sorted: bool = True,
    lengths: Like[Any] | int | None = None, index_dtype: Any = None,
) -> TopK[A]:  # fmt: skip
    """Return the `k` best along `dim`, best first, with their positions on that axis.

    With `sorted=False` the same winners come in order of position. `lengths` has the shape of `scores` without `dim`,
    and ends each row early. `index_dtype` is int64 or int32. Order, padding and gradients are those of `segment_topk`.
    The call waits for the GPU only to copy `lengths` there.

    >>> ks.topk([[1, 7, 7, 3], [4, 0, 2, 8]], 2).indices.tolist()
    [[1, 2], [3, 0]]
    >>> ks.topk([[1, 7, 7, 3], [4, 0, 2, 8]], 2, sorted=False, lengths=[1, 4]).indices.tolist()
    [[0, -1], [0, 3]]
    """
    backend = backend_of(scores, "scores")
    table: Array = scores
    if lengths is None and type(dim) is int and dim == -1 and backend.is_ready(table) and table.ndim:
        outputs = backend.run(DENSE_TOPK, (table, None), _options(backend, k, largest, sorted, index_dtype))
        if backend.tracks_gradient(table):
            outputs[0] = backend.link_gradient(outputs[0], table, outputs[1], table.ndim - 1)
        return _new_tuple(TopK, outputs)
    table, stride = backend.as_rows(scores, "scores")
    shape, dim = tuple(table.shape), as_integer(dim, "dim")
    if not shape:
        raise ValueError("scores must have at least one axis, got a single number")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be from {-len(shape)} to {len(shape) - 1} for the shape {list(shape)}, got {dim}")
    dim %= len(shape)
    before, after = shape[:dim], shape[dim + 1 :]
    ends = None if lengths is None else take_integers(backend, lengths, "lengths")
    if ends is not None and tuple(ends.shape) != before + after:
        raise ValueError(
            f"lengths must have the shape {list(before + after)}, that of scores without dim, got {list(ends.shape)}"
        )
    if after:
        table = table.reshape(math.prod(before), shape[dim], math.prod(after))
        table, stride = backend.as_rows(table.swapaxes(1, 2), "scores")
    options = _options(backend, k, largest, sorted, index_dtype, None if stride == shape[dim] else stride)
    values, indices = backend.run(DENSE_TOPK, (table, ends), options)
    if backend.tracks_gradient(table):
        values = backend.link_gradient(values, table, indices, indices.ndim - 1)
    if after:
        shape = (*before, options.k, *after)
        values, indices = (backend.asarray(x.swapaxes(1, 2), "scores").reshape(shape) for x in (values, indices))
    return TopK(values, indices)


def _options(
    backend: Backend, k: Any, largest: Any, sorted: Any, index_dtype: Any, stride: int | None = None
) -> Options:
    index_dtype = backend.index_dtype if index_dtype is None else as_dtype(index_dtype, "index_dtype")
    if (
        largest is sorted is True
        and index_dtype is INT64
        and stride is None
        and type(k) is int
        and 0 <= k < len(_USUAL)
    ):
        return _USUAL[k]
    return Options(as_count(k, "k"), as_flag(largest, "largest"), index_dtype, 0, as_flag(sorted, "sorted"), stride)


def _length(scores: Array) -> int | None:
    return scores.shape[0] if scores.ndim else None


def _with_gradient(backend: Backend, values: Array, scores: Array, indices: Array) -> Array:
    flat = (values.shape[0] * values.shape[1], *values.shape[2:])
    return backend.link_gradient(values.reshape(flat), scores, indices.reshape(flat), 0).reshape(values.shape)
