import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import tiny
from scipy import stats

import fgrpo
from fgrpo.analysis.statistics import mean_over_seeds
from fgrpo.cli.main import main
from fgrpo.evaluation.summary import is_complete
from fgrpo.storage.files import read_rows
from fgrpo.study.settings import read_study
from fgrpo.training.run import run_training
from fgrpo.training.settings import TrainSettings

ROOT = Path(__file__).parents[2]
SHARED = """
model: maze:small
data: maze:7,loops=2
sft_steps: 30
sft_batch_size: 8
steps: 3
lr: 1e-3
eval_limit: 12
"""
STUDY = f"""{SHARED}
seeds: [3, 4]
arms:
  grpo: {{gamma: 0}}
  gamma-1: {{gamma: 1}}
  gamma-9: {{gamma: 9, system_prompt: ~}}
choose:
  fgrpo: [gamma-1, gamma-9]
validation: 4
"""


def sweep(folder, *flags):
    main(["sweep", str(folder / "s.yaml"), "--out", str(folder / "out"), "--workers", "2", *flags])
    return json.loads((folder / "out/summary.json").read_text())


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "s.yaml").write_text(STUDY)
    return folder, sweep(folder)


def successes(run):
    return [row["success"] for row in sorted(read_rows(run / "problems.jsonl"), key=lambda row: row["key"])]


def test_an_arm_is_the_run_that_train_would_make(swept, tmp_path):
    out = swept[0] / "out"
    (tmp_path / "r.yaml").write_text(SHARED)
    start = {"model": out / "base/model", "sft_steps": 0}
    alone = fgrpo.train(tmp_path / "r.yaml", **start, gamma=1, seed=4, out=tmp_path / "run")
    assert successes(out / "runs/gamma-1/seed-4/heldout/latest") == pytest.approx(
        successes(alone.out / "heldout/latest"), rel=1e-3
    )


def test_the_choice_is_made_on_problems_that_are_not_reported(swept):
    folder, summary = swept
    probs = {
        arm: [successes(folder / f"out/runs/{arm}/seed-{seed}/heldout/latest") for seed in (3, 4)]
        for arm in ("gamma-1", "gamma-9")
    }
    marks = {arm: fmean(fmean(run[:4]) for run in runs) for arm, runs in probs.items()}
    assert summary["choices"]["fgrpo"]["validation"] == pytest.approx(marks, rel=1e-5)
    reported = fmean(1 - (1 - p) ** 256 for run in probs[max(marks, key=marks.get)] for p in run[4:])
    assert summary["arms"]["fgrpo"]["pass_at_k"]["256"] == pytest.approx(reported, rel=1e-5)
    assert summary["arms"]["base"]["by_seed"]["retained_mass"] == [1]


def test_the_report_needs_only_the_summary(swept, tmp_path, capsys):
    shutil.copy(swept[0] / "out/summary.json", tmp_path)
    main(["report", str(tmp_path)])
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("grpo"))
    assert line.split()[1] == f"{100 * swept[1]['arms']['grpo']['pass_at_k']['1']:.1f}"
    assert "data:image/svg" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_study_goes_on_and_refuses_other_settings(swept, capsys):
    folder, first = swept
    log = folder / "out/runs/grpo/seed-3/metrics.jsonl"
    before = log.read_bytes()
    more = sweep(folder, "--seeds", "3", "4", "5", "--only", "grpo")
    assert more["arms"]["grpo"]["by_seed"]["pass@1"][:2] == first["arms"]["grpo"]["by_seed"]["pass@1"]
    assert (list(more["arms"]), log.read_bytes()) == (["base", "grpo"], before)
    with pytest.raises(SystemExit, match="2"):
        sweep(folder, "--lr", "0.5")
    assert "lr was 0.001 and is now 0.5" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failing_arm_costs_no_other_and_samples_give_rare_trajectories(
    tmp_path, model_folder, sums, capsys
):
    (tmp_path / "own.py").write_text(
        "import os\ndef odd(completion): return len(completion) % 2\ndef dies(rewards): os._exit(9)"
    )
    study = f"model: {model_folder}\ndata: {sums}\nverifier: own.py:odd\nverifier_workers: 0\nholdout: 2\n"
    study += "steps: 2\nlr: 1e-2\nmax_new_tokens: 4\narms: {bad: {advantage: own.py:dies}, good: }"
    (tmp_path / "s.yaml").write_text(study)
    with pytest.raises(SystemExit, match="1"):
        sweep(tmp_path, "--seeds", "0")
    assert "1 of 2 runs failed" in capsys.readouterr().err
    rise = read_rows(tmp_path / "out/runs/good/seed-0/forgetting.jsonl")[-1]["nll_rise"]
    summary = sweep(tmp_path, "--seeds", "0", "--only", "good")
    assert summary["arms"]["good"]["by_seed"]["rare_nll_rise"] == [pytest.approx(rise, rel=1e-5)]
    assert str(tmp_path) not in json.dumps(summary)


def test_a_grid_crosses_the_arms(tmp_path):
    (tmp_path / "s.yaml").write_text(
        SHARED + "arms: {a: , b: {algorithm: maxrl}}\ngrid: {group-size: [2, 4]}"
    )
    study = read_study(tmp_path / "s.yaml", {"out": "o"})
    found = {name: TrainSettings.from_values(study.run(name, 0)) for name in study.arms}
    assert {name: (s.group_size, s.gamma) for name, s in found.items()} == {
        "a,group-size=2": (2, 0.5),
        "a,group-size=4": (4, 0.5),
        "b,group-size=2": (2, 0),
        "b,group-size=4": (4, 0),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `arms`"),
        ("arm: {a: }", "Did you mean 'arms'"),
        ("arms: {a: {gama: 1}}", "arm a: Unknown setting 'gama'"),
        ("arms: {a: {data: maze:9}}", "data is the same for all arms"),
        ("arms: {a: {temperature: 2}}", "temperature is the same for all arms"),
        ("arms: {../a: }", "cannot name an arm"),
        ("arms: {base: }", "cannot name an arm"),
        ("arms: {a: {gamma: 1}}\ngrid: {gamma: [0]}", "both set gamma"),
        ("grid: {gamma: [1, 1]}", "two arms"),
        ("arms: {a: }\nchoose: {b: [a]}", "needs `validation`"),
        ("arms: {grpo: }\nagainst: gpro", "Did you mean 'grpo'"),
    ],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(SHARED + text)
    with pytest.raises(fgrpo.InputError, match=message):
        read_study(tmp_path / "s.yaml", {"out": "o"})


def test_the_interval_over_seeds_is_students():
    mean, reach = mean_over_seeds([0.3, 0.5, 0.45])
    assert (mean - reach, mean + reach) == pytest.approx(
        stats.ttest_1samp([0.3, 0.5, 0.45], 0).confidence_interval()
    )
    assert mean_over_seeds([0.3]) == (0.3, None)


@pytest.mark.parametrize("data", ["problems.jsonl", "maze.jsonl", "maze-like.csv"])
def test_a_file_needs_held_out_problems_whatever_its_name(tmp_path, data):
    (tmp_path / "s.yaml").write_text(f"model: m\ndata: {data}\nout: o\narms: {{a: }}")
    with pytest.raises(fgrpo.InputError, match="needs held-out problems"):
        read_study(tmp_path / "s.yaml", {})


def test_a_runs_one_pass_gives_the_scores_of_an_evaluation_at_each_temperature(tmp_path):
    job = {"model": "maze:small", "data": "maze:5", "eval_limit": 4, "steps": 1, "eval_at_start": False}
    run = run_training(TrainSettings.from_values(job | {"out": str(tmp_path / "run")}), False, (), [0.5])
    assert is_complete(stored := run.out / "heldout/latest/temperature-0.5")
    fgrpo.evaluate(model=run.model, data="maze:5", limit=4, exact=True, temperature=0.5, out=tmp_path / "e")
    assert successes(stored) == pytest.approx(successes(tmp_path / "e"), rel=1e-4, abs=0)


@pytest.mark.slow
def test_temperatures_are_added_to_a_stored_study_and_stay_exact(swept, capsys):
    folder, first = swept
    summary = sweep(folder, "--temperatures", "0.3", "1", "2")
    for name in ("base", "grpo"):
        assert list(summary["arms"][name]["temperatures"]) == ["0.3", "1", "2"]
        assert summary["arms"][name]["temperatures"]["1"]["pass_at_k"] == first["arms"][name]["pass_at_k"]
    runs = [folder / f"out/runs/grpo/seed-{seed}/heldout/latest" for seed in (3, 4)]
    probs = {t: [successes(run if t == 1 else run / f"temperature-{t}") for run in runs] for t in (0.3, 1, 2)}

    def score(t, part):
        return fmean(1 - (1 - p) ** 8 for run in probs[t] for p in run[part])

    chosen, best = max(probs, key=lambda t: score(t, slice(4))), summary["arms"]["grpo"]["best_temperature"]
    assert best["temperature"]["8"] == chosen
    assert best["pass_at_k"]["8"] == pytest.approx(score(chosen, slice(4, None)), rel=1e-5)
    assert f"(T = {chosen})" in capsys.readouterr().out


@pytest.mark.slow
def test_sampled_temperatures_use_the_runs_prompts_and_verifier(tmp_path, model_folder, sums):
    job = {
        "model": model_folder,
        "data": sums,
        "holdout": 4,
        "steps": 1,
        "max_new_tokens": 2,
        "eval_samples": 3,
    }
    job |= {"verifier": lambda completion: True, "prompt_template": "a{prompt}", "workers": 1}
    summary = fgrpo.sweep(**job, arms={"one": {}}, seeds=[0], temperatures=[0.5], out=tmp_path / "out")
    assert (summary["problems"], summary["validation_problems"]) == (3, 1)
    assert summary["arms"]["one"]["temperatures"]["0.5"]["pass_at_k"] == {"1": 1, "2": 1, "3": 1}
    latest = tmp_path / "out/runs/one/seed-0/heldout/latest"
    assert read_rows(latest / "temperature-0.5/problems.jsonl") == read_rows(latest / "problems.jsonl")


@pytest.mark.slow
def test_every_evaluation_may_stop_early(tmp_path, model_folder, sums):
    other = [{"question": f"{n}-1=", "answer": n - 1} for n in range(5)]
    job = {"model": model_folder, "data": sums, "holdout": 4, "steps": 1, "max_new_tokens": 2, "workers": 1}
    job |= {"verifier": lambda completion: True, "eval_samples": 32, "eval_max_successes": 2, "seeds": [0]}
    job |= {"temperatures": [0.5], "extra_eval_data": [str(tiny.write_rows(tmp_path / "other.jsonl", other))]}
    arm = fgrpo.sweep(**job, arms={"one": {}}, out=tmp_path / "out")["arms"]["one"]
    assert (
        arm["temperatures"]["0.5"]["pass_at_k"]["32"]
        == arm["extra_eval_data"]["other"]["pass_at_k"]["32"]
        == 1
    )
    drawn = [len(read_rows(path)) for path in tmp_path.glob("out/runs/one/seed-0/heldout/**/samples.jsonl")]
    assert sorted(drawn) == [4 * 2, 4 * 2, 5 * 2]


def test_the_control_adds_only_the_rates_that_a_method_lacks():
    arms = {"matched": {"lr_matching_gamma": 1}, "grpo": {"gamma": 0}, "focal": {"gamma": 1}, "other": {}}
    job = {"model": "m", "data": "maze", "out": "o", "lr": 2e-5, "arms": arms, "learning_rates": [1e-5, 2e-5]}
    study = read_study(None, job | {"learning_rate_arms": ["matched", "grpo", "focal"]})
    assert {name: list(curve) for name, curve in study.curves.items()} == {
        "grpo": ["matched", "grpo"],
        "focal": ["focal,lr=1e-05", "focal"],
    }
    assert study.arms == arms | {
        "grpo": {"algorithm": "grpo", "gamma": 0},
        "focal,lr=1e-05": {"gamma": 1, "lr": 1e-5},
    }
    alone = read_study(None, job | {"only": ["matched"], "learning_rate_arms": ["matched"], "lr": 1e-5})
    added = TrainSettings.from_values(alone.run("matched,lr=2e-05", 0))
    assert (added.gamma, added.peak_lr) == (0, 2e-5)


@pytest.mark.slow
def test_the_control_and_other_problems_are_added_to_a_stored_study(swept, tmp_path, capsys):
    folder, first = swept
    flags = "--learning-rates 1e-4 1e-3 --only grpo gamma-1 --extra-eval-data small=maze:5"
    summary = sweep(folder, *flags.split())
    arms, control = summary["arms"], summary["learning_rate_control"]
    assert arms["grpo"]["by_seed"] == first["arms"]["grpo"]["by_seed"]
    assert read_rows(folder / "out/runs/gamma-1,lr=0.0001/seed-3/metrics.jsonl")[0]["lr"] == 1e-4
    assert (control["k"], control["against"], list(control["differences"])) == (256, "grpo", ["gamma-1"])
    job = {"data": "maze:5", "limit": 12, "exact": True, "out": tmp_path}
    alone = fgrpo.evaluate(model=folder / "out/runs/grpo/seed-4", **job)["benchmarks"]["maze:5"]["pass_at_k"]
    assert arms["grpo"]["extra_eval_data"]["small"]["by_seed"]["pass@8"][1] == pytest.approx(
        alone["8"], rel=1e-4
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("gamma-1 minus grpo, at temperature 1", "On small:", "80% power"))


@pytest.mark.parametrize(
    ("shared", "template"),
    [
        ({}, "{n} {prompt}"),
        ({"prompt_template": "{n} {prompt}"}, "{prompt}?"),
        ({"max_prompt_tokens": 9}, "{prompt}?"),
    ],
)
def test_an_arms_template_cannot_change_the_held_out_problems(model_folder, tmp_path, shared, template):
    rows = [{"prompt": f"{n}+1=", "answer": n + 1, "n": n} for n in range(9)]
    job = {"model": model_folder, "data": rows, "holdout": 3, "out": tmp_path / "study", **shared}
    with pytest.raises(fgrpo.InputError, match=r"arm b: .*other (held-out )?problems"):
        fgrpo.sweep(**job, arms={"a": {}, "b": {"prompt_template": template}})
    assert not job["out"].exists()
