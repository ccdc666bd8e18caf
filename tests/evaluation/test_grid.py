"""Evaluations at several temperatures, of several models, and of a run's checkpoints."""

import json
from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest

import fgrpo
from fgrpo.analysis.passk import pass_curves, temporal_pass_curves
from fgrpo.cli.main import main
from fgrpo.data.stored import stored_fault
from fgrpo.evaluation.selection import Candidate, select, split_keys
from fgrpo.evaluation.store import Benchmark, Tally
from fgrpo.model import loading
from fgrpo.storage.files import read_rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sizes = {"sft_steps": 60, "sft_batch_size": 16, "steps": 3, "save_every": 1, "keep_checkpoints": 3}
    out = tmp_path_factory.mktemp("grid") / "run"
    return fgrpo.train(model="maze:small", data="maze:7", lr=1e-3, eval_limit=8, out=out, **sizes).out


def successes(folder):
    return [
        row["success"] for row in sorted(read_rows(folder / "problems.jsonl"), key=lambda row: row["key"])
    ]


def test_each_temperature_is_the_plain_evaluation_and_the_model_loads_once(
    model_folder, sums, tmp_path, monkeypatch
):
    job = {"model": model_folder, "data": sums, "samples": 4, "max_new_tokens": 3, "verifier_workers": 0}
    plain = fgrpo.evaluate(**job, temperature=0.3, out=tmp_path / "plain")
    loads, load = [], loading.load_policy
    monkeypatch.setattr(loading, "load_policy", lambda *args: loads.append(1) or load(*args))
    (model,) = fgrpo.evaluate(**job, temperatures=[0.3, 2], exhaustive=True, out=tmp_path / "grid")[
        "models"
    ].values()
    assert (list(model["temperatures"]), model["temperatures"]["0.3"], loads) == (
        ["0.3", "1", "2"],
        plain,
        [1],
    )
    rows = read_rows(tmp_path / "grid" / model_folder.name / "temperature-0.3/samples.jsonl")
    assert rows == read_rows(tmp_path / "plain/samples.jsonl")
    fgrpo.evaluate(**job, temperatures=[0.3, 2], out=tmp_path / "grid")
    assert loads == [1]
    (model,) = fgrpo.evaluate(**job, temperatures=[2], out=tmp_path / "grid")["models"].values()
    assert list(model["temperatures"]) == ["0.3", "1", "2"]
    with pytest.raises(fgrpo.InputError, match="seed was 0"):
        fgrpo.evaluate(**job, temperatures=[0.3], seed=1, out=tmp_path / "grid")
    assert fgrpo.load(tmp_path / "grid").config["temperatures"] == [0.3, 1, 2]


def test_a_base_gets_the_chat_template_that_its_run_was_given(model_folder, sums, tmp_path):
    (template := tmp_path / "t.jinja").write_text("a{{ messages[0].content }}")
    job = {"data": sums, "max_new_tokens": 4, "verifier_workers": 0}
    run = fgrpo.train(model=model_folder, **job, chat_template=template, steps=0, out=tmp_path / "run")
    fgrpo.evaluate(model=[model_folder, run], **job, samples=2, out=tmp_path / "grid")
    fgrpo.recover(run, **job, k=2, weights=[1], temperatures=[1], out=tmp_path / "recovered")
    for folder in ("grid", "recovered/evaluations"):
        base, same = map(read_rows, (tmp_path / folder).glob("*/*/samples.jsonl"))
        assert base == same


def test_the_choice_never_sees_the_reported_problems():
    def benchmark(validation, reported):
        return Benchmark(
            {key: Tally(key, 0, p) for key, p in zip("abcd", [*validation, *reported], strict=True)}
        )

    # On the validation problems, cold wins at k = 1 and hot at k = 8. On the others it is the reverse.
    cold, hot = Candidate("m", 0.5), Candidate("m", 2)
    found = {cold: [benchmark([1, 0], [0.3, 0.3])], hot: [benchmark([0.3, 0.3], [1, 0])]}
    selection = select(found, [split_keys("dcba", 2)], 8)
    assert (selection.chosen[0], selection.chosen[7]) == (cold, hot)
    assert selection.curves[0].mean(0)[[0, 7]] == pytest.approx([0.3, 0.5])


def test_temporal_sampling_against_enumeration():
    outcomes = [[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]]
    found = temporal_pass_curves([pass_curves(np.array([4]), np.array([sum(row)]), 4) for row in outcomes])
    for k, shares in enumerate([(1, 0, 0), (1, 1, 0), (1, 1, 1), (2, 1, 1)], 1):
        draws = product(*(combinations(row, share) for row, share in zip(outcomes, shares, strict=True)))
        assert found[0, k - 1] == pytest.approx(fmean(any(map(any, draw)) for draw in draws))


@pytest.mark.slow
def test_checkpoints_with_temporal_sampling(run, tmp_path, capsys):
    flags = f"eval --model {run}/warmup {run} --data maze:7 --limit 8 --exact --temporal-sampling"
    main([*flags.split(), "--temperatures", "0.5", "--out", str(tmp_path), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert list(summary["models"]) == [
        "warmup",
        *(f"run, step {n}" for n in (1, 2, 3)),
        "run, temporal sampling",
    ]
    probs = {
        (step, t): successes(tmp_path / f"run-step-{step}/temperature-{t}")
        for step in (3, 2, 1)
        for t in (1, 0.5)
    }
    assert probs[3, 1] == pytest.approx(successes(run / "heldout/latest"), rel=1e-4)
    ((scope, shared),) = summary["models"]["run, temporal sampling"]["temperatures"]["1"][
        "benchmarks"
    ].items()
    triples = zip(probs[3, 1], probs[2, 1], probs[1, 1], strict=True)
    assert shared["pass_at_k"]["4"] == pytest.approx(
        fmean(1 - (1 - c) ** 2 * (1 - b) * (1 - a) for c, b, a in triples)
    )
    step, t = max(probs, key=lambda key: fmean(probs[key][:2]))
    best = summary["best"][scope]["models"]["run, best checkpoint"]
    assert (best["model"]["1"], best["temperature"]["1"]) == (f"run, step {step}", t)
    assert best["pass_at_k"]["1"] == pytest.approx(fmean(probs[step, t][2:]))
    assert "run, step 3, best T" in (tmp_path / "report.html").read_text()


def test_exact_scores_agree_with_sampling_at_another_temperature(run, tmp_path):
    job = {"model": run / "warmup", "data": "maze:7", "limit": 2, "temperature": 0.6, "verifier_workers": 0}
    exact, sampled = (
        next(iter(fgrpo.evaluate(**job, **how)["benchmarks"].values()))["pass_at_k"]["1"]
        for how in ({"exact": True, "out": tmp_path / "a"}, {"samples": 500, "out": tmp_path / "b"})
    )
    assert exact > 0.02
    assert sampled == pytest.approx(exact, abs=3 * (exact / 1000) ** 0.5)
    with pytest.raises(fgrpo.InputError, match="exact was True"):
        fgrpo.evaluate(**job, out=tmp_path / "a")


def test_separate_evaluations_are_compared_at_their_best(run, tmp_path):
    job = {"data": "maze:7", "limit": 8, "exact": True}
    fgrpo.evaluate(**job, model=run / "warmup", temperatures=[0.2], out=tmp_path / "base")
    fgrpo.evaluate(**job, model=run, temperature=0.7, out=tmp_path / "mine")
    text = str(fgrpo.report(tmp_path / "base", tmp_path / "mine"))
    assert "Its temperature was 0.7 and that of base 1" in text
    assert "made on 2 problems" in text
    assert "Only one temperature was tried for mine" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoints": True}, "that has checkpoints"),
        ({"temperatures": [-1]}, "temperatures"),
        ({"temperatures": [2], "validation": 6}, "leaves none"),
        ({"validation": 2}, "applies to a choice"),
        ({"exact": True}, "cannot be listed"),
    ],
)
def test_refusals(model_folder, sums, tmp_path, changes, message):
    with pytest.raises(fgrpo.InputError, match=message):
        fgrpo.evaluate(model=model_folder, data=sums, out=tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_an_unfinished_run_is_called_that(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_bytes((run / "config.yaml").read_bytes())
    with pytest.raises(fgrpo.InputError, match="has not finished"):
        fgrpo.evaluate(model=tmp_path / "run", data="maze:7", limit=1, out=tmp_path / "out")


def test_only_temperatures_that_can_win_get_all_samples(run, tmp_path):
    job = {"model": run / "warmup", "data": "maze:7", "limit": 24, "validation": 8, "verifier_workers": 0}
    job |= {"temperature": 0.05, "temperatures": [1, 20], "samples": 64}
    summary = fgrpo.evaluate(**job, out=tmp_path)
    ((name, best),) = summary["best"].items()
    found = {t: own["benchmarks"][name] for t, own in summary["models"]["warmup"]["temperatures"].items()}
    sizes = {t: (own["samples"], own["max_successes"]) for t, own in found.items()}
    assert sizes == {"0.05": (64, None), "1": (64, 8), "20": (16, 8)}
    assert found["20"]["samples_drawn"] == found["20"]["problems"] * 16
    assert best["models"]["warmup"]["temperature"]["64"] == 1
    rows = read_rows(tmp_path / "warmup/temperature-1/problems.jsonl")
    problems = sorted((row for row in rows if not stored_fault(row)), key=lambda row: row["key"])
    solved = {
        r["problem_id"] for r in read_rows(tmp_path / "warmup/temperature-1/samples.jsonl") if r["correct"]
    }
    assert best["models"]["warmup"]["pass_at_k"]["64"] == fmean(
        row["problem_id"] in solved for row in problems[8:]
    )
    assert fgrpo.evaluate(**job, out=tmp_path) == summary
    assert "best T" in fgrpo.report(tmp_path).text
    with pytest.raises(fgrpo.InputError, match="must not be reported"):
        fgrpo.evaluate(**job | {"validation": 4}, out=tmp_path)


def test_earlier_checkpoints_stop_early_and_the_gate_checks_the_last(run, tmp_path):
    job = {"data": "maze:7", "limit": 4, "samples": 32, "verifier_workers": 0, "max_drop": "pass@32=50"}
    summary = fgrpo.evaluate(model=[run / "warmup", run], **job, checkpoints=True, out=tmp_path)
    (scores,) = summary["scores"].values()
    assert [own["max_successes"] for own in scores.values()] == [None, 8, 8, None]
    assert summary["gate"][-1]["model"] == "run, step 3"
    assert "best checkpoint" in fgrpo.report(tmp_path).text
