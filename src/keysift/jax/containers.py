"""The three containers. Each method means what that of the mutable container does."""

from __future__ import annotations

from typing import Any, overload

from jax import Array
from typing_extensions import Unpack

from keysift import hashing, queueing
from keysift.backends import trees
from keysift.backends.jax.backend import backend_on
from keysift.core.typing import Evict, No, Reduce, Shape, Yes
from keysift.hashing.hash_map import InsertKeywords
from keysift.hashing.indexer import TimedKeywords
from keysift.jax.pytree import Immutable


class HashMap(Immutable):
    """`keysift.HashMap` with `grow=False`, as a pytree. Writes return the new map first. Only `items` waits.

    Inside a loop, or when donated, a write reuses the old map's memory; otherwise the old map stays valid.

    >>> m = ks.jax.HashMap(8, key_dtype="int32", value_dtype="float32")
    >>> m = m.insert([7, 7], [1.0, 2.0], reduce="sum")
    >>> m.get([7, 5]).tolist()
    [3.0, nan]
    """

    __slots__ = ()
    _MUTABLE = hashing.HashMap

    def __init__(
        self,
        capacity: int,
        *,
        key_dtype: Any,
        value_dtype: Any,
        key_shape: tuple[int, ...] = (),
        value_shape: tuple[int, ...] = (),
    ) -> None:
        shapes = {"key_shape": key_shape, "value_shape": () if value_shape is None else value_shape}
        self._create(capacity, key_dtype=key_dtype, value_dtype=value_dtype, **shapes)

    @overload
    def insert(self, keys: Any, values: Any, *, return_won: No = False, **kw: Unpack[InsertKeywords]) -> HashMap: ...
    @overload
    def insert(
        self, keys: Any, values: Any, *, return_won: Yes, **kw: Unpack[InsertKeywords]
    ) -> tuple[HashMap, Array]: ...
    @overload
    def insert(self, keys: Any, values: Any, *, return_won: bool, **kw: Unpack[InsertKeywords]) -> Any: ...
    def insert(
        self, keys: Any, values: Any, *, reduce: Reduce = "last", mask: Any = None, return_won: bool = False
    ) -> Any:
        """Return the new map, or with `return_won` the pair `(map, won)`."""
        changed, won = self._write("insert", keys, values, reduce=reduce, mask=mask, return_won=return_won)
        return (changed, won) if return_won else changed

    def erase(self, keys: Any, *, mask: Any = None) -> HashMap:
        """Return the map without `keys`."""
        return self._write("erase", keys, mask=mask)[0]

    def get(self, keys: Any, default: Any = None) -> Array:
        """Return the values of `keys`."""
        return self._read("get", keys, default)

    def find(self, keys: Any) -> hashing.Found[Array]:
        """Return the values of `keys`, and whether each is present."""
        return hashing.Found(*self._read("find", keys))

    def contains(self, keys: Any) -> Array:
        """Return whether each key is present."""
        return self._read("contains", keys)

    def items(self) -> tuple[Array, Array]:
        """Return all keys and their values, by ascending key. Waits for the GPU, and so cannot be traced."""
        keys, values = self._open().items()
        return keys, values


class Indexer(Immutable):
    """`keysift.Indexer` with `grow=False`, as a pytree. `insert` returns the new indexer first. Only `keys` waits.

    >>> ix, ids = ks.jax.Indexer(8, key_dtype="int32").insert([70, 10, 70])
    >>> ids.tolist(), ix.lookup([10, 5]).tolist()
    ([0, 1, 0], [1, -1])
    """

    __slots__ = ()
    _MUTABLE = hashing.Indexer

    def __init__(
        self, capacity: int, *, key_dtype: Any, key_shape: tuple[int, ...] = (), evict: Evict | None = None,
        min_idle: int = 1,
    ) -> None:  # fmt: skip
        self._create(capacity, key_dtype=key_dtype, key_shape=key_shape, evict=evict, min_idle=min_idle)

    @overload
    def insert(
        self, keys: Any, *, return_new: No = False, return_evicted: No = False, **kw: Unpack[TimedKeywords]
    ) -> tuple[Indexer, Array]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: Yes, return_evicted: No = False, **kw: Unpack[TimedKeywords]
    ) -> tuple[Indexer, Array, Array]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: No = False, return_evicted: Yes, **kw: Unpack[TimedKeywords]
    ) -> tuple[Indexer, Array, hashing.Evicted[Array]]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: Yes, return_evicted: Yes, **kw: Unpack[TimedKeywords]
    ) -> tuple[Indexer, Array, Array, hashing.Evicted[Array]]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: bool = ..., return_evicted: bool = ..., **kw: Unpack[TimedKeywords]
    ) -> Any: ...
    def insert(
        self, keys: Any, *, mask: Any = None, return_new: bool = False, now: Any = None, return_evicted: bool = False
    ) -> tuple[Any, ...]:
        """Return `(indexer, ids)`, followed by `new` with `return_new`, and by an `Evicted` with `return_evicted`."""
        options = {"return_new": return_new, "return_evicted": return_evicted}
        changed, result = self._write("insert", keys, mask=mask, now=now, **options)
        return (changed, *result) if return_new or return_evicted else (changed, result)

    @property
    def clock(self) -> Any:
        """The time of the latest `insert`, as a 0-d array; `None` without `evict`."""
        return self._read("clock")

    def usage(self, ids: Any) -> hashing.Usage[Array]:
        """Return when and how often each of `ids` was used; zeros where one has no key."""
        return hashing.Usage(*self._read("usage", ids))

    def halve_uses(self) -> Indexer:
        """Return the indexer with the `uses` of every key halved."""
        return self._write("halve_uses")[0]

    def lookup(self, keys: Any) -> Array:
        """Return the ids of `keys`, with -1 for unknown ones."""
        return self._read("lookup", keys)

    def decode(self, ids: Any) -> Array:
        """Return the keys of `ids`, with zeros where an id has none."""
        return self._read("decode", ids)

    def index_select(self, table: Any, keys: Any, dim: int = 0, *, default: Any = None) -> Array:
        """Return the slices of `table` at the ids of `keys`. It can be traced only with a `default`."""
        return self._open().index_select(table, keys, dim, default=default)

    def keys(self) -> Array:
        """Return all keys, by id. Waits for the GPU, and so cannot be traced."""
        return self._open().keys()


class PriorityQueue(Immutable):
    """`keysift.PriorityQueue` with `grow=False`, as a pytree. Writes return the new queue first. No call waits.

    Without `value_like` it holds keys alone. With `key_shape=(2,)` its keys are pairs, which need no x64.

    >>> q = ks.jax.PriorityQueue(8, key_dtype="float32", value_like=0).push([3.0, 1.0], [30, 10])
    >>> q, popped = q.pop(1)
    >>> popped.values.tolist(), len(q)
    ([10], 1)
    """

    __slots__ = ()
    _MUTABLE = queueing.PriorityQueue

    def __init__(
        self, capacity: int, *, key_dtype: Any, value_like: Any = None, largest: bool = False, key_shape: Shape = ()
    ) -> None:
        backend = backend_on(None)
        leaves, structure = trees.flatten(value_like)
        examples = trees.unflatten(structure, [backend.asarray(leaf, "value_like") for leaf in leaves])
        self._create(capacity, key_dtype=key_dtype, value_like=examples, largest=largest, key_shape=key_shape)

    def push(self, keys: Any, values: Any = None, *, mask: Any = None) -> PriorityQueue:
        """Return the queue with these entries added; if it is full, its best `capacity` ones."""
        return self._write("push", keys, values, mask=mask)[0]

    def pop(self, n: int, *, limit: Any = None) -> tuple[PriorityQueue, queueing.Popped[Array]]:
        """Return the queue without its `n` best entries, and those entries."""
        return self._write("pop", n, limit=limit)

    def peek(self, n: int) -> queueing.Popped[Array]:
        """Return the `n` best entries."""
        return queueing.Popped(*self._read("peek", n))
