import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from tiny import write_rows

import fgrpo
from fgrpo.analysis.statistics import mean_over_seeds

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/promises/61ea68e"


def scored(folder, successes):
    rows = [{"prompt": f"q{n}", "responses": ["1"] * c + ["0"] * (4 - c)} for n, c in enumerate(successes)]
    fgrpo.score(rows, verifier=lambda completion: float(completion), out=folder)
    return folder


def trl_run(folder, **metrics):
    rows = [dict(zip(metrics, values, strict=True)) for values in zip(*metrics.values(), strict=True)]
    folder.mkdir()
    history = [{"step": step, **row} for step, row in enumerate(rows, 1)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder


def texts(page):
    """Return the texts in a page's images, each of which must be well-formed."""
    images = re.findall(r'base64,([^"]*)', page.read_text())
    roots = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    return [text.text for root in roots for text in root.findall(".//{*}text")]


def test_the_curves_are_the_scores_and_their_paired_change(tmp_path, panels):
    fgrpo.report(scored(tmp_path / "a", [1, 4]), scored(tmp_path / "b", [0, 4]))
    a, b = (line.get_xydata().tolist() for line in panels["pass@k, with 95% intervals"].lines)
    assert np.allclose(a, [[1, 62.5], [2, 75], [3, 87.5], [4, 100]])
    assert np.allclose(b, [[k, 50] for k in (1, 2, 3, 4)])
    assert panels["Change from a, with a 95% band"].lines[-1].get_ydata() == pytest.approx(
        [-12.5, -25, -37.5, -50]
    )


@pytest.mark.parametrize(("models", "bands"), [(3, True), (4, False)])
def test_many_models_get_error_bars_in_place_of_bands(tmp_path, panels, models, bands):
    fgrpo.report(*(scored(tmp_path / str(n), [n, 2]) for n in range(models)))
    drawn = panels["pass@k, with 95% intervals"].collections
    assert [hasattr(one, "get_segments") for one in drawn] == [not bands] * models


def test_training_curves_give_scores_in_percent_like_the_tables(tmp_path, panels):
    (run := tmp_path / "run").mkdir()
    (run / "config.yaml").write_bytes((STORED / "run/config.yaml").read_bytes())
    metrics = [{"step": step, "success_rate": rate, "entropy": 0.5} for step, rate in [(1, 0.25), (2, 0.5)]]
    write_rows(run / "metrics.jsonl", metrics)
    passes = {"1": 0.125, "256": 0.75, "1024": 1}
    write_rows(run / "evals.jsonl", [{"step": step, "pass_at_k": passes} for step in (0, 2)])
    fgrpo.report(run)
    assert {title: list(axes.lines[0].get_ydata()) for title, axes in panels.items()} == {
        "Held-out pass@1 (%)": [12.5, 12.5],
        "Held-out pass@256 (%)": [75, 75],
        "Success rate (%)": [25, 50],
        "Entropy (nats per token)": [0.5, 0.5],
    }


def test_a_long_run_gets_a_moving_average(tmp_path, panels):
    fgrpo.report(trl_run(tmp_path / "run", reward=[0, 1] * 20))
    raw, average = panels["Mean reward"].lines
    assert (set(raw.get_ydata()), set(average.get_ydata())) == ({0, 1}, {0.5})


def test_the_axis_of_a_flat_curve_is_negative_only_if_the_curve_is(tmp_path, panels):
    fgrpo.report(trl_run(tmp_path / "run", reward=[-2, -2], entropy=[0.5, 0.5], kl=[float("nan")] * 2))
    assert panels["Mean reward"].get_ylim() == pytest.approx((-3, -1), abs=0.1)
    assert panels["Entropy (nats per token)"].get_ylim() == pytest.approx((0, 1.5), abs=0.1)


def test_a_studys_error_bars_end_at_100_and_its_points_have_their_rates(tmp_path, panels):
    arm = fgrpo.load(study := ROOT / "results/countdown").summary["arms"]["maxrl"]
    assert sum(mean_over_seeds(arm["by_seed"]["pass@256"])) > 1
    fgrpo.report(study, out=tmp_path)
    (frontier,) = (axes for title, axes in panels.items() if title.startswith("At temperature 1 (base"))
    assert np.concatenate([bar for bars in frontier.collections for bar in bars.get_segments()]).max() == 100
    point = pytest.approx([100 * arm["pass_at_k"][k] for k in ("1", "256")], abs=0.01)
    labels = [label.get_text() for label in panels["At temperature 1"].texts if list(label.xy) == point]
    assert labels == ["2e-5"]


def test_names_in_figures_are_not_typeset_whatever_matplotlibrc_says(tmp_path):
    name = "$x^$ <a&b> 结果"
    folders = scored(tmp_path / name, [1, 4]), scored(tmp_path / "b", [0, 4])
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        page = fgrpo.report(*folders, export=tmp_path / "paper").page
        assert matplotlib.rcParams["font.size"] == 30
    assert f"Change from {name}, with a 95% band" in texts(page)
    assert page.read_text() == fgrpo.report(*folders, out=tmp_path / "again.html").page.read_text()


def test_matplotlib_is_imported_only_to_draw_and_survives_a_notebooks_backend(tmp_path):
    code = """if True:
        import contextlib, sys, fgrpo, fgrpo.cli.main
        with contextlib.suppress(SystemExit):
            fgrpo.cli.main.main(["report", "--help"])
        assert fgrpo.load(sys.argv[1]).summary and "matplotlib" not in sys.modules
        fgrpo.report(sys.argv[1], out=sys.argv[2])
        assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)"""
    command = [sys.executable, "-c", code, STORED / "scored", tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"MPLBACKEND": "not-installed"})
    assert "pass@k, with 95% intervals" in texts(tmp_path / "report.html")
