from collections import Counter

import pytest

from fgrpo.objective import memory
from fgrpo.objective.memory import RETRIES, Entry, Memory, Result, Visit


def note(kept, *results):
    kept.note([Visit("p", RETRIES)] * len(results), [Result(*result) for result in results], 8)


def everything(kept):
    return sorted(kept.draw(1, 100, (0,)), key=lambda entry: entry.prompt)


def test_only_problems_that_were_solved_and_missed_come_in_and_later_visits_add_up():
    note(kept := Memory(), ([1], [], 4), ([2], [[7]] * 4, 4))
    assert everything(kept) == []
    note(kept, ([3], [[7], [7], [8, 9]], 4), ([3], [], 4), ([3], [[6]] * 4, 4))
    assert everything(kept) == [Entry((3,), ((7,), (8, 9), (6,)), successes=7, rollouts=12)]


def test_a_late_success_is_remembered_with_its_failures_and_no_verdict_is_no_failure():
    kept = Memory()
    kept.note([Visit("wrong"), Visit("ungraded")], [Result([5], [], 2), Result([6], [], 0)], 8)
    assert kept.retries == [Visit("wrong", retry=1, failures=2)]
    kept.note(kept.retries, [Result([5], [[9], [9]], 2)], 8)
    assert (kept.retries, everything(kept)) == ([], [Entry((5,), ((9,),), successes=2, rollouts=4)])


@pytest.mark.parametrize(("size", "retried"), [(1, 0), (2, 1), (8, 6)])
def test_retries_leave_room_for_new_problems(size, retried):
    (kept := Memory()).note([Visit(n) for n in range(size)], [Result([n], [], 2) for n in range(size)], size)
    assert [visit.problem for visit in kept.retries] == list(range(retried))


def test_it_comes_back_from_disk(tmp_path):
    kept, again = Memory(), Memory()
    kept.note([Visit(0), Visit(1), Visit(2)], [Result([n], [[7, 8]] * n, 4) for n in range(3)], 8)
    for _ in range(2):
        kept.save(tmp_path)
    again.load(tmp_path)
    assert (again.retries, again.draw(1, 8, (3,))) == ([Visit(0, 1, 4)], kept.draw(1, 8, (3,)))


def test_seldom_solved_problems_are_drawn_more_often():
    note(kept := Memory(), *(([successes], [[0]] * successes, 16) for successes in (1, 2, 4)))
    drawn = Counter(kept.draw(0.1, 8, (0, step))[0].successes for step in range(4000))
    assert [drawn[count] / 4000 for count in (1, 2, 4)] == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.025)


def test_its_size_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_TOKENS", 20)
    note(kept := Memory(), *(([prompt], [[token] for token in range(10)], 11) for prompt in range(5)))
    assert [entry.prompt for entry in everything(kept)] == [(3,), (4,)]
    assert everything(kept)[0].solutions == tuple((token,) for token in range(2, 10))
