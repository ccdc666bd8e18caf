"""Several sources in one run, epochs, the record of successes, and problems that are held out unasked."""

import json
from collections import Counter
from itertools import pairwise

import pytest
import tiny
import yaml
from datasets import Dataset, DatasetDict

import fgrpo
from fgrpo.cli.main import main
from fgrpo.data.problem import Problem, ProblemSet
from fgrpo.rollout.collector import Group
from fgrpo.storage.files import read_rows
from fgrpo.training.curriculum import Mixture, ShuffledEpochs
from fgrpo.training.data import load_data
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.verdict import Verdict

REWARDS = """
async def digit(completion):
    return completion[:1].isdigit()

async def letter(completion):
    return completion[:1].isalpha()

async def length(completion):
    return len(completion)
"""


def problems(name, count):
    listed = [Problem(str(n), f"{name}{n}", "1", source=name) for n in range(count)]
    return ProblemSet(name, listed, "")


def test_every_batch_follows_the_weights_and_each_source_has_its_own_epochs():
    mixture = Mixture({"a": problems("a", 5), "b": problems("b", 50)}, (0,), [3, 1])
    batches = [mixture.draw(8) for _ in range(25)]
    assert all(Counter(p.source for p in batch) == {"a": 6, "b": 2} for batch in batches)
    counts = Counter(p.prompt for batch in batches for p in batch)
    assert counts == {f"a{n}": 30 for n in range(5)} | {f"b{n}": 1 for n in range(50)}


def test_without_weights_an_epoch_has_each_problem_once():
    mixture = Mixture(
        {name: problems(name, size) for name, size in zip("abc", (7, 1, 30), strict=True)}, (0,)
    )
    assert [len({p.prompt for p in mixture.draw(38)}) for _ in range(3)] == [38] * 3


def test_one_source_is_drawn_as_it_always_was():
    one = problems("a", 7)
    assert Mixture({"a": one}, (3, 1)).draw(20) == ShuffledEpochs(one.problems, (3, 1)).draw(20)


def test_solved_problems_come_less_often_and_a_forgotten_one_is_noticed():
    mixture, drawn = Mixture({"a": problems("a", 10)}, (0,), skip_solved=3), []
    for turn in range(1200):
        (problem,) = mixture.draw(1)
        solved = int(problem.id) < 5 and not (problem.id == "0" and turn >= 600)
        mixture.observe([Group(problem, None, [], [Verdict.binary(True), Verdict.binary(solved)])])
        drawn.append(problem.id)
    early, late = Counter(drawn[100:600]), Counter(drawn[700:])
    assert [early["9"] / early[str(n)] for n in range(5)] == pytest.approx([4] * 5, abs=0.3)
    assert late["0"] == pytest.approx(late["9"], abs=1)
    assert max(b - a for a, b in pairwise(n for n, name in enumerate(drawn) if name == "1")) <= 40


@pytest.fixture
def recipe(model_folder, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    tiny.write_rows(tmp_path / "a.jsonl", [{"question": f"{n}+1=", "answer": n + 1} for n in range(12)])
    tiny.write_rows(tmp_path / "b.jsonl", [{"text": f"{n}?", "question": "x"} for n in range(8)])
    own = {
        "sums": {"verifier": "rewards.py:digit", "max_new_tokens": 2, "prompt_template": "s:{prompt}"},
        "words": {
            "verifier": "rewards.py:letter",
            "prompt_column": "text",
            "rewards": ["rewards.py:length=0.1"],
        },
    }
    values = {
        "model": str(model_folder),
        "out": str(tmp_path / "run"),
        "data": ["sums=a.jsonl", "words=b.jsonl"],
    }
    values |= {"data_weights": [3, 1], "sources": own, "holdout": 4, "epochs": 2, "prompts_per_step": 4}
    values |= {"max_new_tokens": 6, "log_groups": 4, "lr": 3e-3, "skip_solved": 2}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(values))
    return tmp_path / "mix.yaml"


def check_graded_and_cut(rows, key):
    for row in rows:
        check = str.isdigit if row[key] == "sums" else str.isalpha
        assert row["correct"] == check(row["completion"][:1])


def test_a_mix_trains_resumes_evaluates_and_recovers_with_each_sources_settings(
    recipe, model_folder, tmp_path
):
    run = fgrpo.train(recipe)
    rollouts = read_rows(run.out / "rollouts.jsonl")
    check_graded_and_cut(rollouts, "source")
    assert len(run.metrics) == 2 * (8 + 4) // 4
    assert {(r["source"], r["prompt"].startswith("s:"), "rewards" in r) for r in rollouts} == {
        ("sums", True, False),
        ("words", False, True),
    }
    for row in run.metrics:
        own = [r["correct"] for r in rollouts if (r["step"], r["source"]) == (row["step"], "sums")]
        assert (len(own), row["success_rate/sums"]) == (24, pytest.approx(sum(own) / 24))
        assert row["length_mean/sums"] <= 2 < row["length_mean/words"]
    scores = [own["pass_at_k"]["1"] for own in run.evals[-1]["sources"].values()]
    assert (len(scores), run.evals[-1]["pass_at_k"]["1"]) == (2, pytest.approx(sum(scores) / 2))
    solved = Counter()
    for row in rollouts:
        solved[row["source"], row["problem_id"]] += row["correct"]
    records = read_rows(run.out / "successes.jsonl")
    assert {(r["source"], r["problem_id"]): sum(r["successes"]) for r in records} == solved

    fgrpo.train(recipe, out=tmp_path / "halves", epochs=1)
    assert fgrpo.train(out=tmp_path / "halves", resume=True, epochs=2).evals[-1] == run.evals[-1]
    assert read_rows(tmp_path / "halves/successes.jsonl") == records
    assert len(fgrpo.train(out=tmp_path / "halves", resume=True, steps=7).metrics) == 7

    data = [f"sums={tmp_path}/a.jsonl", f"words={tmp_path}/b.jsonl"]
    again = fgrpo.evaluate(model=run, data=data, samples=8, out=tmp_path / "eval")["benchmarks"]
    assert [own["pass_at_k"]["1"] for own in again.values()] == pytest.approx(scores)
    samples = read_rows(tmp_path / "eval/samples.jsonl")
    assert {n: max(len(r["tokens"]) for r in samples if r["benchmark"] == n) for n in again} == {
        "sums": 2,
        "words": 6,
    }
    with pytest.raises(fgrpo.InputError, match=r"Say which of them .*a\.jsonl belongs to, as in sums="):
        fgrpo.evaluate(model=run, data=tmp_path / "a.jsonl", out=tmp_path / "unnamed")

    fgrpo.recover(run, out=tmp_path / "recovered", k=4, weights=[0.5], temperatures=[1])
    for path in (tmp_path / "recovered").rglob("samples.jsonl"):
        check_graded_and_cut(read_rows(path), "benchmark")
    fgrpo.recover(run, out=tmp_path / "on-sums", data=data[0], k=2, weights=[0.5], temperatures=[1])
    fgrpo.evaluate(model=tmp_path / "on-sums/model", data=data, samples=4, out=tmp_path / "both")
    check_graded_and_cut(read_rows(tmp_path / "both/samples.jsonl"), "benchmark")
    page = fgrpo.report(run).page.read_text()
    assert all(text in page for text in ("Success rate, words", "step 1, sums", "step 6, words"))


def test_an_edit_of_one_sources_verifier_grades_its_held_out_samples_again(recipe, tmp_path):
    fgrpo.train(recipe, steps=1)
    (tmp_path / "rewards.py").write_text(REWARDS.replace("completion[:1].isalpha()", "True"))
    run = fgrpo.train(recipe, steps=1, resume=True)
    assert [row["sources"]["words"]["pass_at_k"]["1"] for row in run.evals] == [1, 1]


def test_code_runs_only_for_the_source_that_names_it(model_folder, sums, tmp_path, capsys):
    rows = [{"prompt": f"f{n}", "tests": f"assert f() == {n}"} for n in range(2)]
    code = tiny.write_rows(tmp_path / "code.jsonl", rows)
    command = (
        f"train --model {model_folder} --data math={sums} {code} --data-weights 1 1 --out {tmp_path}/run"
    )
    command += " --steps 1 --max-new-tokens 3 --prompts-per-step 2 --group-size 2"
    with pytest.raises(SystemExit):
        main(command.split())
    assert "run only with --verifier code" in " ".join(capsys.readouterr().err.split())
    main([*command.split(), "--sources.code.verifier", "code"])
    assert "math for math; code for code" in capsys.readouterr().err
    (row,) = read_rows(tmp_path / "run/metrics.jsonl")
    assert (row["rollouts/math"], row["rollouts/code"], row["unscored"], row["verifier_failures"]) == (
        2,
        2,
        0,
        0,
    )
    assert fgrpo.load(tmp_path / "run").config["code_isolation"]


def test_tables_and_functions_can_be_mixed_and_another_task_watched(model_folder, other_sums, tmp_path):
    tables = {name: [{"prompt": f"{name}{n}"} for n in range(3)] for name in "ab"}
    own = {"a": {"verifier": lambda completion: 1}, "b": {"verifier": lambda completion: 0}}
    job = {"model": model_folder, "out": tmp_path / "run", "steps": 1, "max_new_tokens": 2}
    held_out = {"a": [{"prompt": "c"}], "other": other_sums}
    run = fgrpo.train(
        **job, data=tables, eval_data=held_out, sources=own | {"other": {"verifier": "exact_match"}}
    )
    assert (run.metrics[0]["success_rate/a"], run.metrics[0]["success_rate/b"]) == (1, 0)
    assert [own["problems"] for own in run.evals[0]["sources"].values()] == [1, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_weights": [1]}, "a number for each source"),
        ({"sources": {"sum": {}}}, "settings for 'sum', but the sources are called sums, words"),
        ({"sources": {"sums": {"lr": 1}}}, "sums cannot set 'lr'"),
        ({"sources": {"sums": {"max_new_tokens": 0}}}, "sums: max_new_tokens"),
        ({"data": ["x/a.jsonl", "y/a.csv"]}, "Two sources of data are called 'a'"),
        ({"steps": 3, "epochs": 1}, "steps or epochs"),
        ({"eval_data": "test.jsonl", "holdout": 0}, "Say which of them test.jsonl belongs to"),
        ({"data": ["sums=countdown:3", "words=maze:5"], "sources": {}}, "has no epochs"),
        ({"data": ["countdown:3", "maze:5"], "sources": {}, "data_weights": []}, "Set data_weights"),
        ({"data": DatasetDict(one=Dataset.from_list([{"prompt": "a"}]))}, "not a dict of splits"),
        ({"max_success_rate": 0.5}, "success_rates goes with"),
    ],
)
def test_mistakes(recipe, changes, message):
    with pytest.raises(fgrpo.InputError, match=message):
        fgrpo.train(recipe, **changes)


def test_an_evaluation_filters_the_problems_by_their_success_rate(model_folder, sums, tmp_path):
    job = {"model": model_folder, "data": sums, "max_new_tokens": 2}
    job["verifier"] = lambda completion, answer: int(answer) == 0 or (int(answer) > 1 and completion < "5")
    fgrpo.evaluate(**job, samples=16, limit=5, out=tmp_path / "rates")
    solved = Counter()
    for row in read_rows(tmp_path / "rates/samples.jsonl"):
        solved[row["problem_id"]] += row["correct"]
    bounds = {"success_rates": tmp_path / "rates", "min_success_rate": 1 / 16, "max_success_rate": 15 / 16}
    run = fgrpo.train(**job, **bounds, out=tmp_path / "run", steps=1)
    kept = {row["id"] for row in read_rows(run.out / "manifest.jsonl")}
    assert kept == {name for name, count in solved.items() if 0 < count < 16} | {"5"} == {"3", "4", "5"}


@pytest.mark.parametrize(
    ("size", "changes", "held_out"), [(199, {}, 0), (200, {}, 20), (3000, {}, 100), (3000, {"holdout": 0}, 0)]
)
def test_problems_are_held_out_unasked_if_there_are_enough(size, changes, held_out, tmp_path, caplog):
    path = tiny.write_rows(tmp_path / "many.jsonl", [{"question": f"{n}=", "answer": n} for n in range(size)])
    caplog.set_level("INFO")
    data = load_data(TrainSettings.from_values({"model": "m", "data": path, "out": "o", **changes}))
    assert (len(data.held_out_problems), len(data.first.problems)) == (held_out, size - held_out)
    assert ("--holdout 0 trains on them too" in caplog.text) == bool(held_out)


def test_a_model_that_was_trained_on_everything_gets_nothing_held_out(model_folder, tmp_path):
    path = tiny.write_rows(tmp_path / "many.jsonl", [{"question": f"{n}=", "answer": n} for n in range(200)])
    job = {"data": path, "steps": 1, "max_new_tokens": 1, "verifier": lambda completion: completion < "5"}
    first = fgrpo.train(**job, model=model_folder, holdout=0, out=tmp_path / "first")
    assert not fgrpo.train(**job, model=first, out=tmp_path / "second").evals
    assert json.loads((first.out / "checkpoints/step-000001/state.json").read_text())["successes"]
