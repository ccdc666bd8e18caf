"""`--max-drop` and `--json`."""

import csv
import json

import numpy as np
import pytest
import tiny

import fgrpo
from fgrpo.analysis.statistics import k_ranges, paired_bootstrap
from fgrpo.cli.main import main


def scored(folder, successes, samples=4):
    """Make an evaluation in which each problem has so many correct samples."""
    rows = [
        {"prompt": f"p{number}", "completions": ["yes"] * right + ["no"] * (samples - right)}
        for number, right in enumerate(successes)
    ]
    file = tiny.write_rows(folder.parent / "task.jsonl", rows)
    fgrpo.score(file, verifier=lambda completion: completion == "yes", out=folder)
    return str(folder)


def status(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.parametrize(
    ("before", "after", "code", "says"),
    [
        ([2] * 40, [0] * 40, 3, "Gate failed"),
        ([2] * 40, [3] * 40, 0, "Gate passed"),
        ([2, 4], [0, 4], 0, "2 problems could not have shown one"),
    ],
)
def test_the_status_is_3_only_for_a_drop_that_is_shown(tmp_path, capsys, before, after, code, says):
    folders = scored(tmp_path / "base", before), scored(tmp_path / "mine", after)
    assert status("report", *folders, "--max-drop", "pass@1=5") == code
    assert says in capsys.readouterr().out
    assert says in (tmp_path / "mine/comparison.html").read_text()
    assert not fgrpo.report(*folders, max_drop="pass@1=60").failed


@pytest.mark.parametrize(
    ("limit", "count", "message"),
    [("pass@8=1", 2, "only up to k = 4"), ("pass@1=1", 1, "at least two"), ("pass@1", 2, "pass@K=POINTS")],
)
def test_what_cannot_be_checked_does_not_pass(tmp_path, limit, count, message):
    folders = [scored(tmp_path / name, [1, 2]) for name in "ab"[:count]]
    with pytest.raises(fgrpo.InputError, match=message):
        fgrpo.report(*folders, max_drop=limit)


def test_eval_is_a_gate_and_its_summary_has_the_pages_figures(
    model_folder, sums, other_sums, tmp_path, capsys
):
    (reward := tmp_path / "reward.py").write_text("def score(completion):\n    return completion.isdigit()\n")
    job = {"verifier": f"{reward}:score", "max_new_tokens": 1, "verifier_workers": 0}
    worse = {"advantage": lambda rewards: rewards.mean(1, keepdim=True) - rewards, "lr": 2e-2}
    run = fgrpo.train(model=model_folder, data=sums, **job, **worse, steps=8, out=tmp_path / "run")
    flags = ["--data", other_sums, "--verifier-workers", "0", "--out", tmp_path / "both", "--json"]
    assert status("eval", "--model", model_folder, run.out, *flags, "--max-drop", "pass@32=1") == 2
    assert not (tmp_path / "both").exists()
    assert status("eval", "--model", model_folder, run.out, *flags, "--max-drop", "pass@1=1") == 3
    summary = json.loads(capsys.readouterr().out)
    assert summary == json.loads((tmp_path / "both/summary.json").read_text())
    assert status("report", tmp_path / "both", "--json", "--export", tmp_path / "paper") == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["comparisons"] == summary["comparisons"]
    assert set(figures["tables"]) == {path.stem for path in (tmp_path / "paper").glob("*.csv")}
    compared = summary["comparisons"]["other"]["run"]
    with (tmp_path / "paper/other-changes.csv").open() as file:
        for row in csv.DictReader(file):
            assert float(row["change"]) == pytest.approx(100 * compared["change"][row["k"]])
            assert float(row["bootstrap over problems low"]) == pytest.approx(
                100 * compared["intervals"][row["k"]][0]
            )


def test_the_band_holds_for_all_k_at_once():
    rng = np.random.default_rng(0)
    covered = np.zeros(2)
    for _ in range(150):
        noise = rng.uniform(-1, 1, (60, 12))  # at 12 independent k, the separate intervals all hold in 54%
        found = [paired_bootstrap([noise], 2000, all_k_at_once) for all_k_at_once in (False, True)]
        covered += [((one.low <= 0) & (one.high >= 0)).all() / 150 for one in found]
    assert covered[0] < 0.7
    assert 0.9 < covered[1] < 0.99
    assert k_ranges(np.array([1, 1, 0, 1], bool)) == [[1, 2], [4, 4]]
