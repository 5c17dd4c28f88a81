"""Brings the arguments of top-k and of `segment_sample` to a backend, and checks those that `check` asks for."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.backends import Array, Backend, as_count, backend_of, is_literal, wants_check
from keysift.core.dtypes import FLOAT64, INT64


def take_k(backend: Backend, k: Any, rows: int) -> tuple[int, Array | None]:
    """Returns a mask's `k` as one integer, or as an array with one for each row."""
    if isinstance(k, list | tuple | range):
        return 0, take_integers(backend, k, "k")
    if is_literal(k) or not hasattr(k, "__array__"):
        return as_count(k, "k", sizes_memory=False), None
    row_k = backend.asarray(k, "k")
    return 0, row_k if row_k.ndim else backend.broadcast(row_k, (rows,))


def take_integers(backend: Backend, value: Any, name: str) -> Array:
    return backend.asarray(value, name, INT64 if is_literal(value) else None)


def take_rows(
    backend: Backend, row_ptr: Any, rows: Any, check: bool | None, name: str, edges: int | None
) -> tuple[Array, Array | None]:
    """Returns `row_ptr` and `rows`. No row may end past `edges`, if that is known; errors call it `name`."""
    taken = backend.asarray(row_ptr, "row_ptr")
    if rows is None and check is None and backend.on_gpu and taken is row_ptr:  # It is on the GPU, so is not checked.
        return taken, None
    wanted = None if rows is None else take_integers(backend, rows, "rows")
    checks_bounds = wants_check(check, row_ptr, "row_ptr") and edges is not None
    if rows is None:
        if checks_bounds and (bounds := _to_check(row_ptr, "row_ptr")).size:
            _check_bounds(bounds[:-1], bounds[1:], range(bounds.size), name, edges)
    elif wants_check(check, rows, "rows") and backend.dtype(wanted).is_integer and taken.ndim == 1 and taken.shape[0]:
        numbers = _check_ids(rows, "rows", taken.shape[0] - 1, "len(row_ptr) - 1")
        if checks_bounds and (bounds := _to_check(row_ptr, "row_ptr")).size:
            numbers = numbers[numbers >= 0].astype(np.int64, copy=False)
            _check_bounds(bounds[numbers], bounds[1:][numbers], numbers, name, edges)
    return taken, wanted


def take_groups(backend: Backend, groups: Any, num_groups: int, check: bool | None) -> Array:
    taken = take_integers(backend, groups, "groups")
    if wants_check(check, groups, "groups") and backend.dtype(taken).is_integer:
        _check_ids(groups, "groups", num_groups, "num_groups")
    return taken


def _check_bounds(begins: Any, ends: Any, rows: Any, name: str, edges: int | None) -> None:
    for step, bounds in enumerate((begins, ends) if begins.dtype.kind == "f" else ()):
        if (at := _first(bounds != np.floor(bounds))) is not None:
            raise ValueError(f"row_ptr must hold whole numbers, got row_ptr[{rows[at] + step}] = {bounds[at]}")
    if (at := _first(ends < begins)) is not None:
        raise ValueError(f"row_ptr must never decrease, got row_ptr[{rows[at]}] = {begins[at]} and then {ends[at]}")
    if begins.size:
        low, high = (begins[0], ends[-1]) if isinstance(rows, range) else (begins.min(), ends.max())
        if low.item() < 0 or high.item() > edges:
            raise ValueError(f"row_ptr must stay between 0 and {name} = {edges}, got {low} to {high}")


def _check_ids(value: Any, name: str, limit: int, limit_name: str) -> Any:
    ids = _to_check(value, name)
    if ids.size and (ids.min().item() < -1 or ids.max().item() >= limit):
        at = int(ids.argmin() if ids.min().item() < -1 else ids.argmax())
        raise ValueError(
            f"{name} must hold ids below {limit_name} = {limit}, or -1 to skip, got {name}[{at}] = {ids[at]}"
        )
    return ids


def _to_check(value: Any, name: str) -> Any:
    """Returns an argument's numbers in NumPy; none if it has a wrong shape or dtype, which the operation reports."""
    backend = backend_of(value, name)
    array = backend.asarray(value, name)
    dtype = backend.dtype(array)
    if array.ndim != 1 or not dtype.is_number:
        return np.empty(0)
    return backend.to_numpy(backend.cast(array, FLOAT64) if dtype.is_float else array)


def _first(faults: Any) -> int | None:
    return int(faults.argmax()) if faults.any() else None
