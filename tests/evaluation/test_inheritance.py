"""What a run passes on to its evaluations, and to the runs that start from it."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import fgrpo
from fgrpo.tasks.sources import task_limit

REWARD = "def low(completion):\n    return completion[:1] in ('0', '1', '2', '3', '4')\n"
QUICK = {"samples": 2, "verifier_workers": 0}


@pytest.fixture
def train(model_folder, sums, other_sums, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    usual = {"model": model_folder, "data": sums, "verifier": "reward.py:low", "verifier_workers": 0}
    usual |= {"steps": 1, "max_new_tokens": 7, "prompts_per_step": 2, "lr": 1e-2}
    return lambda out="run", **changes: fgrpo.train(**{**usual, "out": out, **changes})


def config(folder, *keys):
    return [fgrpo.load(folder).config[key] for key in keys]


def test_every_model_gets_the_longest_limit_of_the_runs(train, model_folder, caplog):
    caplog.set_level("INFO")
    train(), train("longer", max_new_tokens=9, steps=0)
    fgrpo.evaluate(model="run", data="other.jsonl", **QUICK, out="one")
    assert max(len(row["tokens"]) for row in fgrpo.load("one").samples) == 7
    assert f"Verifier: {Path.cwd()}/reward.py:low" in caplog.text
    fgrpo.evaluate(model=[model_folder, "run", "longer"], data="other.jsonl", **QUICK, out="all")
    assert [config(path, "max_new_tokens") for path in Path("all").glob("*/temperature-1")] == [[9]] * 3


@pytest.mark.parametrize(
    ("context", "template", "limit"),
    [(256, None, 252), (10**5, None, 4096), (10**5, "{{ messages[0].content }}{# <think> #}", 32768)],
)
def test_without_a_run_the_limit_suits_the_model(sums, tmp_path, context, template, limit):
    tiny.model(max_position_embeddings=context, eos_token_id=[0, 3, 4, 5, 6]).save_pretrained(tmp_path / "m")
    tiny.tokenizer(chat_template=template).save_pretrained(tmp_path / "m")
    fgrpo.evaluate(model=tmp_path / "m", data=sums, samples=1, verifier="exact_match", out=tmp_path / "e")
    assert config(tmp_path / "e", "max_new_tokens") == [limit]


def test_a_run_stops_if_its_default_limit_cuts_off_most_rollouts(train, monkeypatch):
    monkeypatch.setattr("fgrpo.training.data.DEFAULT_NEW_TOKENS", 2)
    with pytest.raises(fgrpo.InputError, match="default limit of 2 tokens"):
        train(max_new_tokens=None)
    assert train(max_new_tokens=2).metrics[0]["truncated"] > 0.5


def test_a_verifier_is_inherited_or_asked_for_and_never_becomes_math(train, model_folder):
    train(success_threshold=0.5)
    fgrpo.blend(model_folder, "run", weight=0.5, out="blend")
    fgrpo.train(model="run", data="other.jsonl", steps=0, out="next")
    fgrpo.evaluate(model="blend", data="other.jsonl", **QUICK, out="blended")
    for folder in ("next", "blended"):
        assert config(folder, "verifier", "success_threshold", "max_new_tokens") == [
            f"{Path.cwd()}/reward.py:low",
            0.5,
            7,
        ]
    with pytest.raises(fgrpo.InputError, match="separate commands"):
        fgrpo.evaluate(model="run", data=["other.jsonl", "aime24=other.jsonl"], **QUICK, out="mixed")

    Path("moved").mkdir()
    shutil.move("reward.py", "moved")
    for command in (fgrpo.evaluate, fgrpo.train):
        with pytest.raises(fgrpo.InputError, match=r"reward\.py:low, which is not available"):
            command(model="run", data="other.jsonl", out="refused")
    fgrpo.evaluate(model="run", data="other.jsonl", verifier="moved/reward.py:low", **QUICK, out="found")
    assert config("found", "success_threshold") == [0.5]
    assert len(train(verifier="moved/reward.py:low", steps=2, resume=True).metrics) == 2


def test_prompts_from_the_training_data_are_left_out_of_every_score(train, sums, other_sums, model_folder):
    Path("both.jsonl").write_text(sums.read_text().replace('="', '= "') + other_sums.read_text())
    run = train(eval_data="both.jsonl", keep_best="pass@1")
    clean = train("clean", eval_data="other.jsonl")
    assert [(row["problems"], row["left_out"]) for row in run.evals] == [(6, 6)] * 2
    assert [row["pass_at_k"] for row in run.evals] == [row["pass_at_k"] for row in clean.evals]
    assert "6 problems are left out" in fgrpo.report(run).page.read_text()
    with pytest.raises(fgrpo.InputError, match="nothing is held out"):
        train("none", eval_data=sums)

    later = train("later", model="run", data=[{"prompt": "9+9=", "answer": 18}])
    models = fgrpo.evaluate(model=[model_folder, later.out], data="both.jsonl", **QUICK, out="e")["models"]
    found = [model["temperatures"]["1"]["benchmarks"]["both"] for model in models.values()]
    assert [(one["problems"], one["left_out"]) for one in found] == [(6, 6)] * 2
    search = {"k": 2, "weights": [1], "temperatures": [1], "verifier_workers": 0}
    for number, data in enumerate([{"data": "both.jsonl"}, {}]):
        summary = fgrpo.recover("run", **data, **search, out=f"recovered-{number}")
        assert summary["problems"] + summary["validation_problems"] == 6
    with pytest.raises(fgrpo.InputError, match="trained on every problem"):
        fgrpo.recover("run", data=sums, **search, out="refused")
    fgrpo.evaluate(model="run", data=sums, **QUICK, out="training")
    assert "These are not held-out scores" in fgrpo.report("training").page.read_text()


def test_a_generated_task_never_draws_a_held_out_problem(tmp_path):
    job = {"model": "maze:small", "data": "maze:7", "eval_data": "maze:7@train", "eval_limit": 2}
    run = fgrpo.load(
        fgrpo.train(**job, steps=1, prompts_per_step=32, group_size=2, log_groups=32, out=tmp_path / "r")
    )
    assert len(run.rollouts) == 64
    assert not {row["prompt"] for row in run.rollouts} & {row["prompt"] for row in run.problems}
    scored = fgrpo.evaluate(
        model=tmp_path / "r", data="maze:7@train", limit=4, exact=True, out=tmp_path / "e"
    )
    assert [(found["problems"], found["left_out"]) for found in scored["benchmarks"].values()] == [(2, 2)]


def counts(model, **settings):
    shutil.rmtree("e", ignore_errors=True)
    (found,) = fgrpo.evaluate(model=model, data="both.jsonl", **QUICK | settings, out="e")[
        "benchmarks"
    ].values()
    return found["problems"], found["left_out"], Path(str(config("e", "verifier")[0])).name


@pytest.mark.slow
def test_a_link_a_blend_and_a_recovery_know_their_run_wherever_it_is(train, model_folder, sums, other_sums):
    Path("both.jsonl").write_text(sums.read_text() + other_sums.read_text())
    train()
    Path("latest").symlink_to("run/model")
    assert counts("latest") == (6, 6, "reward.py:low")
    fgrpo.blend(model_folder, "run", weight=0.5, out="blend")
    fgrpo.recover("run", data=other_sums, k=2, weights=[1], temperatures=[1], verifier_workers=0, out="back")
    shutil.rmtree("run")
    assert counts("blend") == counts("back") == counts("back/model") == (6, 6, "reward.py:low")

    record = json.loads(Path("blend/blend.json").read_text())
    del record["run"]  # as in format 1
    Path("blend/blend.json").write_text(json.dumps(record))
    with pytest.raises(fgrpo.InputError, match="which is gone"):
        counts("blend")


def test_a_template_hides_no_prompt_that_was_trained_on(train):
    rows = [{"question": "+", "left": n, "answer": n} for n in range(4)]
    Path("both.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(data=rows[:1], prompt_template="{left}{question}")
    assert counts("run", prompt_template="{question} a {left}")[:2] == (3, 1)
    train("plain", data=[{"question": "1+1="}])
    Path("both.jsonl").write_text('{"question": "1+1="}\n{"question": "1+2="}')
    assert counts("plain", prompt_template="a {question}")[:2] == (1, 1)


def test_another_tasks_longer_answers_are_not_cut_off(tmp_path):
    job = {"model": "maze:small", "data": "maze:9", "steps": 0, "eval_limit": 1}
    run = fgrpo.train(**job, max_new_tokens=3, out=tmp_path / "r")
    fgrpo.evaluate(model=run.out, data="maze:7", limit=1, samples=1, out=tmp_path / "e")
    assert config(tmp_path / "e", "max_new_tokens") == [task_limit("maze:7")]


def test_a_run_stops_if_its_default_limit_cuts_off_its_held_out_start(train, monkeypatch):
    monkeypatch.setattr("fgrpo.training.data.DEFAULT_NEW_TOKENS", 2)
    with pytest.raises(fgrpo.InputError, match="default limit of 2 tokens"):
        train(max_new_tokens=None, eval_data="other.jsonl", steps=0)
    assert train(max_new_tokens=2, eval_data="other.jsonl").evals[0]["truncated"]
