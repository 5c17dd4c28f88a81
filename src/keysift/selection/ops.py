"""The top-k operations: the shapes that they take and give."""

from __future__ import annotations

from typing import NamedTuple

from keysift.backends import require_numbers
from keysift.core.dtypes import BOOL, DType, encode
from keysift.core.operation import Folded, Operation, Spec


class Options(NamedTuple):
    k: int
    largest: bool
    index_dtype: DType | None  # A mask has none.
    num_groups: int = 0

    @property
    def width(self) -> int:
        """Counts a row's results with their padding. A mask has none."""
        return self.k if self.index_dtype else 0


def padding_bits(dtype: DType, largest: bool) -> int:
    """Returns the value that fills the results of a short row."""
    return encode(dtype.lowest if largest else dtype.highest, dtype)


def _row_results(options: Options, row_ptr: Spec | None, scores: Spec, row_k: Spec | None) -> list[Spec | None]:
    if row_ptr is None:
        if not scores.shape:
            raise ValueError("scores must have at least one axis, got a single number")
        return _results(options, scores, (*scores.shape[:-1], options.k))
    require_numbers(row_ptr.dtype, "row_ptr")
    if len(row_ptr.shape) != 1 or row_ptr.shape[0] == 0:
        raise ValueError(f"row_ptr must have the shape [rows + 1], got {list(row_ptr.shape)}")
    return _graph_results(options, row_ptr.shape[0] - 1, scores, row_k)


def _group_results(options: Options, groups: Spec, scores: Spec, row_k: Spec | None) -> list[Spec | None]:
    results = _graph_results(options, options.num_groups, scores, row_k)
    if not groups.dtype.is_integer:
        raise TypeError(f"groups must hold integers, got {groups.dtype}")
    if groups.shape != scores.shape[:1]:
        raise ValueError(f"groups must have the shape [{scores.shape[0]}], an id per score, got {list(groups.shape)}")
    return results


def _graph_results(options: Options, rows: int, scores: Spec, row_k: Spec | None) -> list[Spec | None]:
    if len(scores.shape) not in (1, 2):
        raise ValueError(f"scores must have the shape [edges] or [edges, heads], got {list(scores.shape)}")
    if row_k is not None:
        if not row_k.dtype.is_integer:
            raise TypeError(f"k must hold integers, got {row_k.dtype}")
        if row_k.shape != (rows,):
            raise ValueError(f"k must be one integer or have the shape [{rows}], one per row, got {list(row_k.shape)}")
    return _results(options, scores, (rows, options.k, *scores.shape[1:]))


def _results(options: Options, scores: Spec, shape: tuple[int, ...]) -> list[Spec | None]:
    require_numbers(scores.dtype, "scores")
    if options.index_dtype is None:
        return [Spec(scores.shape, BOOL), None]
    return [Spec(shape, scores.dtype), Spec(shape, options.index_dtype)]


def _fold(options: Options, row_ptr: Spec | None, scores: Spec, *others: Spec | None) -> Folded | None:
    return None if row_ptr or any(others) else Folded(options, [None, scores.shape, *[None] * len(others)])


_CPU, _CUDA = "keysift.selection.cpu.launch", "keysift.selection.cuda.topk"

ROW_TOPK = Operation("row_topk", _row_results, cpu=f"{_CPU}:select_rows", cuda=f"{_CUDA}:plan_rows", fold=_fold)
"""Maps (row_ptr, scores, row_k) to (values, indices) or (mask, None). Without `row_ptr`, rows are the last axis."""

GROUP_TOPK = Operation("group_topk", _group_results, cpu=f"{_CPU}:select_groups", cuda=f"{_CUDA}:plan_groups")
"""Does the same with unsorted group ids in place of `row_ptr`."""
