"""The operations behind `merge` and `merge_by_key`, with their checks of shapes and dtypes."""

from __future__ import annotations

from keysift.arrays import require_numbers
from keysift.core.dtypes import INT32, INT64, DType
from keysift.core.operation import Operation, Spec


def _merged_keys(a: Spec, b: Spec) -> Spec:
    require_numbers(a.dtype, "a")
    for name, keys in ("a", a), ("b", b):
        if not keys.shape:
            raise ValueError(f"{name} must have an axis to merge along, got a single number")
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"a and b must have the same shape but for the last axis, got {a.shape} and {b.shape}")
    return Spec((*a.shape[:-1], a.shape[-1] + b.shape[-1]), a.dtype)


def _merge_results(options: tuple[bool, DType | None], a: Spec, b: Spec) -> list[Spec]:
    keys, index_dtype = _merged_keys(a, b), options[1]
    if index_dtype is None:
        return [keys]
    if index_dtype is not INT32 and index_dtype is not INT64:
        raise TypeError(f"index_dtype must be int32 or int64, got {index_dtype}")
    if index_dtype is INT32 and keys.shape[-1] > 2**31:
        raise ValueError(f"index_dtype int32 cannot number {keys.shape[-1]} keys; use int64")
    return [keys, Spec(keys.shape, index_dtype)]


def _merge_by_key_results(options: tuple[bool, tuple[str, ...]], a: Spec, b: Spec, *leaves: Spec) -> list[Spec]:
    keys, axes = _merged_keys(a, b), len(a.shape)
    results = [keys]
    for path, a_leaf, b_leaf in zip(options[1], leaves[::2], leaves[1::2], strict=True):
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
    """The halves of one int64, which not every library has: the first flat position out of order, or -1."""
    return [Spec((2,), INT32)]


MERGE = Operation("merge", _merge_results, cpu="keysift.merging.cpu:merge", cuda="keysift.merging.cuda:plan_merge")
MERGE_BY_KEY = Operation(
    "merge_by_key",
    _merge_by_key_results,
    cpu="keysift.merging.cpu:merge_by_key",
    cuda="keysift.merging.cuda:plan_merge_by_key",
)
FIND_DISORDER = Operation(
    "find_disorder",
    _find_disorder_results,
    cpu="keysift.merging.cpu:find_disorder",
    cuda="keysift.merging.cuda:plan_find_disorder",
)
