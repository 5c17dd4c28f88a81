"""The mutable queue: settling its types, growth, and copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keysift.backends import (
    Array,
    Backend,
    as_count,
    as_dtype,
    as_flag,
    backend_on,
    is_literal,
    trees,
)
from keysift.container import Container, locked, traceable
from keysift.core.dtypes import BOOL, INT64, DType
from keysift.core.operation import Spec
from keysift.core.typing import Shape
from keysift.queueing.arguments import (
    as_key_shape,
    describe_values,
    is_empty_push,
    key_dtype_of,
    require_capacity,
    require_key_dtype,
    saved_batch,
)
from keysift.queueing.geometry import MAX_CAPACITY, Form, Leaves
from keysift.queueing.store import Popped, Store


def _popped_specs(queue: Any, n: int, **_: Any) -> list[Spec]:
    values = [Spec((n, *shape), dtype) for shape, dtype in queue._values[1]]
    return [Spec((n, *queue._key_shape), queue._key_dtype), *values, Spec((n,), BOOL)]


def _as_popped(queue: Any, arrays: list[Array]) -> Any:
    return Popped(arrays[0], trees.unflatten(queue._values[0], arrays[1:-1]), arrays[-1])


class PriorityQueue(Container):
    """A priority queue that pushes and pops whole batches. Equal keys leave in their order of arrival.

    Args:
        capacity: How many entries to make room for. With `grow=False`, the most that it holds.
        key_dtype: Any integer or floating-point dtype; by default that of the first push.
        value_like: One entry's values, without the batch axis: an array, a number, or a pytree of those. By default
            the first push settles them. `()` declares that there are none.
        device: By default that of the first push.
        grow: If false, no call waits or reallocates, and a full queue keeps its best entries, as a beam does.
        largest: Whether the largest key is the best, instead of the smallest. NaN is the largest of all.
        key_shape: With `(2,)`, keys are `[n, 2]` pairs of a dtype of at most 4 bytes, ordered by the first and then by
            the second.

    >>> queue = ks.PriorityQueue()
    >>> queue.push([3.0, 1.0, 2.0], {"node": [30, 10, 20]})
    >>> queue.pop(2).values["node"].tolist()
    [10, 20]
    """

    _saved_as = "PriorityQueue"

    def __init__(
        self,
        capacity: int | None = None,
        *,
        key_dtype: Any = None,
        value_like: Any = None,
        device: Any = None,
        grow: bool = True,
        largest: bool = False,
        key_shape: Shape = (),
    ) -> None:
        examples = trees.flatten(value_like)[0]
        super().__init__(capacity, grow, device, key_dtype, *(getattr(leaf, "dtype", None) for leaf in examples))
        require_capacity(self._capacity, "capacity")
        self._largest = as_flag(largest, "largest")
        self._key_shape = as_key_shape(key_shape)
        self._key_dtype = None if key_dtype is None else as_dtype(key_dtype, "key_dtype")
        if self._key_dtype:
            require_key_dtype(self._key_dtype, self._key_shape, "key_dtype")
        self._values = None if value_like is None else describe_values(value_like, "value_like", 0, self._backend)
        self._store: Store | None = None
        self._most = 0  # A growing queue holds at most this many entries.
        self._allocate_if_settled()

    @traceable(lambda *_, **__: [])
    def push(self, keys: Any, values: Any = None, *, mask: Any = None) -> None:
        """Add the entries where `mask` is true. Waits for the GPU only if the queue grows and may be out of room.

        `keys` is `[n]` or `[n, 2]`, in any order, and `mask` is `[n]`. `values` is an `[n, ...]` array, or a
        pytree of those.

        >>> queue = ks.PriorityQueue(2, grow=False)
        >>> queue.push([4, 1, 0, 3], mask=[True, True, False, True])
        >>> queue.pop(2).keys.tolist(), bool(queue.overflowed)
        ([1, 3], True)
        """
        self._refuse_capture()
        if is_empty_push(keys, values, mask):
            return
        store = self._store or self._first_store(keys, values)
        batch = store.batch(keys, values, mask)
        most = self._most + batch.keys.shape[0]
        if self._grow and most > store.form.capacity:
            held = self._most and int(store.size)
            most = held + batch.unmasked()
            if most > store.form.capacity:
                require_capacity(most, "keys")
                store = store.enlarged(min(most + most // 2, MAX_CAPACITY), is_empty=not held)
        self._most = max(self._most, most)
        store.push(batch)
        if store is not self._store:
            self._keep(store)
        self._most = most

    @traceable(_popped_specs, _as_popped)
    def pop(self, n: int, *, limit: Any = None) -> Popped:
        """Remove the `n` best entries, but none worse than `limit`, a number or a 0-d array. Does not wait.

        Of a pair, only the first number is compared with `limit`.

        >>> queue = ks.PriorityQueue()
        >>> queue.push([5, 1, 3])
        >>> queue.pop(3, limit=3).valid.tolist()
        [True, True, False]
        """
        self._refuse_capture()
        popped = (self._store or self._stand_in(limit)).pop(n, limit)
        if limit is None:
            self._most = max(0, self._most - int(n))
        return popped

    @traceable(_popped_specs, _as_popped)
    def peek(self, n: int) -> Popped:
        """Return what `pop(n)` would return, without removing it. Does not wait for the GPU.

        >>> queue = ks.PriorityQueue(largest=True)
        >>> queue.push([5, 1, 3])
        >>> queue.peek(2).keys.tolist(), len(queue)
        ([5, 3], 3)
        """
        return (self._store or self._stand_in()).peek(n)

    @traceable(lambda *_, **__: [])
    def clear(self) -> None:
        """Remove all entries and reset `overflowed`. Keeps the storage, and does not wait for the GPU.

        >>> queue = ks.PriorityQueue()
        >>> queue.push([5, 1, 3])
        >>> queue.clear()
        >>> len(queue)
        0
        """
        self._refuse_capture()
        if self._store:
            self._store.reset()
        self._most = 0

    @locked
    def reserve(self, n: int) -> None:
        """Raise the capacity to at least `n`, also in a fixed queue. May wait for the GPU and move the storage.

        >>> queue = ks.PriorityQueue()
        >>> queue.reserve(1000)
        >>> queue.capacity
        1000
        """
        n = as_count(n, "n")
        require_capacity(n, "n")
        if n > self._capacity:
            if self._store:
                _refuse_allocation(self._store.backend, "reserve cannot be captured; call it before")
                self._keep(self._store.enlarged(n))
            self._capacity = n

    @property
    def capacity(self) -> int:
        """How many entries there is room for."""
        return self._capacity

    @property
    @traceable(lambda self: [Spec((), INT64)])
    def size(self) -> Array:
        """The number of entries, as a new 0-d array. Does not wait for the GPU."""
        return (self._store or self._stand_in()).size

    @property
    @traceable(lambda self: [Spec((), BOOL)])
    def overflowed(self) -> Array:
        """Whether a fixed queue dropped an entry since `clear`, as a new 0-d array. Does not wait for the GPU."""
        return (self._store or self._stand_in()).overflowed

    def __repr__(self) -> str:
        """Waits for the GPU."""
        parts = [f"size={len(self)}", f"capacity={self._capacity}", f"key_dtype={self._key_dtype}"]
        if self._key_shape:
            parts.append(f"key_shape={self._key_shape}")
        if self._values and self._values[1]:
            leaves = [f"{dtype}{list(shape) or ''}" for shape, dtype in self._values[1]]
            parts.append(f"values=({', '.join(leaves)})")
        parts += [f"device={self.device}", f"grow={self._grow}", f"largest={self._largest}"]
        return f"PriorityQueue({', '.join(parts)})"

    # Settling

    def _has_dtypes(self) -> bool:
        return self._key_dtype is not None and self._values is not None

    def _form(self, key_dtype: DType, leaves: Leaves) -> Form:
        return Form(self._capacity, not self._grow, self._largest, key_dtype, leaves, self._key_shape)

    def _create(self, backend: Backend, key_dtype: DType, structure: trees.Structure, leaves: Leaves) -> Store:
        return Store.create(backend, self._form(key_dtype, leaves), structure)

    def _allocate_if_settled(self) -> None:
        if self._backend and self._key_dtype and self._values:
            self._keep(self._create(self._backend, self._key_dtype, *self._values))

    def _first_store(self, keys: Any, values: Any) -> Store:
        backend = self._backend_for(keys, "keys")
        _refuse_allocation(backend, _UNSETTLED)
        key_dtype = self._key_dtype or key_dtype_of(keys, self._key_shape, "keys", backend)
        return self._create(backend, key_dtype, *(self._values or describe_values(values, "values", 1, backend)))

    def _stand_in(self, limit: Any = None) -> Store:
        """Returns an empty store that answers reads while the types are open."""
        backend = self._backend or backend_on(self._library, "cpu")
        _refuse_allocation(backend, _UNSETTLED)
        example = 0.0 if limit is None or is_literal(limit) else limit
        key_dtype = self._key_dtype or key_dtype_of(example, self._key_shape, "limit", backend)
        structure, leaves = self._values or (trees.NONE, ())
        return Store.create(backend, Form(0, False, self._largest, key_dtype, leaves, self._key_shape), structure)

    def _keep(self, store: Store) -> None:
        if self._backend is None:
            self._settle(store.backend)
        self._store, self._capacity = store, store.form.capacity
        self._key_dtype, self._values = store.form.key_dtype, (store.structure, store.form.leaves)

    # For keysift.jax

    def _allocate_in(self, backend: Backend) -> None:
        self._values = self._values or (trees.NONE, ())
        self._settle(backend)
        self._allocate_if_settled()

    def _rebind(self, backend: Backend, state: list[Array]) -> None:
        self._store = Store(backend, *self._signature(), state)

    def _signature(self) -> tuple[Form, trees.Structure]:
        assert self._store
        return self._store.form, self._store.structure

    # Copies

    def _arrays(self) -> Sequence[Array]:
        return self._store.state if self._store else ()

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The contents are the entries, best first: `keys`, and `values.0` and so on for the leaves."""
        structure, leaves = self._values or (None, None)
        settings = {
            "capacity": self._capacity,
            "grow": self._grow,
            "largest": self._largest,
            "overflowed": bool(self._store and self._store.overflowed),
            "key_dtype": self._key_dtype,
            "structure": structure,
            "leaves": leaves,
            **({"key_shape": self._key_shape} if self._key_shape else {}),
        }
        if self._store is None:
            return settings, {}
        keys, values, _ = self._store.peek(int(self._store.size))
        leaves_by_name = {f"values.{i}": leaf for i, leaf in enumerate(trees.flatten(values)[0])}
        return settings, {"keys": keys, **leaves_by_name}

    @classmethod
    def _restore(cls, settings: dict[str, Any], contents: dict[str, Array], backend: Backend | None) -> PriorityQueue:
        options = {name: settings[name] for name in ("capacity", "key_dtype", "grow", "largest")}
        queue = cls(**options, key_shape=settings.get("key_shape", ()))
        if settings["structure"] is not None:
            queue._values = settings["structure"], settings["leaves"]
            if len(trees.leaf_names(settings["structure"], "values")) != len(settings["leaves"]):
                raise ValueError("the values' structure and their leaves disagree")
        if backend is not None:
            queue._settle(backend)
        batch = None
        if contents:
            if not (backend and queue._key_dtype and queue._values and "keys" in contents):
                raise ValueError("a queue with entries must have keys, and say what its dtypes are")
            batch = saved_batch(backend, queue._form(queue._key_dtype, queue._values[1]), contents)
        queue._allocate_if_settled()
        if batch and queue._store:
            queue._store.reset(as_flag(settings["overflowed"], "overflowed"))
            queue._store.push(batch)
            queue._most = len(batch.keys)
        return queue


_UNSETTLED = (
    "a PriorityQueue cannot be captured before its types are settled; "
    "give key_dtype, value_like (`()` for none) and device, or push once before"
)


def _refuse_allocation(backend: Backend, message: str) -> None:
    """Raises during capture, because a graph that allocated the state would reset it in each replay."""
    if backend.is_capturing():
        raise RuntimeError(message)
