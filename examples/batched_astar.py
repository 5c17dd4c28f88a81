"""Batched A* on a priority queue and a hash map, shared by astar_grid.py and fifteen_puzzle.py.

A step has static shapes and never waits for the device, so on a GPU it is captured once in a CUDA
graph and replayed. States are pytrees, which `ks.pack` makes into keys, and costs are int32. The
priority is the pair (f, h), so that of equally promising states those nearest the goal go first.
"""

import math
import sys
import time
from typing import Any, NamedTuple, Protocol

import torch

import keysift as ks

UNREACHED = 2**31 - 2**20  # A few more moves do not overflow it.
STEPS_BETWEEN_CHECKS = 8


class Space(Protocol):
    """The graph to search."""

    like: Any
    """One state, which gives the dtypes and shapes of all."""

    def expand(self, states: Any) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """For states [n]: their neighbours, each move's cost and whether it is legal, [n, moves]."""

    def estimate(self, states: Any, goal: Any) -> torch.Tensor:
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
        self.goal = ks.pack(space.like, space.like).to(device)
        self.best = torch.zeros((), dtype=torch.int32, device=device)
        self.busy = torch.zeros((), dtype=torch.bool, device=device)
        fixed = {"capacity": capacity, "device": device, "grow": False}
        self.costs = ks.HashMap(key_dtype=torch.uint32, key_shape=self.goal.shape, value_dtype=torch.int32, **fixed)
        self.frontier = ks.PriorityQueue(key_dtype=torch.int32, key_shape=(2,), value_like=self.goal, **fixed)
        self.step()  # On the empty frontier this changes nothing, but compiles the kernels.
        self.advance = self.step
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(device), torch.cuda.graph(graph):
                self.step()
            self.advance = graph.replay

    def step(self) -> None:
        """Expand one batch of the states that could still lead to a better path."""
        priorities, words, valid = self.frontier.pop(self.batch, limit=self.best - 1)
        costs = priorities[:, 0] - priorities[:, 1]
        current = valid & (self.costs.get(words) == costs)
        neighbours, move_costs, legal = self.space.expand(ks.unpack(words, self.space.like))
        self.relax(neighbours, costs[:, None] + move_costs, legal & current[:, None])
        self.busy.copy_(valid[0])

    def relax(self, states: Any, costs: torch.Tensor, mask: torch.Tensor) -> None:
        """Queue the states that these costs reach more cheaply than before."""
        words = ks.pack(states, self.space.like)
        improved = self.costs.insert(words, costs, reduce="min", mask=mask, return_won=True)
        to_go = self.space.estimate(states, ks.unpack(self.goal, self.space.like))
        priorities = torch.stack([costs + to_go, to_go], dim=-1)
        self.frontier.push(priorities.view(-1, 2), words.view(-1, len(self.goal)), mask=improved.view(-1))
        self.best.copy_(self.costs.get(self.goal, default=UNREACHED))

    def costs_of(self, states: Any) -> torch.Tensor:
        """The least costs that the last search found, or `UNREACHED`."""
        return self.costs.get(ks.pack(states, self.space.like), default=UNREACHED)

    def solve(self, start: Any, goal: Any, *, label: str, seconds: float = math.inf) -> Outcome:
        """Search until no queued state can beat the best path, or time or room runs out."""
        began, like = time.perf_counter(), self.space.like
        self.costs.clear()
        self.frontier.clear()
        self.goal.copy_(torch.as_tensor(ks.pack(goal, like)))
        self.busy.fill_(True)
        first = ks.unpack(torch.as_tensor(ks.pack(start, like), device=self.device), like)
        self.relax(first, torch.zeros_like(self.best), self.busy)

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
            failure = "too long" if len(self.frontier) else "no path"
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
