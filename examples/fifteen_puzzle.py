"""Optimal solutions of fifteen-puzzles, by batched A*.

    python examples/fifteen_puzzle.py korf100.txt --seconds 5

A line of the file holds a puzzle's number, its 16 tiles row by row with 0 for the blank, and its
optimal length; the length, or both it and the number, may be left out. The goal is 0 1 ... 15.
A solution is printed as the blank's moves: up, down, left and right.
The search itself is in batched_astar.py. Needs PyTorch.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from batched_astar import UNREACHED, BatchedAStar, pick_device
from text_fields import as_whole_numbers, read_lines, split_fields

# A board is one int64, with the tile of square s in bits 4s to 4s + 3.
NIBBLE_ONES = 0x1111111111111111
COLUMN = 0x000F000F000F000F
COLUMN_TO_TOP = 1 + (1 << 12) + (1 << 24) + (1 << 36)  # Gathers those nibbles in bits 36 to 51.
BYTES_PER_STATE = 200


class Puzzle(NamedTuple):
    """A puzzle from the file, with its optimal length if that was given."""

    number: int
    tiles: list[int]
    length: int | None


class Boards:
    """The boards of the fifteen-puzzle, with the linear-conflict estimate."""

    like = torch.zeros((), dtype=torch.int64)

    def __init__(self, device: torch.device) -> None:
        squares = torch.arange(16, device=device)[:, None]
        rows = squares // 4 + torch.tensor([-1, 1, 0, 0], device=device)
        columns = squares % 4 + torch.tensor([0, 0, -1, 1], device=device)
        self.legal = (rows >= 0) & (rows < 4) & (columns >= 0) & (columns < 4)
        self.neighbour_bits = 4 * torch.where(self.legal, 4 * rows + columns, squares)
        self.costs = torch.ones(4, dtype=torch.int32, device=device)
        self.line = torch.arange(4, device=device)[:, None]
        self.row_moves = line_moves(by_row=True).to(device)
        self.column_moves = line_moves(by_row=False).to(device)

    def expand(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        pairs = states | states >> 2
        blank_bit = ~(pairs | pairs >> 1) & NIBBLE_ONES
        blank = (blank_bit * 0x0123456789ABCDEF) >> 60 & 15
        bits = self.neighbour_bits[blank]
        tiles = states[:, None] >> bits & 15
        moved = states[:, None] ^ (tiles << bits) ^ (tiles * blank_bit[:, None])
        return moved, self.costs, self.legal[blank]

    def estimate(self, states: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        """A bound for the one goal that the tables are made for."""
        shape, states = states.shape, states.view(-1)
        rows = states >> 16 * self.line & 0xFFFF
        columns = ((states >> 4 * self.line & COLUMN) * COLUMN_TO_TOP) >> 36 & 0xFFFF
        moves = self.row_moves.gather(1, rows) + self.column_moves.gather(1, columns)
        return moves.sum(0, dtype=torch.int32).view(shape)


def line_moves(*, by_row: bool) -> torch.Tensor:
    """[line, its four tiles as 16 bits]: how many moves across lines those tiles need at least.

    A tile needs its distance to its home line. Of the tiles that are in their home line, only some
    that stand in the right order can stay in it; each other one steps out and back.
    """
    tiles = torch.arange(2**16)[:, None] >> torch.arange(0, 16, 4) & 15
    home, place = (tiles // 4, tiles % 4) if by_row else (tiles % 4, tiles // 4)
    line = torch.arange(4)[:, None, None]
    distance = ((home - line).abs() * (tiles > 0)).sum(2)
    at_home = (home == line) & (tiles > 0)
    staying = torch.zeros_like(distance)
    for count in range(1, 5):
        for chosen in map(list, itertools.combinations(range(4), count)):
            can_stay = at_home[:, :, chosen].all(2) & (place[:, chosen].diff() > 0).all(1)
            staying[can_stay] = count
    return (distance + 2 * (at_home.sum(2) - staying)).to(torch.int8)


def as_board(tiles: list[int]) -> int:
    bits = sum(tile << 4 * square for square, tile in enumerate(tiles))
    return (bits + 2**63) % 2**64 - 2**63


def trace_back(search: BatchedAStar, goal: int, length: int) -> str:
    """Returns the blank's moves. A board was reached from its neighbour of the least cost, by the opposite move."""
    board, moves = torch.tensor([goal], device=search.device), ""
    for _ in range(length):
        neighbours, _, legal = search.space.expand(board)
        move = int(search.costs_of(neighbours).where(legal, UNREACHED).argmin())
        board, moves = neighbours[:, move], "DURL"[move] + moves
    return moves


def is_solvable(tiles: list[int]) -> bool:
    """Every move keeps the parity of the tiles' inversions plus the blank's row."""
    inversions = sum(a > b > 0 for a, b in itertools.combinations(tiles, 2))
    return (inversions + tiles.index(0) // 4) % 2 == 0


def read_puzzles(path: Path) -> list[Puzzle]:
    """The puzzles of a file. Lines of text before the first are passed over."""
    puzzles: list[Puzzle] = []
    for line_number, line in read_lines(path):
        fields = split_fields(line)
        numbers = as_whole_numbers(fields)
        if not puzzles and 2 * len(numbers) <= len(fields):
            continue
        if len(numbers) != len(fields) or not 16 <= len(numbers) <= 18:
            raise ValueError(f"{path}:{line_number}: expected 16 to 18 whole numbers, got {line!r}")
        if len(numbers) == 16:
            numbers.insert(0, len(puzzles) + 1)
        tiles = numbers[1:17]
        if sorted(tiles) != list(range(16)):
            raise ValueError(f"{path}:{line_number}: the tiles must be 0 to 15, got {tiles}")
        if not is_solvable(tiles):
            raise ValueError(f"{path}:{line_number}: no moves lead from {tiles} to 0 1 ... 15")
        puzzles.append(Puzzle(numbers[0], tiles, numbers[17] if len(numbers) == 18 else None))
    if not puzzles:
        raise ValueError(f"{path}: no puzzles; each is a line with 16 tiles")
    return puzzles


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("puzzles", type=Path, help="a file with one puzzle on each line")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="the puzzles to take")
    parser.add_argument("--seconds", type=float, default=5, help="time for each (default: 5)")
    parser.add_argument("--capacity", type=int, help="the most states to keep")
    parser.add_argument("--batch", type=int, help="states expanded in a step")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    args = parser.parse_args()
    if any(size is not None and size < 1 for size in (args.capacity, args.batch)):
        parser.error("--capacity and --batch must be at least 1")
    try:
        device = pick_device(args.device)
        puzzles = read_puzzles(args.puzzles)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if args.only:
        if missing := set(args.only) - {puzzle.number for puzzle in puzzles}:
            parser.error(f"--only: {args.puzzles} has no puzzle {min(missing)}")
        puzzles = [puzzle for puzzle in puzzles if puzzle.number in args.only]

    if device.type == "cuda":
        capacity, batch = torch.cuda.mem_get_info()[0] // BYTES_PER_STATE, 65536
    else:
        capacity, batch = 2**23, 2048
    search = BatchedAStar(Boards(device), capacity=args.capacity or capacity, batch=args.batch or batch, device=device)
    goal = as_board(list(range(16)))
    solved = wrong = states = 0
    seconds = 0.0
    for done, puzzle in enumerate(puzzles, start=1):
        label = f"[{done}/{len(puzzles)}] puzzle {puzzle.number}"
        outcome = search.solve(as_board(puzzle.tiles), goal, label=label, seconds=args.seconds)
        found = outcome.failure or f"{outcome.cost} moves"
        if not outcome.failure and puzzle.length not in (None, outcome.cost):
            found += f", not {puzzle.length}"
            wrong += 1
        path = f"; {trace_back(search, goal, outcome.cost)}" if outcome.cost else ""
        print(f"{label}: {found}; {outcome.states:,} states, {outcome.seconds:.2f} s{path}", flush=True)
        solved += not outcome.failure
        states += outcome.states
        seconds += outcome.seconds
    print(
        f"solved {solved} of {len(puzzles)} in {args.seconds:g} s each on {device}; "
        f"{states / seconds / 1e6:.1f}M distinct states a second"
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
