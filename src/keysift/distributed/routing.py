"""Sends each distinct key to the rank that owns it, and brings the answers back."""

from __future__ import annotations

from keysift.arrays import Array, Place
from keysift.distributed.team import Step, Team
from keysift.runtime.dtypes import INT64
from keysift.runtime.operation import Operation, Spec

MAX_RANKS = 4096


def _partitioned(ranks: int, keys: Spec) -> list[Spec]:
    """The keys grouped by owner, in any order within a group; where each key went; the groups' lengths."""
    if ranks > MAX_RANKS:
        raise ValueError(f"group has {ranks} ranks, but a table can be sharded over at most {MAX_RANKS}")
    return [keys, Spec(keys.shape[:1], INT64), Spec((ranks,), INT64)]


PARTITION = Operation(
    "partition", _partitioned, cpu="keysift.distributed.cpu:partition", cuda="keysift.distributed.cuda:plan_partition"
)


class Route:
    """Make it inside a step, from keys as a table stores them; use it once the ranks have agreed."""

    def __init__(self, team: Team, step: Step, place: Place, keys: Array) -> None:
        self._team, self._step, self._place = team, step, place
        self._grouped, self._positions, counts = place.run(PARTITION, (keys,), team.size)
        step.outgoing = counts.tolist()

    def send_keys(self) -> Array:
        """The keys that this rank owns, by sender."""
        return self._team.exchange(self._grouped, self._step.outgoing, self._step.incoming)

    def send(self, rows: Array) -> Array:
        """A row for each key goes where its key went."""
        grouped = self._place.put_rows(rows.new_empty(rows.shape), self._positions, rows, False)
        return self._team.exchange(grouped, self._step.outgoing, self._step.incoming)

    def answer(self, rows: Array) -> Array:
        """A row for each key received goes back to its sender. Returns a row for each of this rank's keys."""
        return self._place.select(self._team.exchange(rows, self._step.incoming, self._step.outgoing), self._positions)
