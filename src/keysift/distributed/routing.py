"""Sends each distinct key to the rank that owns it, and brings the answers back."""

from __future__ import annotations

from keysift.arrays import Array, Place
from keysift.distributed.team import Step, Team
from keysift.runtime.dtypes import INT64
from keysift.runtime.operation import Operation, Spec

MAX_RANKS = 4096


def _partitioned(ranks: int, keys: Spec, count: Spec | None) -> list[Spec]:
    """The first `count` keys, or all, grouped by owner in any order; where each went; and the groups' lengths."""
    if ranks > MAX_RANKS:
        raise ValueError(f"group has {ranks} ranks, but a table can be sharded over at most {MAX_RANKS}")
    return [keys, Spec(keys.shape[:1], INT64), Spec((ranks,), INT64)]


PARTITION = Operation(
    "partition", _partitioned, cpu="keysift.distributed.cpu:partition", cuda="keysift.distributed.cuda:plan_partition"
)


class Route:
    """Make it inside a step, from keys as a table stores them; use it once the ranks have agreed."""

    def __init__(self, team: Team, step: Step, place: Place, keys: Array, count: Array | None = None) -> None:
        self._team, self._step, self._place, self._keys = team, step, place, keys
        self._grouped, self._positions, step.outgoing = place.run(PARTITION, (keys, count), team.size)

    def __len__(self) -> int:
        return int(sum(self._step.outgoing))

    @property
    def keys(self) -> Array:
        """This rank's keys."""
        return self._keys[: len(self)]

    def send_keys(self) -> Array:
        """The keys that this rank owns, by sender."""
        return self._team.exchange(self._grouped[: len(self)], self._step.outgoing, self._step.incoming)

    def send(self, rows: Array) -> Array:
        """A row for each key goes where its key went."""
        grouped = self._place.put_rows(rows.new_empty(rows.shape), self._positions[: len(self)], rows, False)
        return self._team.exchange(grouped, self._step.outgoing, self._step.incoming)

    def answer(self, rows: Array) -> Array:
        """A row for each key received goes back to its sender. Returns a row for each of this rank's keys."""
        answers = self._team.exchange(rows, self._step.incoming, self._step.outgoing)
        return self._place.select(answers, self._positions[: len(self)])
