"""The operations behind `merge` and `merge_by_key`, with their checks of shapes and dtypes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from keysift.backends import require_numbers
from keysift.core.dtypes import INT32, INT64, DType
from keysift.core.operation import Folded, Operation, Spec

T = TypeVar("T")


class MergeOptions(NamedTuple):
    descending: bool
    index_dtype: DType | None


class ByKeyOptions(NamedTuple):
    descending: bool
    paths: tuple[str, ...]
    """These name the leaves in messages. The inputs after `a` and `b` are each leaf of `a` and its partner of `b`."""

    def split(self, arrays: Sequence[T]) -> tuple[T, Iterator[tuple[T, T, T]]]:
        """From the arrays after `a` and `b`, returns the merged keys and each leaf's two inputs and output."""
        end = 2 * len(self.paths)
        return arrays[end], zip(arrays[:end:2], arrays[1:end:2], arrays[end + 1 :], strict=True)


def _merged_keys(a: Spec, b: Spec) -> Spec:
    require_numbers(a.dtype, "a")
    for name, keys in ("a", a), ("b", b):
        if not keys.shape:
            raise ValueError(f"{name} must have an axis to merge along, got a single number")
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"a and b must have the same shape but for the last axis, got {a.shape} and {b.shape}")
    return Spec((*a.shape[:-1], a.shape[-1] + b.shape[-1]), a.dtype)


def _merge_results(options: MergeOptions, a: Spec, b: Spec) -> list[Spec]:
    keys, index_dtype = _merged_keys(a, b), options.index_dtype
    if index_dtype is None:
        return [keys]
    if index_dtype is not INT32 and index_dtype is not INT64:
        raise TypeError(f"index_dtype must be int32 or int64, got {index_dtype}")
    if index_dtype is INT32 and keys.shape[-1] > 2**31:
        raise ValueError(f"index_dtype int32 cannot number {keys.shape[-1]} keys; use int64")
    return [keys, Spec(keys.shape, index_dtype)]


def _merge_by_key_results(options: ByKeyOptions, a: Spec, b: Spec, *leaves: Spec) -> list[Spec]:
    keys, axes = _merged_keys(a, b), len(a.shape)
    results = [keys]
    for path, a_leaf, b_leaf in zip(options.paths, leaves[::2], leaves[1::2], strict=True):
        for name, side, leaf in ("a", a, a_leaf), ("b", b, b_leaf):
            if leaf.shape[:axes] != side.shape:
                raise ValueError(
                    f"the shape of {name}_values{path} must begin with that of {name}, {side.shape}; got {leaf.shape}"
                )
        if a_leaf.shape[axes:] != b_leaf.shape[axes:]:
            raise ValueError(
                f"a_values{path} and b_values{path} must have entries of one shape, "
                f"got {a_leaf.shape[axes:]} and {b_leaf.shape[axes:]}"
            )
        results.append(Spec((*keys.shape, *a_leaf.shape[axes:]), a_leaf.dtype))
    return results


def _find_disorder_results(descending: bool, keys: Spec) -> list[Spec]:
    """The first flat position out of order, or -1, comes as two halves, since not every library has int64."""
    return [Spec((2,), INT32)]


def _fold(options: Any, *inputs: Spec) -> Folded:
    return Folded(options, [spec.shape for spec in inputs])


def _operation(name: str, results: Any, fold: Any = None) -> Operation:
    cpu, cuda = f"keysift.merging.cpu.merge:{name}", f"keysift.merging.cuda.plans:plan_{name}"
    return Operation(name, results, cpu=cpu, cuda=cuda, fold=fold)


MERGE = _operation("merge", _merge_results, _fold)
MERGE_BY_KEY = _operation("merge_by_key", _merge_by_key_results, _fold)
FIND_DISORDER = _operation("find_disorder", _find_disorder_results)
