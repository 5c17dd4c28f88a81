"""Shortest paths on a Moving AI grid map, checked against the lengths in its scenario file.

    python examples/astar_grid.py maze512-32-9.map maze512-32-9.map.scen --every 100

The search itself is in batched_astar.py, and the rules of movement are in moving_ai.py. Needs PyTorch.
"""

import sys

import moving_ai
import torch
from batched_astar import BatchedAStar, pick_device


class Grid:
    """A map whose states are its cells."""

    def __init__(self, rows: list[str], device: torch.device) -> None:
        self.width = len(rows[0])
        self.offsets, self.costs, self.legal = (torch.tensor(part, device=device) for part in moving_ai.moves_on(rows))

    def expand(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return states[:, None] + self.offsets, self.costs, self.legal[states]

    def estimate(self, states: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        return moving_ai.open_distance(states, goal, self.width)


def prepare(rows: list[str], batch: int, device_name: str | None) -> tuple[moving_ai.Solve, torch.device]:
    device = pick_device(device_name)
    grid = Grid(rows, device)
    search = BatchedAStar(grid, capacity=grid.legal.numel(), batch=batch, device=device)

    def solve(start: int, goal: int, label: str) -> int | str:
        outcome = search.solve(start, goal, label=label)
        return outcome.failure or outcome.cost

    return solve, device


def main() -> int:
    return moving_ai.run(__doc__, prepare)


if __name__ == "__main__":
    sys.exit(main())
