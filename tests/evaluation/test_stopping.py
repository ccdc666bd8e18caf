"""`max_successes`: the estimator in exact arithmetic, and evaluations that use it."""

import random
import threading
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from mock_vllm import MockVLLM

import fgrpo
from fgrpo.analysis.passk import chance_unsolved, pass_curves, stop_at
from fgrpo.evaluation.forgetting import forgetting
from fgrpo.model import decoding
from fgrpo.rollout import local
from fgrpo.rollout.stopping import EarlyStopping
from fgrpo.storage.files import read_rows, write_rows


def sequences(n, p):
    for outcomes in product([False, True], repeat=n):
        yield outcomes, p ** sum(outcomes) * (1 - p) ** (n - sum(outcomes))


@pytest.mark.parametrize("most", [2, 3, 7, 8])
@pytest.mark.parametrize("p", [Fraction(1, 9), Fraction(1, 2), Fraction(4, 5)])
def test_pass_at_k_is_unbiased_in_fractions(most, p):
    mean = 0
    for outcomes, chance in sequences(7, p):
        samples, successes = (np.array([Fraction(count)]) for count in stop_at(outcomes, most))
        mean += chance * np.array([*map(Fraction, pass_curves(samples, successes, 7, most)[0])])
    assert list(mean) == [1 - (1 - p) ** k for k in range(1, 8)]


@pytest.mark.parametrize("rules", [((4, 2), (4, 2)), ((4, 4), (4, 2)), ((3, 3), (4, 4))])
def test_the_problems_lost_by_chance_are_unbiased(rules):
    p, mean = Fraction(1, 3), 0
    for (a, first), (b, second) in product(*(sequences(n, p) for n, _ in rules)):
        totals = np.add(stop_at(a, rules[0][1]), stop_at(b, rules[1][1])).tolist()
        mean += first * second * chance_unsolved(*totals, *rules)
    assert mean == pytest.approx((1 - (1 - p) ** rules[0][0]) * (1 - p) ** rules[1][0])


@given(st.integers(1, 200), st.integers(1, 16), st.floats(0, 1), st.floats(0, 0.5), st.integers())
def test_the_rule_draws_what_it_needs_and_at_most_a_quarter_more(n, most, rate, stored, seed):
    rng = random.Random(seed)
    outcomes = [rng.random() < rate for _ in range(n)]
    known = {index: outcomes[index] for index in range(n) if rng.random() < stored}
    rule, drawn = EarlyStopping([i for i in range(n) if i not in known], most, known), []
    while batch := rule.next_batch():
        for index in rng.sample(batch, len(batch)):
            assert not rule.next_batch()
            rule.observe([index], [outcomes[index]])
        drawn += batch
    needed, _ = stop_at(outcomes, most)
    assert {*drawn, *known} >= set(range(needed))
    assert len(drawn) == len(set(drawn) - set(known))
    assert max(drawn, default=0) < 1.25 * needed


def below_the_answer(completion, answer):
    return completion[:1].isdigit() and int(completion[0]) < 3 * int(answer)


@pytest.fixture
def job(model_folder, sums):
    return {
        "model": model_folder,
        "data": sums,
        "verifier": below_the_answer,
        "max_new_tokens": 2,
        "samples": 48,
    }


def by_problem(folder):
    found = {}
    for row in sorted(read_rows(folder / "samples.jsonl"), key=lambda row: row["index"]):
        found.setdefault(row["problem_id"], []).append(row)
    return found


def scores(summary):
    return summary["benchmarks"]["sums"]


def naive_pass_at_1(folder, most):
    estimates = []
    for rows in by_problem(folder).values():
        assert [row["index"] for row in rows] == list(range(len(rows)))
        right = [place for place, row in enumerate(rows, 1) if row["correct"]]
        estimates.append((most - 1) / (right[most - 1] - 1) if len(right) >= most else len(right) / 48)
        assert len(rows) == 48 or right[most - 1] <= len(rows) <= 1.25 * right[most - 1]
    return np.mean(estimates)


def test_it_is_extended_to_more_successes_and_to_all_samples(job, tmp_path):
    whole = scores(fgrpo.evaluate(**job, out=tmp_path / "whole"))
    for most in (2, 4):
        found = scores(fgrpo.evaluate(**job, max_successes=most, out=tmp_path / "part"))
        assert found["pass_at_k"]["1"] == pytest.approx(naive_pass_at_1(tmp_path / "part", most))
        assert found["pass_at_k"]["48"] == whole["pass_at_k"]["48"] < 1
        assert found["samples_drawn"] < 0.8 * whole["samples_drawn"]
        first = [row for rows in by_problem(tmp_path / "whole").values() for row in rows[:most]]
        assert found["mean_tokens"] == np.mean([len(row["tokens"]) for row in first])
    text = fgrpo.report(tmp_path / "whole", tmp_path / "part").text
    assert "it lost 0 and gained 0" in text
    assert "subsampling" not in text
    with pytest.raises(fgrpo.InputError, match="without --max-successes"):
        forgetting(tmp_path / "part", out=tmp_path / "rare")

    # An extension that has not ended is still read by the rule that its samples follow.
    assert (
        scores(fgrpo.evaluate(**job, out=tmp_path / "part", callbacks=lambda _: True))["pass_at_k"]
        == found["pass_at_k"]
    )
    assert scores(fgrpo.evaluate(**job, out=tmp_path / "part")) == whole
    assert by_problem(tmp_path / "part") == by_problem(tmp_path / "whole")


def test_samples_count_by_index_and_those_after_a_gap_wait_for_it(job, tmp_path):
    job |= {"max_successes": 3, "out": tmp_path / "out"}
    whole, path = scores(fgrpo.evaluate(**job)), tmp_path / "out/samples.jsonl"
    rows = sorted(read_rows(path), key=lambda row: not row["correct"])
    write_rows(path, rows)
    assert scores(fgrpo.load(tmp_path / "out").summary) == whole
    write_rows(path, [row for row in rows if row["index"] != 2])
    assert scores(fgrpo.load(tmp_path / "out").summary)["samples"] == 2
    assert scores(fgrpo.evaluate(**job))["pass_at_k"] == whole["pass_at_k"]


def test_with_vllm_and_with_several_turns(job, model_folder, tmp_path):
    with MockVLLM(model_folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        turns = {
            "environment_factory": tiny.Echo,
            "max_new_tokens": 12,
            "verifier": lambda completion: any(map(str.isdigit, completion)),
        }
        for name, how in {
            "vllm": {
                "engine": "vllm",
                "endpoint": server.url,
                "verifier": lambda completion: any(map(str.isdigit, completion)),
            },
            "turns": turns,
        }.items():
            found = scores(fgrpo.evaluate(**job | how, max_successes=2, limit=3, out=tmp_path / name))
            assert found["pass_at_k"]["1"] == pytest.approx(naive_pass_at_1(tmp_path / name, 2))
            assert found["samples_drawn"] < 3 * 48
        server.shutdown()


def test_a_runs_held_out_scores_stop_early_too(job, other_sums, tmp_path):
    shared = {key: job[key] for key in ("model", "verifier", "max_new_tokens")}
    held_out = {"eval_data": job["data"], "eval_samples": 48, "eval_max_successes": 3}
    run = fgrpo.train(**shared, data=other_sums, **held_out, steps=0, out=tmp_path / "run")
    assert run.evals[0]["pass_at_k"]["1"] == pytest.approx(naive_pass_at_1(run.out / "heldout/start", 3))
    assert run.evals[0]["pass_at_k"]["48"] == scores(fgrpo.load(run).summary)["pass_at_k"]["48"]


@pytest.mark.parametrize("waiting_tokens", [0, 64])
def test_each_prompt_is_computed_once(waiting_tokens, model_folder, sums, tmp_path, monkeypatch):
    computed, prefill = [], decoding._Prefill
    monkeypatch.setattr(local, "_WAITING_TOKENS", waiting_tokens)
    job = {"model": model_folder, "data": sums, "samples": 64, "max_new_tokens": 4, "sampling_batch_size": 8}
    job["verifier"] = lambda completion: completion[:1] in ("1", "2")
    fgrpo.evaluate(**job, out=tmp_path / "all")
    monkeypatch.setattr(decoding, "_Prefill", lambda *given: computed.extend(given[1]) or prefill(*given))
    fgrpo.evaluate(**job, max_successes=4, out=tmp_path / "stopped")
    everything, stopped = (
        {
            (row["problem_id"], row["index"]): row["tokens"]
            for row in read_rows(tmp_path / name / "samples.jsonl")
        }
        for name in ("all", "stopped")
    )
    assert len(stopped) > 100
    assert stopped.items() <= everything.items()
    assert len([prompt for prompt in computed if len(prompt) == 4]) == 6
