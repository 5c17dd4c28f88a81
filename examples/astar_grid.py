"""Shortest paths on a Moving AI grid map, checked against the lengths in its scenario file.

    python examples/astar_grid.py maze512-32-9.map maze512-32-9.map.scen --every 100

Moves go to the eight neighbours, a diagonal costs the square root of 2, and none cuts a corner.
The search itself is in batched_astar.py. Needs PyTorch.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from batched_astar import BatchedAStar, as_number, as_whole_numbers, pick_device, read_lines, split_fields

# Costs are fixed-point, so that equally long paths tie whatever the order of their moves.
STRAIGHT = 2**32
DIAGONAL = round(math.sqrt(2) * STRAIGHT)
MOVES = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1) if dx or dy]
OPEN, BLOCKED = ".GS", "@OTW"


class Problem(NamedTuple):
    """Two (x, y) points, the published length between them, and how finely it was printed."""

    start: tuple[int, int]
    goal: tuple[int, int]
    length: float
    precision: float


class Grid:
    """A map whose states are its cells, numbered row by row."""

    def __init__(self, rows: list[str], device: torch.device) -> None:
        self.height, self.width = len(rows), len(rows[0])
        cells = torch.tensor([[cell in OPEN for cell in row] for row in rows], device=device)
        walled = torch.nn.functional.pad(cells, (1, 1, 1, 1))

        def is_open(dx: int, dy: int) -> torch.Tensor:
            return walled[1 + dy :, 1 + dx :][: self.height, : self.width].flatten()

        legal = [is_open(dx, dy) & is_open(dx, 0) & is_open(0, dy) for dx, dy in MOVES]
        self.legal = torch.stack(legal, dim=1)
        self.offsets = torch.tensor([self.cell(*move) for move in MOVES], device=device)
        self.costs = torch.tensor([DIAGONAL if all(m) else STRAIGHT for m in MOVES], device=device)

    def cell(self, x: int, y: int) -> int:
        return y * self.width + x

    def expand(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return states[:, None] + self.offsets, self.costs, self.legal[states]

    def estimate(self, states: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        """The length of the shortest path if there were no walls."""
        across = (states % self.width - goal % self.width).abs()
        down = (states // self.width - goal // self.width).abs()
        return (across + down) * STRAIGHT + across.minimum(down) * (DIAGONAL - 2 * STRAIGHT)


def read_map(path: Path) -> list[str]:
    """The rows of a map file: the lines after `height H`, `width W` and `map`."""
    lines = read_lines(path)
    heads = [split_fields(line.lower()) for _, line in lines]
    if ["map"] not in heads:
        raise ValueError(f"{path}: not a Moving AI map, which has a line that says 'map'")
    body = heads.index(["map"]) + 1
    sizes = {head[0]: int(head[-1]) for head in heads[:body] if head[-1].isdecimal()}
    if not (sizes.get("height") and sizes.get("width")):
        raise ValueError(f"{path}: the lines 'height H' and 'width W' must come before 'map'")
    for number, row in lines[body:]:
        if unknown := set(row) - set(OPEN + BLOCKED):
            raise ValueError(f"{path}:{number}: {min(unknown)!r} is none of {OPEN + BLOCKED!r}")
        if len(row) != sizes["width"]:
            raise ValueError(f"{path}:{number}: {len(row)} cells, but width is {sizes['width']}")
    if len(lines) - body != sizes["height"]:
        raise ValueError(f"{path}: {len(lines) - body} rows, but height is {sizes['height']}")
    return [row for _, row in lines[body:]]


def read_problem(fields: list[str], rows: list[str]) -> Problem:
    numbers, length = as_whole_numbers(fields[2:][-7:-1]), as_number(fields[-1])
    if len(numbers) != 6 or length is None:
        raise ValueError(f"expected bucket, map, width, height, start x, y, goal x, y, length; got {fields}")
    width, height, x0, y0, x1, y1 = numbers
    if (width, height) != (len(rows[0]), len(rows)):
        raise ValueError(f"it is for a {width} x {height} map, not {len(rows[0])} x {len(rows)}")
    for x, y in (x0, y0), (x1, y1):
        if not (0 <= x < width and 0 <= y < height and rows[y][x] in OPEN):
            raise ValueError(f"({x}, {y}) is not an open cell of the map")
    decimals = len(fields[-1].replace(",", ".").partition(".")[2])
    return Problem((x0, y0), (x1, y1), length, max(0.1 ** max(decimals, 2), 1e-6 * length))


def read_scenarios(path: Path, rows: list[str]) -> list[Problem]:
    """The problems of a scenario file. Lines of text before the first are passed over."""
    problems: list[Problem] = []
    for number, line in read_lines(path):
        fields = split_fields(line)
        if problems or len(as_whole_numbers(fields)) > 3:
            try:
                problems.append(read_problem(fields, rows))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
    if not problems:
        raise ValueError(f"{path}: no problems; each is a line of nine fields")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("map", type=Path, help="a .map file")
    parser.add_argument("scenarios", type=Path, help="its .scen file")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth problem")
    parser.add_argument("--batch", type=int, default=512, help="cells expanded in a step")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    args = parser.parse_args()
    if min(args.every, args.batch) < 1:
        parser.error("--every and --batch must be at least 1")
    try:
        device = pick_device(args.device)
        rows = read_map(args.map)
        problems = list(enumerate(read_scenarios(args.scenarios, rows)))[:: args.every]
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    grid = Grid(rows, device)
    search = BatchedAStar(grid, capacity=grid.legal.numel(), batch=args.batch, device=device)
    matched, seconds = 0, 0.0
    for done, (number, problem) in enumerate(problems, start=1):
        label = f"[{done}/{len(problems)}] problem {number}"
        outcome = search.solve(grid.cell(*problem.start), grid.cell(*problem.goal), label=label)
        length = math.inf if outcome.cost is None else outcome.cost / STRAIGHT
        agrees = abs(length - problem.length) <= problem.precision
        found = outcome.failure or f"length {length:.4f}"
        print(f"{label}: {found}" + ("" if agrees else f", not {problem.length}"), flush=True)
        matched += agrees
        seconds += outcome.seconds
    print(f"{matched} of {len(problems)} lengths match; {seconds:.1f} s on {device}")
    return 0 if matched == len(problems) else 1


if __name__ == "__main__":
    sys.exit(main())
