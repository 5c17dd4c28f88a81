"""The distinct keys of an array, in order of first appearance."""

from __future__ import annotations

from typing import Any, overload

from keysift.backends import Array, Backend, as_flag, backend_of, untraced
from keysift.core.typing import A, Like, No, Shape, Yes
from keysift.hashing import arguments
from keysift.hashing.geometry import Schema
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import Table


def assign_ids_alone(
    backend: Backend, keys: Array, key_shape: tuple[int, ...], mask: Array | None = None, return_new: bool = False
) -> tuple[Table, Array, Array | None]:
    """Returns a new table that holds only these keys, their ids, and on request the mask of first occurrences."""
    n = arguments.length_of_write(batch_shape(keys.shape, key_shape))
    empty = Table.create(backend, Schema(backend.dtype(keys), key_shape, backend.index_dtype, None), 0)
    table = empty.with_room(keys, mask, n)[0] if n > empty.geometry.capacity else empty
    ids, new = table.assign_ids(keys, mask, return_new)
    return table, ids, new


@overload
def unique(
    keys: Like[A], *, return_index: No = ..., return_inverse: No = ..., return_counts: No = ..., key_shape: Shape = ()
) -> A: ...
@overload
def unique(
    keys: Like[A], *, return_index: Yes, return_inverse: bool = ..., return_counts: bool = ..., key_shape: Shape = ()
) -> tuple[A, ...]: ...
@overload
def unique(
    keys: Like[A], *, return_index: bool = ..., return_inverse: Yes, return_counts: bool = ..., key_shape: Shape = ()
) -> tuple[A, ...]: ...
@overload
def unique(
    keys: Like[A], *, return_index: bool = ..., return_inverse: bool = ..., return_counts: Yes, key_shape: Shape = ()
) -> tuple[A, ...]: ...
@overload
def unique(
    keys: Like[Any],
    *,
    return_index: bool = ...,
    return_inverse: bool = ...,
    return_counts: bool = ...,
    key_shape: Shape = (),
) -> Any: ...
@untraced
def unique(
    keys: Any,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    key_shape: Shape = (),
) -> Array | tuple[Array, ...]:
    """Return the distinct keys as `numpy.unique` does, but in order of first appearance. Waits for the GPU.

    The result is the distinct keys, followed by what is asked for: the flat position of each one's first occurrence,
    the ids of `keys` in the batch's shape, and how often each occurs. With `key_shape`, the last axes are one key.

    >>> [part.tolist() for part in ks.unique([8, 3, 8, 5, 3, 3], return_inverse=True, return_counts=True)]
    [[8, 3, 5], [0, 1, 0, 2, 1, 1], [2, 3, 1]]
    """
    return_index = as_flag(return_index, "return_index")
    return_inverse = as_flag(return_inverse, "return_inverse")
    return_counts = as_flag(return_counts, "return_counts")
    backend, key_shape = backend_of(keys, "keys"), arguments.as_item_shape(key_shape, "key_shape")
    if backend.is_traced(keys):
        raise TypeError(
            "unique needs a real tensor or array, as the length of its result depends on the data, but keys is being "
            "traced; use an Indexer (in JAX, keysift.jax.Indexer)"
        )
    keys = arguments.take_keys(backend, keys, None, key_shape)

    table, ids, new = assign_ids_alone(backend, keys, key_shape, return_new=return_index or return_counts)
    count = table.count()
    results = [table.keys(count)]
    del table
    index = None if new is None else backend.nonzero(new.reshape(-1))
    if return_index:
        results.append(index)
    if return_inverse:
        results.append(ids)
    if return_counts:
        tally = Table.create(backend, Schema(backend.index_dtype, (), backend.index_dtype, ()), count)
        tally.insert(ids, None, (None, 1), "sum")
        results.append(tally.lookup(backend.select(ids.reshape(-1), index), None)[0])
    return results[0] if len(results) == 1 else tuple(results)
