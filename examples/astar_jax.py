"""Shortest paths on a Moving AI grid map, with a batch of whole A* searches in one `lax.while_loop`.

    python examples/astar_jax.py maze512-32-9.map maze512-32-9.map.scen --every 100

The lengths are checked against those in the scenario file. The rules of movement are in moving_ai.py. Needs JAX.
"""

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import moving_ai
import numpy as np
from moving_ai import UNREACHED, Cell

import keysift as ks

SEARCHES = 16
"""This many problems are solved side by side."""
LIKE = Cell(np.int16(0), np.int16(0))


class Search(NamedTuple):
    """What the loop carries for one problem. The frontier's keys are (f, h), so that ties go to the nearer cell."""

    goal: Cell
    costs: ks.jax.HashMap
    frontier: ks.jax.PriorityQueue
    busy: jax.Array

    def costs_of(self, cells: Cell) -> jax.Array:
        return self.costs.get(ks.pack(cells, LIKE), default=UNREACHED)

    def relax(self, cells: Cell, cell_costs: jax.Array, mask: jax.Array) -> "Search":
        """Queue the cells that these costs reach more cheaply than before."""
        words = ks.pack(cells, LIKE)
        costs, improved = self.costs.insert(words, cell_costs, reduce="min", mask=mask, return_won=True)
        to_go = moving_ai.open_distance(jnp.int32(cells.x - self.goal.x), jnp.int32(cells.y - self.goal.y))
        frontier = self.frontier.push(jnp.stack([cell_costs + to_go, to_go], axis=-1), cells, mask=improved)
        return self._replace(costs=costs, frontier=frontier)


@functools.partial(jax.jit, static_argnames="batch")
def search_all(moves: moving_ai.Moves, grid: Cell, starts: Cell, goals: Cell, *, batch: int) -> tuple[jax.Array, ...]:
    """Returns for each problem the costs of the grid's cells, and its frontier's `overflowed` and `size`."""

    def begin(start: Cell, goal: Cell) -> Search:
        costs = ks.jax.HashMap(grid.x.size, key_dtype=jnp.uint32, key_shape=(1,), value_dtype=jnp.int32)
        frontier = ks.jax.PriorityQueue(2 * grid.x.size, key_dtype=jnp.int32, key_shape=(2,), value_like=LIKE)
        empty = Search(goal, costs, frontier, jnp.bool_(True))
        return empty.relax(Cell(start.x[None], start.y[None]), jnp.zeros(1, jnp.int32), jnp.ones(1, bool))

    def step(search: Search) -> Search:
        """Expand one batch of the cells that could still lead to a better path. A finished search has none."""
        frontier, (priorities, cells, valid) = search.frontier.pop(batch, limit=search.costs_of(search.goal) - 1)
        costs = priorities[:, 0] - priorities[:, 1]
        current = valid & (search.costs_of(cells) == costs)
        return search._replace(frontier=frontier, busy=valid[0]).relax(
            Cell((cells.x[:, None] + moves.dx).ravel(), (cells.y[:, None] + moves.dy).ravel()),
            (costs[:, None] + moves.costs).ravel(),
            (moves.legal[cells.y, cells.x] & current[:, None]).ravel(),
        )

    # The loop goes around `vmap`. Inside it, JAX would copy the containers in each step, to keep the finished searches.
    last = jax.lax.while_loop(lambda searches: searches.busy.any(), jax.vmap(step), jax.vmap(begin)(starts, goals))
    return jax.vmap(lambda search: (search.costs_of(grid), search.frontier.overflowed, search.frontier.size))(last)


def prepare(rows: list[str], batch: int, device_name: str | None) -> tuple[moving_ai.Solve, jax.Device]:
    try:
        device = jax.devices(device_name)[0]
    except RuntimeError:
        raise ValueError(f"--device {device_name}: JAX finds none") from None
    moves, grid = jax.device_put((moving_ai.moves_on(rows), moving_ai.all_cells(rows)), device)

    def solve(problems: dict[str, moving_ai.Problem]) -> Iterator[tuple[np.ndarray, str]]:
        ends = np.array([(*problem.start, *problem.goal) for problem in problems.values()], np.int16)
        for first in range(0, len(ends), SEARCHES):
            group = ends[first : first + SEARCHES]
            x0, y0, x1, y1 = np.resize(group, (min(SEARCHES, len(ends)), 4)).T  # One shape needs one compilation.
            with jax.default_device(device):
                costs, overflowed, left = jax.device_get(
                    search_all(moves, grid, Cell(x0, y0), Cell(x1, y1), batch=batch)
                )
            for i in range(len(group)):
                failure = "" if costs[i, y1[i], x1[i]] < UNREACHED else "too long" if left[i] else "no path"
                yield costs[i], "out of room" if overflowed[i] else failure

    return solve, device


def main() -> int:
    return moving_ai.run(__doc__, prepare)


if __name__ == "__main__":
    sys.exit(main())
