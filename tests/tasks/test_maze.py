import networkx
import pytest

from fgrpo import InputError
from fgrpo.tasks.sources import load_problems

STEPS = {(-1, 0): "U", (1, 0): "D", (0, -1): "L", (0, 1): "R"}


@pytest.mark.parametrize("size", [5, 7, 11, 17])
def test_mazes_are_perfect_and_the_answer_is_their_one_path(size):
    mazes = load_problems(f"maze:{size}")
    for problem in mazes.problems[:30]:
        rows = problem.prompt.split("|")[:-1]
        assert {len(rows), *map(len, rows)} == {size}
        assert (rows[1][1], rows[-2][-2]) == ("S", "G")
        graph = networkx.grid_2d_graph(size, size)
        graph.remove_nodes_from([(r, c) for r, c in list(graph) if rows[r][c] == "#"])
        assert networkx.is_tree(graph)
        assert len(graph) == 2 * (size // 2) ** 2 - 1
        path = networkx.shortest_path(graph, (1, 1), (size - 2, size - 2))
        assert problem.answer == "".join(
            STEPS[b[0] - a[0], b[1] - a[1]] for a, b in networkx.utils.pairwise(path)
        )
        assert len(problem.answer) < mazes.longest_completion


@pytest.mark.parametrize("size", [5, 7])
def test_no_maze_is_in_both_splits_even_when_there_are_few(size):
    train, test = (
        {p.prompt for p in load_problems(f"maze:{size}@{s}").problems[:500]} for s in ("train", "test")
    )
    assert train
    assert test
    assert not train & test


def test_a_maze_depends_on_its_index_alone():
    mazes = load_problems("maze:11").problems
    assert mazes[7] == load_problems("maze:11@train").problems[5:9][2]
    assert mazes[7].prompt != mazes[8].prompt


@pytest.mark.parametrize("source", ["maze:10", "maze:3", "maze:x", "maze:11@dev"])
def test_refusals(source):
    with pytest.raises(InputError, match="maze's"):
        load_problems(source)


@pytest.mark.parametrize(("size", "loops"), [(7, 1), (11, 3), (11, 8)])
def test_with_loops_the_answer_lists_every_simple_path(size, loops):
    mazes = load_problems(f"maze:{size},loops={loops}@test")
    for problem in mazes.problems[:15]:
        rows = problem.prompt.split("|")[:-1]
        graph = networkx.grid_2d_graph(size, size)
        graph.remove_nodes_from([(r, c) for r, c in list(graph) if rows[r][c] == "#"])
        assert len(networkx.cycle_basis(graph)) == loops
        paths = [
            "".join(STEPS[b[0] - a[0], b[1] - a[1]] for a, b in networkx.utils.pairwise(path))
            for path in networkx.all_simple_paths(graph, (1, 1), (size - 2, size - 2))
        ]
        assert sorted(problem.answer.split()) == sorted(paths)
        assert len(paths) > 1
        assert max(map(len, paths)) < mazes.longest_completion
    with pytest.raises(InputError, match="takes up to"):
        load_problems(f"maze:{size},loops=9")
