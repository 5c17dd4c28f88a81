"""Batched A* on a priority queue and a hash map, shared by astar_grid.py and fifteen_puzzle.py.

A step has static shapes and never waits for the device, so on a GPU it is captured once in a CUDA
graph and replayed. States and costs are int64.
"""

import math
import sys
import time
from typing import NamedTuple, Protocol

import torch

import keysift as ks

UNREACHED = 2**62
STEPS_BETWEEN_CHECKS = 8


class Space(Protocol):
    """The graph to search."""

    def expand(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For states [n]: their neighbours, each move's cost and whether it is legal, [n, moves]."""

    def estimate(self, states: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        """A lower bound on the cost from each state to the goal."""


class Outcome(NamedTuple):
    """How a search ended: with the least `cost`, or without one for the reason `failure`."""

    cost: int | None
    failure: str
    states: int
    seconds: float


class BatchedAStar:
    """Expands the `batch` most promising states at once, and keeps at most `capacity` states."""

    def __init__(self, space: Space, *, capacity: int, batch: int, device: torch.device) -> None:
        self.space, self.batch, self.device = space, batch, device
        self.goal = torch.zeros((), dtype=torch.int64, device=device)
        self.best = torch.zeros_like(self.goal)
        self.busy = torch.zeros((), dtype=torch.bool, device=device)
        self.costs = ks.HashMap(capacity, key_dtype=torch.int64, value_dtype=torch.int64, device=device, grow=False)
        self.frontier = ks.PriorityQueue(
            capacity,
            key_dtype=torch.int64,
            value_like={"state": self.goal, "cost": self.goal},
            device=device,
            grow=False,
        )
        self.step()  # On the empty frontier this changes nothing, but compiles the kernels.
        self.advance = self.step
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(device), torch.cuda.graph(graph):
                self.step()
            self.advance = graph.replay

    def step(self) -> None:
        """Expand one batch of the states that could still lead to a better path."""
        _, entries, valid = self.frontier.pop(self.batch, limit=self.best - 1)
        current = valid & (self.costs.get(entries["state"]) == entries["cost"])
        neighbours, move_costs, legal = self.space.expand(entries["state"])
        costs = entries["cost"][:, None] + move_costs
        self.relax(neighbours.flatten(), costs.flatten(), (legal & current[:, None]).flatten())
        self.busy.copy_(valid[0])

    def relax(self, states: torch.Tensor, costs: torch.Tensor, mask: torch.Tensor) -> None:
        """Queue the states that these costs reach more cheaply than before."""
        improved = self.costs.insert(states, costs, reduce="min", mask=mask, return_won=True)
        bounds = costs + self.space.estimate(states, self.goal)
        self.frontier.push(bounds, {"state": states, "cost": costs}, mask=improved)
        self.best.copy_(self.costs.get(self.goal, default=UNREACHED))

    def solve(self, start: int, goal: int, *, label: str, seconds: float = math.inf) -> Outcome:
        """Search until no queued state can beat the best path, or time or room runs out."""
        began = time.perf_counter()
        self.costs.clear()
        self.frontier.clear()
        self.goal.fill_(goal)
        self.busy.fill_(True)
        first = torch.tensor([start], device=self.device)
        self.relax(first, torch.zeros_like(first), self.busy[None])

        failure, shown = "", 0
        while self.busy and not failure:
            for _ in range(STEPS_BETWEEN_CHECKS):
                self.advance()
            elapsed = time.perf_counter() - began
            if self.costs.overflowed | self.frontier.overflowed:
                failure = "out of room"
            elif elapsed > seconds and self.busy:
                failure = "out of time"
            elif int(elapsed) > shown:
                shown = int(elapsed)
                show_progress(f"{label}: {len(self.costs):,} states after {shown} s")
        if shown:
            show_progress("")
        if not failure and self.best == UNREACHED:
            failure = "no path"
        cost = None if failure else int(self.best)
        return Outcome(cost, failure, len(self.costs), time.perf_counter() - began)


def show_progress(text: str) -> None:
    """Rewrite the terminal's last line; a log gets a line for each update."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch finds no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
