"""The distinct keys of an array, in order of first appearance."""

from __future__ import annotations

from typing import Any, overload

from keysift.backends import Array, Backend, as_flag, backend_of, untraced
from keysift.core.typing import A, Like, No, Shape, Yes
from keysift.hashing import arguments
from keysift.hashing.geometry import Schema
from keysift.hashing.ops import UNIQUE, UniqueOptions, batch_shape
from keysift.hashing.table import Table, seed_for

_MOST_UNUSED = 1 << 20


def factorize(
    backend: Backend, schema: Schema, keys: Array, return_index: bool = False, return_inverse: bool = False,
    return_counts: bool = False, trial: int = 0,
) -> list[Array]:  # fmt: skip
    """Returns the four results of `unique`, with `None` for those not asked for; or none if the `trial` fails."""
    options = UniqueOptions(schema, return_index, return_inverse, return_counts, trial)
    distinct, index, inverse, counts, found = backend.run(UNIQUE, (keys,), options, (seed_for(backend),))
    if (count := int(found)) < 0:
        return []
    if count < distinct.shape[0]:
        # On a GPU, a copy takes longer than a short call's kernel. A view keeps the unused room alive.
        copies = not backend.on_gpu or (distinct.shape[0] - count) * schema.key_width > _MOST_UNUSED
        distinct, index, counts = [
            array if array is None else backend.copy(array[:count]) if copies else array[:count]
            for array in (distinct, index, counts)
        ]
    return [distinct, index, inverse, counts]


def assign_ids_alone(
    backend: Backend, keys: Array, key_shape: tuple[int, ...], mask: Array | None = None, return_new: bool = False
) -> tuple[Table, Array, Array | None]:
    """Returns a new table that holds only these keys, their ids, and on request the mask of first occurrences."""
    n = arguments.length_of_write(batch_shape(keys.shape, key_shape))
    empty = Table.create(backend, Schema(backend.dtype(keys), key_shape, backend.index_dtype, None), 0)
    table = empty.with_room(keys, mask, n, is_empty=True)[0] if n > empty.geometry.capacity else empty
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
    arguments.length_of_write(batch_shape(keys.shape, key_shape))

    schema = Schema(backend.dtype(keys), key_shape, backend.index_dtype, None)
    asked = factorize(backend, schema, keys, return_index, return_inverse, return_counts)
    results = [result for result in asked if result is not None]
    return results[0] if len(results) == 1 else tuple(results)
