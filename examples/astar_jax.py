"""Shortest paths on a Moving AI grid map, with each whole A* search in one `lax.while_loop`.

    python examples/astar_jax.py maze512-32-9.map maze512-32-9.map.scen --every 100

The lengths are checked against those in the scenario file. The rules of movement are in moving_ai.py. Needs JAX.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import moving_ai

import keysift as ks

UNREACHED = 2**62


class Search(NamedTuple):
    """What the loop carries."""

    costs: ks.jax.HashMap
    frontier: ks.jax.PriorityQueue
    best: jax.Array
    busy: jax.Array


@functools.partial(jax.jit, static_argnames=("width", "batch"))
def least_cost(moves: moving_ai.Moves, start: int, goal: int, *, width: int, batch: int) -> tuple[jax.Array, jax.Array]:
    """The cost of the shortest path or `UNREACHED`, and whether the frontier ran out of room."""

    def relax(search: Search, cells: jax.Array, cell_costs: jax.Array, mask: jax.Array) -> Search:
        """Queue the cells that these costs reach more cheaply than before."""
        costs, improved = search.costs.insert(cells, cell_costs, reduce="min", mask=mask, return_won=True)
        bounds = cell_costs + moving_ai.open_distance(cells, goal, width)
        frontier = search.frontier.push(bounds, {"cell": cells, "cost": cell_costs}, mask=improved)
        best = jnp.min(cell_costs, where=improved & (cells == goal), initial=search.best)
        return Search(costs, frontier, best, search.busy)

    def step(search: Search) -> Search:
        """Expand one batch of the cells that could still lead to a better path."""
        frontier, (_, entries, valid) = search.frontier.pop(batch, limit=search.best - 1)
        cells, costs = entries["cell"], entries["cost"]
        current = valid & (search.costs.get(cells) == costs)
        return relax(
            search._replace(frontier=frontier, busy=valid[0]),
            (cells[:, None] + moves.offsets).ravel(),
            (costs[:, None] + moves.costs).ravel(),
            (moves.legal[cells] & current[:, None]).ravel(),
        )

    empty = Search(
        ks.jax.HashMap(len(moves.legal), key_dtype=jnp.int64, value_dtype=jnp.int64),
        ks.jax.PriorityQueue(moves.legal.size, key_dtype=jnp.int64, value_like={"cell": 0, "cost": 0}),
        jnp.int64(UNREACHED),
        jnp.bool_(True),
    )
    first = relax(empty, jnp.array([start], jnp.int64), jnp.zeros(1, jnp.int64), jnp.ones(1, bool))
    last = jax.lax.while_loop(lambda search: search.busy, step, first)
    return last.best, last.frontier.overflowed


def prepare(rows: list[str], batch: int, device_name: str | None) -> tuple[moving_ai.Solve, jax.Device]:
    try:
        device = jax.devices(device_name)[0]
    except RuntimeError:
        raise ValueError(f"--device {device_name}: JAX finds none") from None
    moves = jax.device_put(moving_ai.moves_on(rows), device)

    def solve(start: int, goal: int, label: str) -> int | str:
        with jax.default_device(device):
            cost, overflowed = least_cost(moves, start, goal, width=len(rows[0]), batch=batch)
        return "out of room" if overflowed else "no path" if cost == UNREACHED else int(cost)

    return solve, device


def main() -> int:
    with jax.enable_x64(True):
        return moving_ai.run(__doc__, prepare)


if __name__ == "__main__":
    sys.exit(main())
