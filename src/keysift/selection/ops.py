"""The top-k operations: the shapes that they take and give."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from keysift.backends import require_numbers
from keysift.core.batching import elements
from keysift.core.dtypes import BOOL, INT32, INT64, DType, encode
from keysift.core.operation import Folded, Operation, Spec


class Options(NamedTuple):
    k: int
    largest: bool
    index_dtype: DType | None  # A mask has none.
    num_groups: int = 0
    sorted: bool = True
    stride: int | None = None  # Dense rows that are not adjacent start this many scores apart.
    joined: bool = False  # The inputs have a first axis of graphs, which may share one `row_ptr`.

    @property
    def width(self) -> int:
        """Counts a row's results with their padding. A mask has none."""
        return self.k if self.index_dtype else 0


class SampleOptions(NamedTuple):
    k: int
    replace: bool
    index_dtype: DType


def dense_layout(options: Options, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Returns the number of rows, their length and stride, and the elements from the first score to the last."""
    rows, length = math.prod(shape[:-1]), shape[-1]
    stride = length if options.stride is None else options.stride
    return rows, length, stride, (rows - 1) * stride + length if rows else 0


def last_position(index_dtype: DType) -> int:
    """Returns the position at which every row of a uniform draw ends, whatever `row_ptr` says."""
    return 2**31 if index_dtype is INT32 else 2**62


def padding_bits(dtype: DType, largest: bool) -> int:
    """Returns the value that fills the results of a short row."""
    return encode(dtype.lowest if largest else dtype.highest, dtype)


def _require_integers(spec: Spec | None, name: str) -> None:
    if spec is not None and not spec.dtype.is_integer:
        raise TypeError(f"{name} must hold integers, got {spec.dtype}")


def _require_index(index_dtype: DType, positions: int) -> None:
    if index_dtype is not INT32 and index_dtype is not INT64:
        raise TypeError(f"index_dtype must be int32 or int64, got {index_dtype}")
    if index_dtype is INT32 and positions > 2**31:
        raise ValueError(f"index_dtype int32 cannot number {positions} positions; use int64")


def _dense_results(options: Options, scores: Spec, lengths: Spec | None) -> list[Spec | None]:
    _require_integers(lengths, "lengths")
    return _results(options, scores, (*scores.shape[:-1], options.k), scores.shape[-1])


def _result_rows(row_ptr: Spec, rows: Spec | None) -> int:
    require_numbers(row_ptr.dtype, "row_ptr")
    if len(row_ptr.shape) != 1 or row_ptr.shape[0] == 0:
        raise ValueError(f"row_ptr must have the shape [rows + 1], got {list(row_ptr.shape)}")
    _require_integers(rows, "rows")
    if rows is not None and len(rows.shape) != 1:
        raise ValueError(f"rows must be a flat list of row numbers, got the shape {list(rows.shape)}")
    return row_ptr.shape[0] - 1 if rows is None else rows.shape[0]


def _row_results(
    options: Options, row_ptr: Spec, scores: Spec, row_k: Spec | None, rows: Spec | None
) -> list[Spec | None]:
    if options.joined:
        one: Any = elements((row_ptr, scores, row_k, rows), (len(row_ptr.shape) > 1, True, True, False))
        results = _row_results(options._replace(joined=False), *one)
        return [spec and Spec((scores.shape[0], *spec.shape), spec.dtype) for spec in results]
    return _graph_results(options, _result_rows(row_ptr, rows), scores, row_k)


def _sample_results(
    options: SampleOptions, row_ptr: Spec, rows: Spec | None, weights: Spec | None, seed: Spec | None,
    offset: Spec | None,
) -> list[Spec | None]:  # fmt: skip
    count = _result_rows(row_ptr, rows)
    if weights is not None and not weights.dtype.is_float:
        raise TypeError(f"weights must hold floats, got {weights.dtype}")
    if weights is not None and len(weights.shape) != 1:
        raise ValueError(f"weights must have the shape [edges], got {list(weights.shape)}")
    _require_index(options.index_dtype, 0 if weights is None else weights.shape[0])
    for name, words in ("seed", seed), ("offset", offset):
        _require_integers(words, name)
        if words is not None and words.shape not in ((), (count,)) and (name == "seed" or words.shape != (1,)):
            raise ValueError(
                f"{name} must be a scalar or have the shape [{count}], one for each result row; got {list(words.shape)}"
            )
    return [Spec((count, options.k), options.index_dtype)]


def _group_results(options: Options, groups: Spec, scores: Spec, row_k: Spec | None) -> list[Spec | None]:
    results = _graph_results(options, options.num_groups, scores, row_k)
    _require_integers(groups, "groups")
    if groups.shape != scores.shape[:1]:
        raise ValueError(f"groups must have the shape [{scores.shape[0]}], an id per score, got {list(groups.shape)}")
    return results


def _graph_results(options: Options, rows: int, scores: Spec, row_k: Spec | None) -> list[Spec | None]:
    if len(scores.shape) not in (1, 2):
        raise ValueError(f"scores must have the shape [edges] or [edges, heads], got {list(scores.shape)}")
    _require_integers(row_k, "k")
    if row_k is not None and row_k.shape != (rows,):
        raise ValueError(f"k must be one integer or have the shape [{rows}], one per row, got {list(row_k.shape)}")
    return _results(options, scores, (rows, options.k, *scores.shape[1:]), scores.shape[0])


def _results(options: Options, scores: Spec, shape: tuple[int, ...], positions: int) -> list[Spec | None]:
    require_numbers(scores.dtype, "scores")
    if options.index_dtype is None:
        return [Spec(scores.shape, BOOL), None]
    _require_index(options.index_dtype, positions)
    return [Spec(shape, scores.dtype), Spec(shape, options.index_dtype)]


def _fold(options: Options, scores: Spec, lengths: Spec | None) -> Folded:
    return Folded(options, [scores.shape, lengths and lengths.shape])


def _join(options: Options, row_ptr: Spec, scores: Spec, row_k: Spec | None, rows: Spec | None) -> Folded | None:
    if options.joined or rows:
        return None
    return Folded(options._replace(joined=True), [row_ptr.shape, scores.shape, row_k and row_k.shape, None], [0])


_CPU, _CUDA = "keysift.selection.cpu.launch", "keysift.selection.cuda.topk"

DENSE_TOPK = Operation("dense_topk", _dense_results, cpu=f"{_CPU}:select_dense", cuda=f"{_CUDA}:plan_dense", fold=_fold)
"""Maps (scores, lengths) to (values, indices), along the last axis."""

ROW_TOPK = Operation("row_topk", _row_results, cpu=f"{_CPU}:select_rows", cuda=f"{_CUDA}:plan_rows", fold=_join)
"""Maps (row_ptr, scores, row_k, rows) to (values, indices) or (mask, None)."""

GROUP_TOPK = Operation("group_topk", _group_results, cpu=f"{_CPU}:select_groups", cuda=f"{_CUDA}:plan_groups")
"""Does the same with unsorted group ids in place of `row_ptr`, and without `rows`."""

ROW_SAMPLE = Operation(
    "row_sample", _sample_results, scalars=2,
    cpu="keysift.selection.cpu.sample:sample_rows", cuda="keysift.selection.cuda.sample:plan_sample",
)  # fmt: skip
"""Maps (row_ptr, rows, weights, seed, offset) to positions. The scalars stand in for an absent seed and offset."""
