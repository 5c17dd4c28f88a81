"""A queue of one capacity: its state, and the operations on it. It neither waits nor keeps anything on the host."""

from __future__ import annotations

from typing import Any, Generic

from typing_extensions import NamedTuple

from keysift.backends import (
    Array,
    Backend,
    as_count,
    as_mask,
    columns,
    is_literal,
    scalar_bits,
    trees,
)
from keysift.core.dtypes import INT32
from keysift.core.typing import A_co
from keysift.queueing.arguments import Batch, batch_length, require_capacity
from keysift.queueing.geometry import HEADER_WORDS, OVERFLOWED, Form, geometry_of
from keysift.queueing.ops import ADOPT, POP, PUSH, RESET, AdoptOptions, PopOptions


class Popped(NamedTuple, Generic[A_co]):
    """Holds the entries that `PriorityQueue.pop` or `peek` found, best first, and padding where they ran out.

    >>> queue = ks.PriorityQueue()
    >>> queue.push([2.5], [7])
    >>> keys, values, valid = queue.pop(2)
    >>> keys.tolist(), values.tolist(), valid.tolist()
    ([2.5, inf], [7, 0], [True, False])
    """

    keys: A_co
    """The keys are `[n]` or `[n, 2]`, padded with the worst key short of NaN."""
    values: Any
    """The values are `[n, ...]` arrays padded with zeros, in the pushed structure, or `None` if there are none."""
    valid: A_co
    """This mask is `[n]`, and false at the padding."""


class Store:
    """Runs a queue's operations on `state`, which is the header and the storage that `geometry.py` describes."""

    def __init__(self, backend: Backend, form: Form, structure: trees.Structure, state: list[Array]) -> None:
        self.backend = backend
        self.form = form
        self.structure = structure
        self.state = state
        self._names = trees.leaf_names(structure, "values")
        self._columns: list[columns.Names] = [()] * len(self._names)
        """The names of the columns in each leaf's first frame."""

    @classmethod
    def create(cls, backend: Backend, form: Form, structure: trees.Structure) -> Store:
        require_capacity(form.capacity, "capacity")
        shape = (geometry_of(form).words,)
        # Growth also copies unused bytes, which a GPU's sanitizer reports unless they were written once.
        storage = backend.full(shape, 0, INT32) if backend.on_gpu else backend.empty(shape, INT32)
        return cls(backend, form, structure, [backend.full((HEADER_WORDS,), 0, INT32), storage])

    def enlarged(self, capacity: int, is_empty: bool = False) -> Store:
        """Returns a copy with more room."""
        larger = self.create(self.backend, self.form._replace(capacity=capacity), self.structure)
        larger._columns = self._columns
        if not is_empty:
            self.backend.update(ADOPT, larger.state, self.state, AdoptOptions(larger.form, self.form))
        return larger

    def batch(self, keys: Any, values: Any, mask: Any) -> Batch:
        backend, form = self.backend, self.form
        keys = backend.asarray(keys, "keys", form.key_dtype)
        n = keys.shape[0] if keys.ndim == 1 and not form.key_shape else batch_length(keys, form.key_shape)
        if mask is not None:
            mask = as_mask(backend, mask, (n,))
        if values is None:
            if form.leaves:
                raise ValueError("values must be given, as this queue holds values; got None")
            return Batch(keys, mask, [])
        leaves = trees.flatten_like(values, self.structure, "values")
        for i, (shape, dtype) in enumerate(form.leaves):
            given = leaves[i]
            leaf = leaves[i] = backend.asarray(given, self._names[i], dtype)
            if leaf.shape != (n, *shape):
                raise ValueError(
                    f"{self._names[i]} must have shape {(n, *shape)}, one entry for each key; got {tuple(leaf.shape)}"
                )
            if shape and leaf is not given:
                self._columns[i] = columns.check_order(self._columns[i], given, self._names[i])
        return Batch(keys, mask, leaves)

    def push(self, batch: Batch) -> None:
        """Adds a batch. The caller makes room first, unless the queue is fixed and so drops its worst entries."""
        self.backend.update(PUSH, self.state, (batch.keys, batch.mask, *batch.leaves), self.form)

    def pop(self, n: Any, limit: Any = None) -> Popped:
        backend, dtype = self.backend, self.form.key_dtype
        by_value = limit is not None and is_literal(limit)
        bits = scalar_bits(limit, dtype, "limit") if by_value else 0
        array = None if limit is None or by_value else backend.asarray(limit, "limit", dtype)
        options = PopOptions(self.form, as_count(n, "n"), True, by_value)
        return self._popped(backend.update(POP, self.state, (array,), options, (bits,)))

    def peek(self, n: Any) -> Popped:
        options = PopOptions(self.form, as_count(n, "n"), False)
        return self._popped(self.backend.run(POP, (*self.state, None), options, (0,)))

    def _popped(self, outputs: list[Array]) -> Popped:
        return Popped(outputs[1], trees.unflatten(self.structure, outputs[2:]), outputs[0])

    def reset(self, overflowed: bool = False) -> None:
        self.backend.update(RESET, self.state, (), overflowed)

    @property
    def size(self) -> Array:
        return self.backend.copy(self.backend.view(self.state[0], self.backend.index_dtype)[:1]).reshape(())

    @property
    def overflowed(self) -> Array:
        return (self.state[0][OVERFLOWED : OVERFLOWED + 1] != 0).reshape(())
