"""The paper's maze: a perfect maze by Prim's algorithm, whose one simple path is the only right answer."""

import random
import zlib
from functools import partial

from fgrpo.errors import InputError
from fgrpo.tasks.problem import Generated, Problem, ProblemSet

WALL, OPEN, START, GOAL, ROW_END = "#.SG|"
MOVES = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}
ALPHABET = "".join([*MOVES, WALL, OPEN, START, GOAL, ROW_END])
COUNTS = {"train": 1_000_000, "test": 1_000}


def maze_problems(size: str, split: str) -> ProblemSet:
    if not size.isdecimal() or int(size) < 5 or int(size) % 2 == 0:
        raise InputError(f"A maze's size is an odd number from 5 up, as in maze:11, not {size!r}.")
    if split not in COUNTS:
        raise InputError(f"A maze's split is train or test, not {split!r}.")
    layout = f"generated {size}x{size} mazes, {split} split"
    return ProblemSet(
        f"maze:{size}@{split}",
        Generated(COUNTS[split], partial(_maze, int(size), split)),
        layout,
        longest_completion=2 * (int(size) // 2) ** 2
        - 1,  # two moves to each further cell, and the stop token
        test_source=f"maze:{size}@test",
    )


def _maze(size: int, split: str, index: int) -> Problem:
    name = f"{split}-{index}"
    rng = random.Random(f"{size}/{name}")
    while True:
        grid, path = _carve(size, rng)
        # The grid itself decides its split, so a small maze drawn twice cannot leak.
        if (zlib.crc32(grid.encode()) % 5 == 0) == (split == "test"):
            return Problem(name, grid, path, verifier="maze")


def _carve(size: int, rng: random.Random) -> tuple[str, str]:
    """The grid as text, and the moves from the top left cell to the bottom right one."""
    grid = [[WALL] * size for _ in range(size)]
    paths: dict[tuple[int, int], str] = {}
    frontier = [((1, 1), (1, 1), "")]  # a cell, the wall before it, and the moves that lead there
    while frontier:
        # Only `random()` is promised to give the same numbers in every Python version.
        (row, column), wall, path = frontier.pop(int(rng.random() * len(frontier)))
        if (row, column) in paths:
            continue
        paths[row, column] = path
        grid[row][column] = grid[wall[0]][wall[1]] = OPEN
        for move, (down, right) in MOVES.items():
            cell = row + 2 * down, column + 2 * right
            if 0 < cell[0] < size and 0 < cell[1] < size and cell not in paths:
                frontier.append((cell, (row + down, column + right), path + 2 * move))
    grid[1][1], grid[-2][-2] = START, GOAL
    return "".join("".join(line) + ROW_END for line in grid), paths[size - 2, size - 2]
