"""What a release stored opens, reports and continues in every later one. Never change a folder here.

Each folder is named after the commit that wrote it, and has /FOLDER for its own path.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import fgrpo
from fgrpo.cli.main import main
from fgrpo.storage.files import read_rows
from fgrpo.storage.folders import read_config
from fgrpo.training.data import load_data
from fgrpo.training.recipe import resolve_settings

HERE = Path(__file__).parent
every_release = pytest.mark.parametrize("stored", ["7eaf98e", "61ea68e"], indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / getattr(request, "param", "61ea68e"), tmp_path / "stored"))
    for path in [*Path().rglob("config.yaml"), *Path().rglob("*.json")]:
        if "checkpoints" not in path.parts:  # those have checksums
            path.write_text(path.read_text().replace("/FOLDER", str(Path.cwd())))


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@every_release
def test_a_run_goes_on_as_it_would_have(stored):
    before = fgrpo.load("run")
    metrics, evals = before.metrics, before.evals
    resumed = fgrpo.train("recipe.yaml", out="run", resume=True, steps=3)
    unbroken = fgrpo.train("recipe.yaml", out="again", steps=3)
    assert (resumed.metrics[:2], resumed.evals[:2]) == (metrics, evals)
    theirs = load_file(unbroken.model / "model.safetensors")
    for name, weight in load_file(resumed.model / "model.safetensors").items():
        # Adam gives a gradient that is only rounding a whole step, in a direction that depends on the CPU.
        assert (weight - theirs[name]).abs().median() < 1e-5, name


@every_release
def test_an_evaluation_is_extended(stored):
    before = read_rows(Path("evaluation/samples.jsonl"))
    job = {"model": "start", "data": "sums.jsonl", "limit": read_config(Path("evaluation"))["limit"]}
    summary = fgrpo.evaluate(**job, samples=5, out="evaluation", verifier_workers=0)
    after = read_rows(Path("evaluation/samples.jsonl"))
    assert (after[:16], len(after)) == (before, 20)
    assert summary["benchmarks"]["sums"]["pass_at_k"]["1"] == pytest.approx(
        sum(r["correct"] for r in after) / 20
    )


@every_release
def test_reports_give_the_stored_figures(stored, capsys):
    summary = json.loads(Path("evaluation/summary.json").read_text())
    main(["report", "evaluation", "run", "rare", "--out", "page.html"])
    lines = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()[2:5] if line}
    assert lines["evaluation"][3] == f"{100 * summary['benchmarks']['sums']['pass_at_k']['1']:.1f}"
    assert lines["run"][3] == f"{100 * read_rows(Path('run/evals.jsonl'))[-1]['pass_at_k']['1']:.1f}"


@every_release
def test_rare_trajectories_score_as_they_did(stored):
    settings = {"model": "run", "rare_trajectories": "rare", "steps": 0}
    found = read_rows(fgrpo.train("recipe.yaml", **settings, out="again").out / "forgetting.jsonl")
    (model,) = json.loads(Path("rare/summary.json").read_text())["models"].values()
    assert found[0]["nll_rise"] == pytest.approx(model["nll_rise"], abs=1e-4)


def test_a_later_format_is_refused_by_name(stored):
    edit("run/config.yaml", "format_version: ", "format_version: 9")
    with pytest.raises(fgrpo.InputError, match="Upgrade"):
        fgrpo.train(out="run", resume=True)


def test_every_kind_opens_and_reports(stored):
    for name in ("dapo", "exact", "scored", "grid", "recovery", "study", "cut-run", "cut-evaluation"):
        assert fgrpo.load(name).summary or fgrpo.load(name).metrics
        assert fgrpo.report(name).page.read_text()
    assert (
        "F-DAPO, which is DAPO with the focal weight at gamma 0.5. Dynamic sampling is off."
        in Path("study/report.html").read_text()
    )
    assert [fgrpo.load(name).kind for name in ("export", "simulation")] == ["export", "simulation"]


@pytest.mark.parametrize("algorithm", ["dapo", "fdapo"])
def test_a_run_keeps_the_defaults_that_it_began_with(stored, algorithm):
    before = yaml.safe_load(Path("dapo/config.yaml").read_text())
    run = fgrpo.train("dapo.yaml", algorithm=algorithm, out="dapo", resume=True, steps=2)
    after = read_config(run.out)
    changed = {key for key in before if before[key] != after.get(key)} - {"versions", "matmul_backend_used"}
    assert changed == {"steps", "format_version", "layout_version"}
    assert [(row["gamma"], row["lr"], row["rollouts"]) for row in run.metrics] == [(0.5, 1e-6, 32)] * 2
    repeated = resolve_settings("dapo/config.yaml", {}, resume=False)
    assert not repeated.differences(before, type(repeated).model_fields.keys() - {"steps"})


def test_a_grid_an_exact_evaluation_and_a_score_go_on(stored):
    before = read_rows(path := Path("grid/run/temperature-0.5/samples.jsonl"))
    fgrpo.evaluate(
        model=["start", "run"],
        data="test.jsonl",
        samples=3,
        temperatures=[0.5],
        verifier_workers=0,
        out="grid",
    )
    assert (read_rows(path)[:8], len(read_rows(path))) == (before, 12)
    assert read_config(path.parent)["max_new_tokens"] == 4  # and not the run's 3
    for name, go_on in {
        "exact": lambda: fgrpo.evaluate(model="start", data="test.jsonl", exact=True, out="exact"),
        "scored": lambda: fgrpo.score("generations.jsonl", verifier_workers=0, out="scored"),
    }.items():
        (old,) = json.loads(Path(name, "summary.json").read_text())["benchmarks"].values()
        (new,) = go_on()["benchmarks"].values()
        assert new["pass_at_k"] == pytest.approx(old["pass_at_k"], abs=1e-5)


def test_a_recovery_and_a_simulation_go_on(stored):
    before = fgrpo.load("recovery").summary["trials"]
    search = {"k": 4, "weights": [0.5, 1], "temperatures": [1, 2], "verifier_workers": 0}
    trials = fgrpo.recover("run", data="test.jsonl", **search, out="recovery")["trials"]
    assert ([trial for trial in trials if trial["temperature"] == 1], len(trials)) == (before, 4)
    flags = "--group-sizes 2 4 --gammas 0 --seeds 0 --actions 10 --correct 2 --steps 10 --workers 1"
    main(["simulate", *flags.split(), "--out", "simulation"])
    assert len(read_rows(Path("simulation/trajectories.jsonl"))) == 2


def test_a_studys_new_seeds_are_trained_as_its_first_were(stored):
    before = fgrpo.load("study").summary["arms"]
    after = fgrpo.sweep("study.yaml", seeds=[0, 1], workers=1)["arms"]
    for arm in ("grpo", "dapo"):
        assert after[arm]["by_seed"]["pass@1"][:1] == before[arm]["by_seed"]["pass@1"]
        first, second = (read_config(Path(f"study/runs/{arm}/seed-{seed}")) for seed in (0, 1))
        keys = ("algorithm", "gamma", "updates_per_step", "dynamic_sampling", "overlong_buffer", "lr")
        assert [second[key] for key in keys] == [first[key] for key in keys] == [arm, 0.5, 1, False, 0, 0.01]


def test_work_whose_prompts_were_cut_short_is_refused_by_name_when_continued(stored):
    with pytest.raises(fgrpo.InputError, match="only one column"):
        fgrpo.train(out="cut-run", resume=True, steps=2)
    with pytest.raises(fgrpo.InputError, match="only one column"):
        fgrpo.evaluate(model="start", data="passages.jsonl", samples=2, out="cut-evaluation")


@pytest.mark.parametrize("stored", ["7eaf98e"], indirect=True)
def test_the_first_releases_defaults_are_written_out(stored):
    assert [read_config(Path(name))["extract_gold"] for name in ("run", "evaluation")] == [True, True]
    edit("run/config.yaml", "eval_data: null\nholdout: 1", "eval_data: maze:5\nholdout: 0")
    resumed = resolve_settings(None, {"out": "run", "eval_data": "maze:5"}, resume=True)
    assert (resumed.eval_data, resumed.extract_gold) == ("maze:5@train", True)


def test_a_run_that_was_scored_on_its_training_data_goes_on_and_says_so(stored):
    settings = resolve_settings(None, {"out": "run"}, resume=True)
    same = settings.model_copy(update={"eval_data": settings.data, "holdout": 0})
    assert {(p.fault, p.trained_on) for p in load_data(same, begun=True).held_out_problems} == {(None, True)}
