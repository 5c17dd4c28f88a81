"""Shortest paths on a Moving AI grid map, checked against the lengths in its scenario file.

    python examples/astar_grid.py maze512-32-9.map maze512-32-9.map.scen --every 100

The search itself is in batched_astar.py, and the rules of movement are in moving_ai.py. Needs PyTorch.
"""

import sys
from collections.abc import Iterator

import moving_ai
import numpy as np
import torch
from batched_astar import BatchedAStar, pick_device
from moving_ai import Cell


class Grid:
    """A map whose states are its cells."""

    like = Cell(torch.zeros((), dtype=torch.int16), torch.zeros((), dtype=torch.int16))

    def __init__(self, rows: list[str], device: torch.device) -> None:
        self.dx, self.dy, self.costs, self.legal = (
            torch.tensor(part, device=device) for part in moving_ai.moves_on(rows)
        )

    def expand(self, cells: Cell) -> tuple[Cell, torch.Tensor, torch.Tensor]:
        neighbours = Cell(cells.x[:, None] + self.dx, cells.y[:, None] + self.dy)
        return neighbours, self.costs, self.legal[cells.y.int(), cells.x.int()]

    def estimate(self, cells: Cell, goal: Cell) -> torch.Tensor:
        return moving_ai.open_distance((cells.x - goal.x).int(), (cells.y - goal.y).int())


def prepare(rows: list[str], batch: int, device_name: str | None) -> tuple[moving_ai.Solve, torch.device]:
    device = pick_device(device_name)
    grid = Grid(rows, device)
    search = BatchedAStar(grid, capacity=grid.legal.numel(), batch=batch, device=device)
    cells = Cell(*(torch.tensor(part, device=device) for part in moving_ai.all_cells(rows)))

    def solve(problems: dict[str, moving_ai.Problem]) -> Iterator[tuple[np.ndarray, str]]:
        for label, problem in problems.items():
            failure = search.solve(problem.start, problem.goal, label=label).failure
            yield search.costs_of(cells).cpu().numpy(), failure

    return solve, device


def main() -> int:
    return moving_ai.run(__doc__, prepare)


if __name__ == "__main__":
    sys.exit(main())
