"""The A* examples, against Dijkstra's algorithm and breadth-first search."""

import functools
import heapq
import importlib
import math
import sys
from pathlib import Path

import pytest

ROOM = "type octile\nheight 3\nwidth 4\nmap\n.@.@\n.@@.\n...T\n"
ONE_MOVE = "1 0 2 3 4 5 6 7 8 9 10 11 12 13 14 15"


@pytest.fixture
def run_on(monkeypatch, capsys, tmp_path):
    """Runs an example on files with the given contents, and returns its exit status and what it printed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    def call(backend, example, contents, *options):
        paths = [tmp_path / f"file{i}" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        device = "cuda" if backend.on_gpu else "cpu"
        monkeypatch.setattr(sys, "argv", [example, *map(str, paths), "--device", device, *options])
        try:
            status = importlib.import_module(example).main()
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def run(run_on, torch_backend):
    return functools.partial(run_on, torch_backend)


@pytest.fixture
def run_grid(run_on, backend):
    if backend.library not in ("torch", "jax"):
        pytest.skip("the examples use PyTorch or JAX")
    return functools.partial(run_on, backend, {"torch": "astar_grid", "jax": "astar_jax"}[backend.library])


def dijkstra(is_open, start):
    cells = {(x, y) for y, row in enumerate(is_open) for x, cell in enumerate(row) if cell}
    lengths, heap = {}, [(0.0, start)]
    while heap:
        length, (x, y) = heapq.heappop(heap)
        if (x, y) not in lengths:
            lengths[x, y] = length
            for u, v in ((x + dx, y + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)):
                if {(u, v), (u, y), (x, v)} <= cells:
                    heapq.heappush(heap, (length + math.hypot(u - x, v - y), (u, v)))
    return lengths


@pytest.mark.parametrize("batch", ["3", "64"])
def test_grid_lengths(run_grid, rng, batch):
    is_open = rng.random((17, 23)) > 0.25
    is_open[7:10, 10:13] = True
    rows = "\n".join("".join(".@"[not cell] for cell in row) for row in is_open)
    goals = list(dijkstra(is_open, (11, 8)).items())[::30]
    problems = "".join(f"0\tm.map\t23\t17\t11\t8\t{x}\t{y}\t{length:.8f}\n" for (x, y), length in goals)
    files = f"type octile\nheight 17\nwidth 23\nmap\n{rows}\n", f"version 1\n{problems}"
    status, printed = run_grid(files, "--batch", batch)
    assert len(goals) > 5 and f"{len(goals)} of {len(goals)} lengths match" in printed
    assert status == 0


def test_grid_reports_a_wrong_length_and_cuts_no_corner(run_grid):
    status, printed = run_grid([ROOM, "0 m 4 3 0 0 2 2 3.5\n0 m 4 3 2 2 3 1 1.41421\n"])
    assert "length 4.0000, not 3.5" in printed and "no path" in printed and "from (0, 0): S2 E2" in printed
    assert status == 1


@pytest.mark.parametrize(
    "scenarios",
    [
        "\ufeffversion 1\r\n\r\n0\tmy map.map\t4\t3\t0\t0\t2\t2\t4.0\r\n",
        "bucket;map;w;h;x;y;x;y;length\n;;;\n0;m;4;3;0;0;2;2;4,00",
        '0,"m",4.0,3.0,0,0,2,2,4.0\n'.encode("utf-16"),
    ],
)
def test_grid_reads_files_as_people_save_them(run, scenarios):
    status, printed = run("astar_grid", [ROOM.replace("\n", " \r\n"), scenarios])
    assert status == 0 and "1 of 1 lengths match" in printed


@pytest.mark.parametrize(
    ("grid", "scenarios", "message"),
    [
        ("version 1", ROOM, "not a Moving AI map"),
        (ROOM.replace("...T", "..."), "", "file0:7: 3 cells, but width is 4"),
        (ROOM.replace("T", "?"), "", "file0:7: '?' is none of"),
        (ROOM + "....", "", "4 rows, but height is 3"),
        (ROOM, "version 1", "no problems"),
        (ROOM, "0 m 4 3 0 0 2 2", "file1:1: expected bucket"),
        (ROOM, "0 m 4 3 0 0 2 2 nan", "file1:1: expected bucket"),
        (ROOM, "0 m 9 9 0 0 2 2 4", "for a 9 x 9 map"),
        (ROOM, "0 m 4 3 1 0 2 2 4", "(1, 0) is not an open cell"),
    ],
)
def test_grid_names_what_is_wrong(run, grid, scenarios, message):
    status, printed = run("astar_grid", [grid, scenarios])
    assert status == 2 and message in printed


def boards_by_distance(depth):
    layers = [set(), {tuple(range(16))}]
    for _ in range(depth):
        reached = set()
        for board in layers[-1]:
            blank = board.index(0)
            for square in range(16):
                if abs(square // 4 - blank // 4) + abs(square % 4 - blank % 4) == 1:
                    moved = list(board)
                    moved[blank], moved[square] = board[square], 0
                    reached.add(tuple(moved))
        layers.append(reached - layers[-2])
    return layers[1:]


def test_puzzle_lengths(run):
    layers = boards_by_distance(13)
    cases = [(pick(layers[length]), length) for length in (0, 1, 7, 12, 13) for pick in (min, max)]
    lines = "".join(f"{i} {' '.join(map(str, board))} {length}\n" for i, (board, length) in enumerate(cases))
    status, printed = run("fifteen_puzzle", [lines], "--capacity", "50000", "--batch", "16", "--seconds", "99")
    assert status == 0 and "solved 10 of 10" in printed
    for (board, length), line in zip(cases[2:], printed.splitlines()[2:], strict=False):
        tiles, moves = list(board), line.split()[-1]
        for move in moves:
            blank = tiles.index(0)
            square = blank + {"U": -4, "D": 4, "L": -1, "R": 1}[move]
            tiles[blank], tiles[square] = tiles[square], 0
        assert tiles == list(range(16)) and len(moves) == length


def test_puzzle_estimate_never_exceeds_the_distance(run, torch_backend):
    puzzle = importlib.import_module("fifteen_puzzle")
    boards = puzzle.Boards(torch_backend.device)
    for distance, layer in enumerate(boards_by_distance(12)):
        assert boards.estimate(torch_backend.array([puzzle.as_board(board) for board in layer]), None).max() == distance


def test_puzzle_says_when_it_runs_out(run):
    hard = "tiles\n" + ",".join(map(str, [0, *range(15, 2, -1), 1, 2]))
    assert "puzzle 1: out of room" in run("fifteen_puzzle", [hard], "--capacity", "99", "--batch", "8")[1]
    options = "--capacity", "9999", "--batch", "8", "--seconds", "0"
    assert "puzzle 1: out of time" in run("fifteen_puzzle", [hard], *options)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no puzzles"),
        ("1 2 3", "file0:1: expected 16 to 18 whole numbers"),
        (f"{ONE_MOVE}\n{ONE_MOVE.replace('15', '14')}", "file0:2: the tiles must be 0 to 15"),
        (ONE_MOVE.replace("14 15", "15 14"), "no moves lead from"),
    ],
)
def test_puzzle_names_what_is_wrong(run, content, message):
    status, printed = run("fifteen_puzzle", [content])
    assert status == 2 and message in printed
