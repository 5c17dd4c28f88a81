"""Moving AI maps and scenarios, and the command line that astar_grid.py and astar_jax.py share.

Moves go to the eight neighbours, a diagonal costs the square root of 2, and none cuts a corner. Cells are numbered
row by row.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from text_fields import as_number, as_whole_numbers, read_lines, split_fields

# Costs are fixed-point, so that equally long paths tie whatever the order of their moves.
STRAIGHT = 2**32
DIAGONAL = round(math.sqrt(2) * STRAIGHT)
MOVES = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1) if dx or dy]
OPEN, BLOCKED = ".GS", "@OTW"


class Problem(NamedTuple):
    """Two cells, the published length between them, and how finely it was printed."""

    start: int
    goal: int
    length: float
    precision: float


class Moves(NamedTuple):
    """What each move adds to a cell's number and to a path's cost, and where it is legal, [cells, moves]."""

    offsets: np.ndarray
    costs: np.ndarray
    legal: np.ndarray


def moves_on(rows: list[str]) -> Moves:
    height, width = len(rows), len(rows[0])
    walled = np.pad([[cell in OPEN for cell in row] for row in rows], 1)

    def is_open(dx: int, dy: int) -> np.ndarray:
        return walled[1 + dy :, 1 + dx :][:height, :width].flatten()

    return Moves(
        np.array([dy * width + dx for dx, dy in MOVES], np.int64),
        np.array([DIAGONAL if dx and dy else STRAIGHT for dx, dy in MOVES], np.int64),
        np.stack([is_open(dx, dy) & is_open(dx, 0) & is_open(0, dy) for dx, dy in MOVES], axis=1),
    )


def open_distance(cells, goal, width: int):
    """The cost of the shortest paths if there were no walls, for arrays of any library."""
    across, down = abs(cells % width - goal % width), abs(cells // width - goal // width)
    straight = abs(across - down)
    return straight * STRAIGHT + (across + down - straight) // 2 * DIAGONAL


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
    return Problem(y0 * width + x0, y1 * width + x1, length, max(0.1 ** max(decimals, 2), 1e-6 * length))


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


Solve = Callable[[int, int, str], int | str]
"""From a start, a goal and a label for its progress line, to the least cost or the reason why there is none."""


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
        problems = list(enumerate(read_scenarios(args.scenarios, rows)))[:: args.every]
        solve, device = prepare(rows, args.batch, args.device)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    matched, began = 0, time.perf_counter()
    for done, (number, problem) in enumerate(problems, start=1):
        label = f"[{done}/{len(problems)}] problem {number}"
        cost = solve(problem.start, problem.goal, label)
        agrees = isinstance(cost, int) and abs(cost / STRAIGHT - problem.length) <= problem.precision
        found = f"length {cost / STRAIGHT:.4f}" if isinstance(cost, int) else cost
        print(f"{label}: {found}" + ("" if agrees else f", not {problem.length}"), flush=True)
        matched += agrees
    print(f"{matched} of {len(problems)} lengths match; {time.perf_counter() - began:.1f} s on {device}")
    return 0 if matched == len(problems) else 1
