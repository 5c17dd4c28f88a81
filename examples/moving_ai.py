"""Moving AI maps and scenarios, and the command line that astar_grid.py and astar_jax.py share.

Moves go to the eight neighbours, a diagonal costs the square root of 2, and none cuts a corner. A path is printed
as compass directions with their counts, and north is up.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from text_fields import as_number, as_whole_numbers, read_lines, split_fields

# Costs are whole numbers, so that equally long paths tie whatever the order of their moves. The ratio of these two is
# within 1e-8 of the square root of 2.
STRAIGHT, DIAGONAL = 5741, 8119
UNREACHED = 2**31 - 2**20
MOVES = {
    "NW": (-1, -1),
    "N": (0, -1),
    "NE": (1, -1),
    "W": (-1, 0),
    "E": (1, 0),
    "SW": (-1, 1),
    "S": (0, 1),
    "SE": (1, 1),
}
MAX_SIDE = 2**15 - 2
OPEN, BLOCKED = ".GS", "@OTW"


class Cell(NamedTuple):
    """A search state: two numbers, or two int16 arrays of any library."""

    x: Any
    y: Any


class Problem(NamedTuple):
    """Two cells, the published length between them, and how finely it was printed."""

    start: Cell
    goal: Cell
    length: float
    precision: float


class Moves(NamedTuple):
    """What each move adds to a cell and to a path's cost, and where it is legal, [y, x, move]."""

    dx: np.ndarray
    dy: np.ndarray
    costs: np.ndarray
    legal: np.ndarray


def moves_on(rows: list[str]) -> Moves:
    height, width = len(rows), len(rows[0])
    walled = np.pad([[cell in OPEN for cell in row] for row in rows], 1)

    def is_open(dx: int, dy: int) -> np.ndarray:
        return walled[1 + dy :, 1 + dx :][:height, :width]

    steps = list(MOVES.values())
    return Moves(
        *np.array(steps, np.int16).T,
        np.array([DIAGONAL if dx and dy else STRAIGHT for dx, dy in steps], np.int32),
        np.stack([is_open(dx, dy) & is_open(dx, 0) & is_open(0, dy) for dx, dy in steps], axis=-1),
    )


def all_cells(rows: list[str]) -> Cell:
    """Returns the cells as [y, x] arrays."""
    return Cell(*np.meshgrid(np.arange(len(rows[0]), dtype=np.int16), np.arange(len(rows), dtype=np.int16)))


def open_distance(across, down):
    """Returns the cost of the shortest paths if there were no walls, from int32 differences of any library."""
    straight = abs(abs(across) - abs(down))
    return straight * STRAIGHT + (abs(across) + abs(down) - straight) // 2 * DIAGONAL


def trace_back(costs: np.ndarray, legal: np.ndarray, goal: Cell) -> list[str]:
    """Returns the moves to the goal. A cell was reached from a neighbour whose cost is less by that of the move."""
    (x, y), names, path = goal, list(MOVES), []
    while cost := costs[y, x]:
        for move, (dx, dy) in enumerate(MOVES.values()):
            if legal[y, x, move] and costs[y + dy, x + dx] + (DIAGONAL if dx and dy else STRAIGHT) <= cost:
                break
        x, y = x + dx, y + dy
        path.append(names[-1 - move])  # This is the opposite move.
    return path[::-1]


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
    if max(sizes["height"], sizes["width"]) > MAX_SIDE:
        raise ValueError(f"{path}: a side may have at most {MAX_SIDE} cells")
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
    return Problem(Cell(x0, y0), Cell(x1, y1), length, max(0.1 ** max(decimals, 2), 1e-6 * length))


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


Solve = Callable[[dict[str, Problem]], Iterator[tuple[np.ndarray, str]]]
"""Takes problems by label. Yields for each the costs that it found, [y, x], and the reason if it has no path."""


def run(description: str, prepare: Callable[[list[str], int, str | None], tuple[Solve, object]]) -> int:
    """Solves the command line's problems. `prepare(rows, batch, device_name)` gives the solver and its device."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("map", type=Path, help="a .map file")
    parser.add_argument("scenarios", type=Path, help="its .scen file")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth problem")
    parser.add_argument("--batch", type=int, default=512, help="cells expanded in a step")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    args = parser.parse_args()
    if min(args.every, args.batch) < 1:
        parser.error("--every and --batch must be at least 1")
    try:
        rows = read_map(args.map)
        chosen = list(enumerate(read_scenarios(args.scenarios, rows)))[:: args.every]
        solve, device = prepare(rows, args.batch, args.device)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    problems = {f"[{i}/{len(chosen)}] problem {number}": problem for i, (number, problem) in enumerate(chosen, start=1)}
    legal, matched, states, began = moves_on(rows).legal, 0, 0, time.perf_counter()
    for (label, problem), (costs, failure) in zip(problems.items(), solve(problems), strict=True):
        path = [] if failure else trace_back(costs, legal, problem.goal)
        length = sum(math.hypot(*MOVES[move]) for move in path)
        agrees = not failure and abs(length - problem.length) <= problem.precision
        found = (failure or f"length {length:.4f}") + ("" if agrees else f", not {problem.length}")
        runs = " ".join(f"{move}{len(list(run))}" for move, run in itertools.groupby(path))
        print(f"{label}: {found}" + (f"; from {tuple(problem.start)}: {runs}" if path else ""), flush=True)
        matched, states = matched + agrees, states + (costs < UNREACHED).sum()
    seconds = time.perf_counter() - began
    print(f"{matched} of {len(problems)} lengths match; {states:,} states, {seconds:.1f} s on {device}")
    return 0 if matched == len(problems) else 1
