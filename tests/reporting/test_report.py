import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest
from tiny import write_rows

from fgrpo.cli.main import main
from fgrpo.evaluation.score import score
from fgrpo.reporting.contents import read_contents
from fgrpo.storage.labels import labels

HOSTILE = "</pre><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">\x1b[2J"


def scored(folder, successes):
    rows = [
        {
            "id": f"<b>{i}",
            "problem": f"Q{i} {HOSTILE}",
            "answer": "1",
            "responses": [f"{HOSTILE} \\boxed{{{int(j < c)}}}" for j in range(8)],
        }
        for i, c in enumerate(successes)
    ]
    score(write_rows(folder.with_suffix(".jsonl"), rows), out=folder, verifier_workers=0)
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    return scored(root / "_base $x^$", [1, 2, 4, 4, 0, 0]), scored(root / "<i>tuned", [0, 0, 8, 8, 0, 3])


def test_the_comparison(pair):
    (section,) = read_contents(pair).sections
    compared, changed = section.comparisons["<i>tuned"], section.lost_and_gained["<i>tuned"]
    assert compared.difference.value[[0, 7]] == pytest.approx([8 / 48, -1 / 6])
    # At k = 2 it has 2.64 problems to the base's 2.29; at k = 3, 2.82 to 2.88.
    assert compared.crossover == 3
    assert [before.id for before, _ in changed.lost] == ["<b>1", "<b>0"]
    assert [before.id for before, _ in changed.gained] == ["<b>5"]
    # The other model draws none of 1, 2 or 3 successes among 16 samples, or of 12.
    assert changed.lost_by_chance == pytest.approx(1 / 2 + 8 * 7 / (16 * 15) + 8 * 7 * 6 / (16 * 15 * 14))
    assert compared.tested_ks == [1, 2]


def test_the_table_and_a_page_that_needs_nothing_else(pair, tmp_path, capsys):
    main(["report", *map(str, pair), "--out", str(tmp_path)])
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "<i>tuned falls below _base $x^$ from k = 3" in printed
    assert "lost 2 and gained 1" in printed
    assert not re.search(r"<script|<i>|<b><b>|<img src=x", page)
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert HOSTILE in unescape(page)


def test_unlike_evaluations_are_called_out(model_folder, sums, tmp_path, capsys):
    usual = [
        "eval",
        "--model",
        str(model_folder),
        "--data",
        str(sums),
        "--max-new-tokens",
        "3",
        "--verifier-workers",
        "0",
    ]
    main([*usual, "--out", str(tmp_path / "a"), "--samples", "2", "--json"])
    assert list(json.loads(capsys.readouterr().out)["benchmarks"]["sums"]["pass_at_k"]) == ["1", "2"]
    main(
        [
            *usual,
            "--out",
            str(tmp_path / "b"),
            "--samples",
            "1",
            "--top-p",
            "0.9",
            "--limit",
            "4",
            "--stop",
            "a",
            "b",
        ]
    )
    main(["report", str(tmp_path / "a"), str(tmp_path / "b")])
    warned, page = capsys.readouterr().err, unescape((tmp_path / "b/comparison.html").read_text())
    for note in (
        "top_p is 0.9 instead of 1.0",
        "stop is ['a', 'b'] instead of []",
        "only the 4 problems",
        "k goes up to 1",
    ):
        assert note in warned
        assert note in page


def test_a_run_with_forgetting(model_folder, sums, tmp_path, capsys):
    (tmp_path / "v.py").write_text("def f(completion):\n    return len(completion) % 2")
    job = f"--model {model_folder} --data {sums} --max-new-tokens 3"
    job += f" --verifier {tmp_path}/v.py:f --verifier-workers 0"
    main(f"eval {job} --out {tmp_path}/base".split())
    main(f"train {job} --out {tmp_path}/run --steps 2 --eval-data {sums} --lr 0.01".split())
    assert "against step 0" in capsys.readouterr().out
    main(f"forgetting {tmp_path}/base --model {tmp_path}/run --out {tmp_path}/rare".split())
    main(f"report {tmp_path}/base {tmp_path}/run {tmp_path}/rare --out {tmp_path}/all.html".split())
    assert "rise in run" in capsys.readouterr().out
    figures = re.findall(r'<figure aria-label="([^"]*)', (tmp_path / "all.html").read_text())
    assert figures == ["pass@k against k", "NLL rise by rarity", "Training curves"]


def test_a_folder_that_is_no_result(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    assert "has no config.yaml" in capsys.readouterr().err


def test_labels():
    assert labels(["a/x/eval", "a/y/eval", "a/z", "b/model"]) == ["x/eval", "y/eval", "z", "b/model"]


@pytest.mark.slow
def test_in_a_browser_a_script_in_a_completion_stays_text(pair, tmp_path):
    browser = os.environ.get("FGRPO_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no Chromium on PATH or in FGRPO_BROWSER")
    main(["report", *map(str, pair), "--out", str(page := tmp_path / "report.html")])
    # Without its content policy, so that the escaping alone is on trial, and with a script that reports back.
    probe = """<script>onload = () => document.body.textContent = JSON.stringify({
        title: document.title, scripts: document.scripts.length,
        drawn: [...document.images].every(image => image.naturalWidth > 0),
        text: document.querySelector('.completion').textContent})</script>"""
    page.write_text(re.sub(r"<meta http-equiv[^>]*>", probe, page.read_text()))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unescape(dom.partition("<body>")[2].partition("</body>")[0]))
    assert seen == {"title": "fgrpo report", "scripts": 1, "drawn": True, "text": HOSTILE + r" \boxed{1}"}
