"""A fixed table of ids with the usage of its rows. Its state is the table's array, and then that of layout.py."""

from __future__ import annotations

from keysift.backends import Array, Backend
from keysift.core.dtypes import INT32
from keysift.hashing.eviction import ops
from keysift.hashing.eviction.layout import ENTRY_BYTES, Policy
from keysift.hashing.geometry import Geometry
from keysift.hashing.table import Source, Table


class EvictingTable(Table):
    def __init__(self, backend: Backend, geometry: Geometry, state: list[Array], policy: Policy) -> None:
        super().__init__(backend, geometry, state)
        self.policy = policy

    @classmethod
    def around(cls, empty: Table, policy: Policy, clock: int) -> EvictingTable:
        usage = empty.backend.full((policy.offsets.end // INT32.size,), 0, INT32)
        table = cls(empty.backend, empty.geometry, [*empty.state, usage], policy)
        if clock:
            table.set_usage(clock)
        return table

    def _without_usage(self) -> Table:
        return Table(self.backend, self.geometry, self.state[:1])

    def insert_evicting(
        self, keys: Array, mask: Array | None, now: Source | None, return_new: bool, return_evicted: bool
    ) -> list[Array]:
        """Returns the ids, `new`, the evicted keys and their `valid`, with `None` for those not asked for."""
        options = ops.EvictOptions(self.geometry, self.policy, now is None, return_new, return_evicted)
        array, number = now or (None, 0)
        return self.backend.update(ops.INSERT, self.state, (keys, mask, array), options, (number,))

    def clock(self) -> Array:
        dtype = self.backend.index_dtype
        return self.backend.copy(self.backend.view(self.state[1][: dtype.size // INT32.size], dtype).reshape(()))

    def usage(self, ids: Array) -> list[Array]:
        """Returns `last_used` and `uses`. They and `ids` have the index dtype."""
        return self.backend.run(ops.READ_USAGE, (*self.state, ids), self.policy)

    def set_usage(self, clock: int, last_used: Array | None = None, uses: Array | None = None) -> None:
        """Sets the clock, and the usage of the first rows from two arrays of the index dtype."""
        state = self.state[1:]
        self.backend.update(ops.WRITE_USAGE, state, (last_used, uses), self.policy, (clock,))
        self.state[1:] = state

    def halve_uses(self) -> None:
        state = self.state[1:]
        self.backend.update(ops.HALVE_USES, state, (), self.policy)
        self.state[1:] = state

    def clear(self) -> None:
        (table := self._without_usage()).clear()
        self.state[:1] = table.state
        self.set_usage(0)

    def rebuilt(self, geometry: Geometry) -> Table:
        """Returns a table with other slots. It shares the usage, unless it has more rows."""
        backend, policy, usage = self.backend, self.policy, self.state[1]
        if geometry.rows > policy.rows:
            begin = policy.offsets.usage // INT32.size
            end, policy = begin + policy.rows * ENTRY_BYTES // INT32.size, policy._replace(rows=geometry.rows)
            header, rest = (backend.full((n,), 0, INT32) for n in (begin - 2, policy.offsets.end // INT32.size - end))
            usage = backend.concatenate([usage[:2], header, usage[begin:end], rest])
        return EvictingTable(backend, geometry, [*self._without_usage().rebuilt(geometry).state, usage], policy)
