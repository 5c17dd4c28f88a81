"""Reads the columns and frames of pandas, Polars and Arrow, through Narwhals, which is imported at first use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keysift.backends import literals, remedies
from keysift.backends.library import OPTIONAL
from keysift.core.dtypes import BY_NAME

Names = tuple[Any, ...]
_FILL = "fill them (`fillna`, `fill_null`), and pass `mask=` to skip them where the call has one, or drop them"


def read(value: Any, name: str) -> NDArray[Any] | None:
    """Returns a column as `[n]` and a frame as `[n, columns]`, with NaN for null; `None` for anything else."""
    opened = _open(value, name)
    if opened is None:
        return None
    if not hasattr(opened, "columns"):
        return _read_column(opened, name)
    labels = [f"column {label!r} of {name}" for label in names_of(value) or ()]
    arrays = [_read_column(column, label) for column, label in zip(opened.iter_columns(), labels, strict=True)]
    if not arrays:
        return np.empty((len(value), 0))
    for array, label in zip(arrays, labels, strict=True):
        if array.dtype.kind not in "biufc" and any(other.dtype.kind != array.dtype.kind for other in arrays):
            remedy = remedies.for_dtype(array.dtype, "convert the columns to one dtype")
            raise TypeError(f"{label} is {array.dtype}, which cannot share an array with the others; {remedy}")
    joined = np.column_stack(arrays)
    for array, label in zip(arrays, labels, strict=True):
        if array.dtype.kind in "iu" and (number := _first_rounded(array.flat, array, joined.dtype)) is not None:
            raise ValueError(
                f"{label} holds {number}, which would be rounded: the columns' dtypes have only {joined.dtype} in "
                "common; convert them to one integer dtype first, or join them into one key with `keysift.pack`"
            )
    return joined


def split(value: Any, name: str, first_row: bool = False) -> Any:
    """Returns a frame as a dict of arrays, a column as an array, and anything else as it is. Nulls are refused.

    With `first_row`, a frame's arrays are zeros in the form of one row.
    """
    opened = _open(value, name)
    if opened is None:
        return value
    if not hasattr(opened, "columns"):
        # A pandas column that NumPy backs has NaN, but no null beside it.
        if opened.null_count() and not (opened.dtype.is_float() and _is_numpy_backed(opened)):
            raise ValueError(f"{name} has missing entries, which a key cannot hold; {_FILL}")
        return _read_column(opened, name)
    labels = names_of(value) or []
    if len(set(labels)) < len(labels):
        raise ValueError(f"the columns of {name} must have distinct names, got {labels}")
    pairs = zip(labels, (opened.head(0) if first_row else opened).iter_columns(), strict=True)
    arrays = {label: split(column, f"column {label!r} of {name}") for label, column in pairs}
    return {label: np.zeros(array.shape[1:], array.dtype) for label, array in arrays.items()} if first_row else arrays


def _is_numpy_backed(column: Any) -> bool:
    return isinstance(getattr(column.to_native(), "dtype", None), np.dtype)


def refuse_nulls(value: Any, name: str, dtype: Any) -> None:
    """Explains why an argument that should be of `dtype` was read as floats, if nulls are the cause."""
    opened = _open(value, name)
    if opened is not None:
        for column in opened.iter_columns() if hasattr(opened, "columns") else [opened]:
            if not column.dtype.is_float() and np.isnan(_read_column(column, name)).any():
                raise ValueError(f"{name} has missing entries, which {dtype} cannot hold; {_FILL}")


def names_of(value: Any) -> list[Any] | None:
    """Returns the names of a frame's columns, and `None` for what is no frame."""
    if _is_array(value):
        return None
    import narwhals as nw

    pandas, arrow = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.MultiIndex):
        return [level if name is None else name for level, name in enumerate(value.names)]
    if pandas and isinstance(value, pandas.DataFrame):
        return list(value.columns)
    if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
        return list(value.schema.names)
    return getattr(_open(value, "a frame"), "columns", None)


def in_order_of(leader: Any, value: Any, leader_name: str, name: str) -> Any:
    """Returns `value`; or, if both are frames, its columns in the order of the leader's."""
    if (wanted := names_of(leader)) is None or (given := names_of(value)) is None or given == wanted:
        return value
    if len(given) != len(wanted) or set(given) != set(wanted) or len(set(given)) < len(given):
        raise ValueError(
            f"{name} must have the columns of {leader_name}, {wanted}, got {given}; "
            "rename them, or pass arrays to pair them by position"
        )
    array: Any = read(value, name)
    return array[:, [given.index(label) for label in wanted]]


def check_order(first: Names, value: Any, name: str) -> Names:
    """Refuses a frame that has the columns of a container's first one in another order. Returns the first's names."""
    given = tuple(names_of(value) or ())
    if given != first and set(given) == set(first):
        raise ValueError(f"{name} must have the columns {list(first)} in that order, as before; got {list(given)}")
    return first or given


def _is_array(value: Any) -> bool:
    """Returns whether it is surely no column, so that Narwhals need not be imported."""
    if value is None or isinstance(value, np.ndarray) or literals.is_literal(value):
        return True
    return any(library.is_instance(value, library.array_class) for library in OPTIONAL)


def _open(value: Any, name: str) -> Any:
    """Returns a Narwhals series or frame, or `None`."""
    if _is_array(value):
        return None
    import narwhals as nw

    # Narwhals takes series, chunked arrays and frames with distinct names. These are their close relatives.
    pandas, arrow = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.MultiIndex):
        value = value.to_frame(index=False, name=range(value.nlevels))
    elif pandas and isinstance(value, pandas.DataFrame):
        value = value.set_axis(range(value.shape[1]), axis=1)
    elif pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    elif arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
        value = arrow.table(value.columns, names=[str(position) for position in range(value.num_columns)])
    elif arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    opened = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(opened, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first")
    return opened if isinstance(opened, nw.Series | nw.DataFrame) else None


def _read_column(column: Any, name: str) -> NDArray[Any]:
    import narwhals as nw

    if column.dtype == nw.Int128 or column.dtype == nw.UInt128:
        raise TypeError(f"{name} is {column.dtype}, but integers have at most 64 bits; cast it first")
    if column.dtype == nw.Boolean and column.null_count():
        column = column.cast(nw.Float64)
    array: NDArray[Any] = column.to_numpy()
    if array.dtype.hasobject:
        example = next(iter(column.drop_nulls()), None)
        raise TypeError(f"{name} must hold numbers, got {column.dtype}; {remedies.for_object(example)}")
    if not column.dtype.is_float() and column.null_count():  # Arrow would give a dictionary's nulls some value.
        array = array.astype(np.float64 if array.dtype.kind in "biu" else array.dtype)
        array[column.is_null().to_numpy()] = "NaT" if array.dtype.kind in "mM" else np.nan
    # Integers become floats to make room for NaN, also in categories and nested columns.
    if not column.dtype.is_float() and (number := _first_rounded(_elements(column), array, array.dtype)) is not None:
        raise ValueError(f"{name} has missing entries, so it would be read as floats, which round {number}; {_FILL}")
    return array


def _first_rounded(numbers: Iterable[Any], array: NDArray[Any], native: np.dtype[Any]) -> int | None:
    """Returns the first of `numbers` that is an integer and changes in a dtype. `array` holds them roughly."""
    dtype = BY_NAME.get(np.finfo(native).dtype.name) if native.kind in "fc" else None
    if dtype is None or not literals.may_round(array, dtype):
        return None
    return next((int(number) for number in numbers if literals.is_rounded(number, dtype)), None)


def _elements(items: Any) -> Iterator[Any]:
    for item in items.values() if isinstance(items, dict) else items:
        if isinstance(item, Iterable):
            yield from _elements(item)
        else:
            yield item
