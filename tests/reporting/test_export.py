import base64
import csv
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread

import fgrpo
from fgrpo.reporting.charts import Line, Panel, style
from fgrpo.reporting.export import export_exhibits
from fgrpo.reporting.svg import panel_image
from fgrpo.reporting.tables import Table

STUDY = Path(__file__).parents[2] / "results/frontier"


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_studys_figures_and_tables_are_exported(tmp_path):
    page = fgrpo.report(STUDY, out=tmp_path, export=tmp_path / "paper").page.read_text()
    kinds = [path.suffix for path in (tmp_path / "paper").iterdir()]
    assert kinds.count(".pdf") == kinds.count(".png") == page.count("<figure") > 0
    assert kinds.count(".csv") == kinds.count(".tex") == page.count("<table")
    assert imread(tmp_path / "paper/the-frontier.png").std() > 0
    assert (tmp_path / "paper/the-frontier.pdf").read_bytes().startswith(b"%PDF")
    row = next(row for row in rows(tmp_path / "paper/scores.csv") if row["name"] == "grpo")
    arm = fgrpo.load(STUDY).summary["arms"]["grpo"]
    assert float(row["pass@1"]) == pytest.approx(100 * arm["pass_at_k"]["1"], abs=0.051)
    assert float(row["pass@1 margin"]) == pytest.approx(
        100 * (arm["intervals"]["1"][1] - arm["pass_at_k"]["1"]), abs=0.051
    )


def test_numbers_are_split_and_text_stays_text(tmp_path):
    table = Table(
        ["", "score", "n"],
        [["=cmd()", "-1.5 [-2.0, +0.5] p < 0.001", "1,024"], ["", "-", "2"], [r"[a]_b \x 5%", "3", "4"]],
    )
    export_exhibits([("../t", table), ("t", table)], tmp_path)
    first, second, _ = rows(tmp_path / "t.csv")
    assert list(first.values()) == ["'=cmd()", "-1.5", "-2.0", "0.5", "p < 0.001", "1024"]
    assert (second["name"], second["score"], len(list(tmp_path.iterdir()))) == ("'=cmd()", "", 4)
    assert r"{[}a]\_b \textbackslash{}x 5\% & 3 & 4 \\" in (tmp_path / "t.tex").read_text()


def test_a_panel_puts_points_where_its_axes_say():
    panel = Panel(
        "<a&b>", "k", log_ticks={1: "1", 4: "4", 16: "16"}, lines=[Line([1, 4, 16], [10, 30, 60], style(1))]
    )
    image = ElementTree.fromstring(base64.b64decode(panel_image(panel).partition(",")[2]))
    texts = {text.text: (float(text.get("x")), float(text.get("y"))) for text in image.findall("{*}text")}
    points = [
        tuple(map(float, point.split(","))) for point in image.find("{*}polyline").get("points").split()
    ]
    # A label on the y axis sits 4 units below its tick.
    assert points[1] == pytest.approx((texts["4"][0], texts["30"][1] - 4), abs=0.11)
    assert points[1][0] == pytest.approx((points[0][0] + points[2][0]) / 2, abs=0.11)
    assert "<a&b>" in texts


def test_a_page_needs_neither_matplotlib_nor_torch(tmp_path):
    shutil.copy(STUDY / "summary.json", tmp_path)
    code = (
        "import sys, fgrpo; fgrpo.report(sys.argv[1]); assert not {'matplotlib', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
