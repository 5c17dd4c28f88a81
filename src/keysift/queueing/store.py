"""A queue of one capacity: its state, and the operations on it. It neither waits nor keeps anything on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

from keysift.arrays import (
    Array,
    Place,
    as_count,
    columns,
    is_literal,
    place_of,
    require_numbers,
    scalar_bits,
    take_mask,
    trees,
)
from keysift.core.dtypes import BOOL, INT32
from keysift.core.operation import Operation, Spec
from keysift.queueing.geometry import HEADER_WORDS, MAX_CAPACITY, OVERFLOWED, Form, Leaves, geometry_of

MAX_LEAVES = 127
"""Their addresses must fit in a kernel's parameters."""


class Popped(NamedTuple):
    """The entries that `PriorityQueue.pop` or `peek` found, best first, and padding where they ran out.

    >>> queue = ks.PriorityQueue()
    >>> queue.push([2.5], [7])
    >>> keys, values, valid = queue.pop(2)
    >>> keys.tolist(), values.tolist(), valid.tolist()
    ([2.5, inf], [7, 0], [True, False])
    """

    keys: Array
    """`[n]`; padded with the worst key short of NaN."""
    values: Any
    """What was pushed, as `[n, ...]` arrays padded with zeros; `None` in a queue of keys alone."""
    valid: Array
    """`[n]`; false at the padding."""


def _no_results(options: Any, *inputs: Spec | None) -> list[Spec]:
    return []


def _taken(options: tuple[Form, int], header: Spec, storage: Spec, limit: Spec | None) -> list[Spec]:
    form, n = Form(*options[0]), options[1]
    if limit is not None and limit.shape:
        raise ValueError(f"limit must be a number or a 0-d array, got shape {limit.shape}")
    return [Spec((n,), BOOL), Spec((n,), form.key_dtype), *(Spec((n, *shape), dtype) for shape, dtype in form.leaves)]


def _operation(name: str, results: Any = _no_results) -> Operation:
    cpu, cuda = f"keysift.queueing.cpu:{name}", f"keysift.queueing.cuda:plan_{name}"
    return Operation(f"queue_{name}", results, cpu=cpu, cuda=cuda)


PUSH = _operation("push")
POP = _operation("pop", _taken)
PEEK = _operation("peek", _taken)
RESET = _operation("reset")
ADOPT = _operation("adopt")


class Batch(NamedTuple):
    """The arguments of a push, checked and converted."""

    keys: Array
    mask: Array | None
    leaves: list[Array]


class Store:
    """`state` is the header and the storage that `geometry.py` describes."""

    def __init__(self, place: Place, form: Form, structure: trees.Structure, state: list[Array]) -> None:
        self.place = place
        self.form = form
        self.structure = structure
        self.state = state
        self._names = trees.leaf_names(structure, "values")
        self._columns: list[columns.Names] = [()] * len(self._names)
        """The names of the columns in each leaf's first frame."""

    @classmethod
    def create(cls, place: Place, form: Form, structure: trees.Structure) -> Store:
        require_capacity(form.capacity, "capacity")
        shape = (geometry_of(form).words,)
        # Growth also copies unused bytes, which a GPU's sanitizer reports unless they were written once.
        storage = place.full(shape, 0, INT32) if place.on_gpu else place.empty(shape, INT32)
        return cls(place, form, structure, [place.full((HEADER_WORDS,), 0, INT32), storage])

    def enlarged(self, capacity: int) -> Store:
        """A copy with more room."""
        larger = self.create(self.place, self.form._replace(capacity=capacity), self.structure)
        larger._columns = self._columns
        self.place.update(ADOPT, larger.state, self.state, (larger.form, self.form))
        return larger

    def batch(self, keys: Any, values: Any, mask: Any) -> Batch:
        place, form = self.place, self.form
        keys = place.take(keys, "keys", form.key_dtype)
        n = batch_length(keys)
        mask = take_mask(place, mask, (n,))
        if values is None:
            if form.leaves:
                raise ValueError("values must be given, as this queue holds values; got None")
            return Batch(keys, mask, [])
        leaves = trees.flatten_like(values, self.structure, "values")
        for i, (shape, dtype) in enumerate(form.leaves):
            given = leaves[i]
            leaf = leaves[i] = place.take(given, self._names[i], dtype)
            if leaf.shape != (n, *shape):
                raise ValueError(
                    f"{self._names[i]} must have shape {(n, *shape)}, one entry for each key; got {tuple(leaf.shape)}"
                )
            if shape and leaf is not given:
                self._columns[i] = columns.check_order(self._columns[i], given, self._names[i])
        return Batch(keys, mask, leaves)

    def push(self, batch: Batch) -> None:
        """Unless the form evicts, the entries must fit."""
        self.place.update(PUSH, self.state, (batch.keys, batch.mask, *batch.leaves), self.form)

    def pop(self, n: Any, limit: Any = None) -> Popped:
        place, dtype = self.place, self.form.key_dtype
        if limit is None:
            array, scalars = None, (0, 0)
        elif is_literal(limit):
            array, scalars = None, (1, scalar_bits(limit, dtype, "limit"))
        else:
            array, scalars = place.take(limit, "limit", dtype), (0, 0)
        return self._popped(place.update(POP, self.state, (array,), (self.form, as_count(n, "n")), scalars))

    def peek(self, n: Any) -> Popped:
        return self._popped(self.place.run(PEEK, (*self.state, None), (self.form, as_count(n, "n")), (0, 0)))

    def _popped(self, outputs: list[Array]) -> Popped:
        return Popped(outputs[1], trees.unflatten(self.structure, outputs[2:]), outputs[0])

    def reset(self, overflowed: bool = False) -> None:
        self.place.update(RESET, self.state, (), overflowed)

    @property
    def size(self) -> Array:
        return self.place.copy(self.place.view(self.state[0], self.place.index_dtype)[:1]).reshape(())

    @property
    def overflowed(self) -> Array:
        return (self.state[0][OVERFLOWED : OVERFLOWED + 1] != 0).reshape(())


def require_capacity(capacity: int, name: str) -> None:
    if capacity > MAX_CAPACITY:
        raise ValueError(f"{name} asks for {capacity:,} entries, but a queue holds at most {MAX_CAPACITY:,}")


def batch_length(keys: Array) -> Any:
    if keys.ndim != 1:
        raise ValueError(f"keys must have one axis, got shape {tuple(keys.shape)}")
    return keys.shape[0]


def spec_of(value: Any, name: str, place: Place | None) -> Spec:
    """Python numbers get the dtype that `place` gives them."""
    if place is None or not is_literal(value):
        place = place_of(value, name)
    return place.spec(place.take(value, name))


def describe_values(tree: Any, name: str, batch_axes: int, place: Place | None) -> tuple[trees.Structure, Leaves]:
    """The structure and the leaves of one entry's values, from an example with 0 or 1 batch axes."""
    leaves, structure = trees.flatten(tree)
    if len(leaves) > MAX_LEAVES:
        raise ValueError(f"{name} may hold at most {MAX_LEAVES} arrays, got {len(leaves)}; stack some of them")
    described = []
    for leaf, leaf_name in zip(leaves, trees.leaf_names(structure, name), strict=True):
        shape, dtype = spec_of(leaf, leaf_name, place)
        if dtype is not BOOL:
            require_numbers(dtype, leaf_name)
        described.append((shape[batch_axes:], dtype))
    return structure, tuple(described)
