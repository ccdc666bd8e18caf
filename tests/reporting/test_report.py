import csv
import json
import os
import re
import shutil
import subprocess
from html import escape, unescape
from pathlib import Path

import pytest
from tiny import write_rows

import fgrpo
from fgrpo.cli.main import main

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
    fgrpo.score(write_rows(folder.with_suffix(".jsonl"), rows), out=folder, verifier_workers=0)
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    return scored(root / "_base $x^$", [1, 2, 4, 4, 0, 0]), scored(root / "<i>tuned", [0, 0, 8, 8, 0, 3])


def test_the_comparison(pair, tmp_path):
    report = fgrpo.report(*pair, out=tmp_path, export=tmp_path)
    (path,) = tmp_path.glob("*-changes.csv")
    changes = {int(row["k"]): row for row in csv.DictReader(path.read_text().splitlines())}
    assert [float(changes[k]["change"]) for k in (1, 8)] == pytest.approx([100 * 8 / 48, -100 / 6])
    assert [k for k, row in changes.items() if row["subsampling test p"]] == [1, 2]
    lost, gained = unescape(report.page.read_text()).split('<details class="list">')[1:]
    listed = r"<summary><b>(.*?)</b> (\S+) → (\S+)"
    assert re.findall(listed, lost) == [("<b>1", "2/8", "0/8"), ("<b>0", "1/8", "0/8")]
    assert re.findall(listed, gained) == [("<b>5", "0/8", "3/8")]
    # The other model draws none of 1, 2 or 3 successes among 16 samples, or of 12.
    by_chance = 1 / 2 + 8 * 7 / (16 * 15) + 8 * 7 * 6 / (16 * 15 * 14)
    assert f"would lose about {by_chance:.1f} by chance" in report.text


def test_the_table_and_a_page_that_needs_nothing_else(pair, tmp_path, capsys):
    main(["report", *map(str, pair), "--out", str(tmp_path)])
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "<i>tuned is within the noise of _base $x^$ at k = 8" in printed
    assert "falls below" not in printed + page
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
    main(f"train {job} --out {tmp_path}/run --steps 2 --holdout 2 --lr 0.01".split())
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


def test_folders_are_labelled_by_as_much_of_their_paths_as_tells_them_apart(pair, tmp_path):
    folders = [
        shutil.copytree(pair[0], tmp_path / name) for name in ("a/x/eval", "a/y/eval", "a/z", "b/model")
    ]
    lines = fgrpo.report(*folders).text.splitlines()[3:7]
    assert [line.split()[0] for line in lines] == ["x/eval", "y/eval", "z", "b/model"]


def in_browser(page, profile):
    """Return the JSON that the page's script puts in its body."""
    browser = os.environ.get("FGRPO_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no Chromium on PATH or in FGRPO_BROWSER")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={profile}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(unescape(dom.partition("<body>")[2].partition("</body>")[0]))


@pytest.mark.slow
def test_in_a_browser_a_script_in_a_completion_stays_text(pair, tmp_path):
    main(["report", *map(str, pair), "--out", str(page := tmp_path / "report.html")])
    # Without its content policy, so that the escaping alone is on trial, and with a script that reports back.
    probe = """<script>onload = () => document.body.textContent = JSON.stringify({
        title: document.title, scripts: document.scripts.length,
        drawn: [...document.images].every(image => image.naturalWidth > 0),
        text: document.querySelector('.completion').textContent})</script>"""
    page.write_text(re.sub(r"<meta http-equiv[^>]*>", probe, page.read_text()))
    seen = in_browser(page, tmp_path / "profile")
    assert seen == {"title": "fgrpo report", "scripts": 1, "drawn": True, "text": HOSTILE + r" \boxed{1}"}


@pytest.mark.slow
def test_no_page_scrolls_sideways_on_a_phone(pair, tmp_path):
    stored = Path(__file__).parents[1] / "promises/61ea68e"
    kinds = [pair, *([stored / name] for name in ("run", "grid", "rare", "study", "recovery"))]
    pages = [fgrpo.report(*folders, out=tmp_path).page.read_text() for folders in kinds]
    # Headless Chromium has no window so narrow.
    frames = [
        f'<iframe width="390" srcdoc="{escape(page.replace("<details", "<details open"))}">' for page in pages
    ]
    probe = """<script>onload = () => document.body.textContent = JSON.stringify(Array.from(
        frames, ({document: {documentElement: page}}) => page.scrollWidth - page.clientWidth))</script>"""
    (phone := tmp_path / "phone.html").write_text(probe + "</iframe>".join([*frames, ""]), encoding="utf-8")
    assert in_browser(phone, tmp_path / "profile") == [0] * len(kinds)


def test_a_model_falls_below_only_from_the_k_at_which_its_interval_does(tmp_path, panels):
    folders = scored(tmp_path / "base", [1] * 40), scored(tmp_path / "tuned", [0] * 30 + [8] * 10)
    report = fgrpo.report(*folders)
    first = int(re.search(r"tuned falls below base from k = (\d+)", report.text)[1])
    change = panels["Change from base, with a 95% band"]
    corners = change.collections[0].get_paths()[0].vertices
    high = [corners[corners[:, 0] == k, 1].max() for k in range(1, 9)]
    assert high[first - 2] >= 0 > max(high[first - 1 :])
    _, crossover, curve = change.lines
    assert curve.get_ydata()[first - 2] < 0
    assert crossover.get_xdata()[0] == first
    # Only the first problems of a long list have completions.
    page = report.page.read_text()
    assert ("Lost by tuned: 30<" in page, page.count('<details class="problem">')) == (True, 25)
    assert re.search("And the problems (.*)", page)[1].count(", ") == 4


def test_evaluations_that_were_graded_differently_are_not_paired(tmp_path):
    rows = [{"prompt": f"q{n}", "responses": ["0.6", "1.0"]} for n in range(20)]
    for name, threshold in {"a": 0.5, "b": 0.9, "c": 0.5}.items():
        fgrpo.score(
            rows,
            verifier=lambda completion: float(completion),
            success_threshold=threshold,
            out=tmp_path / name,
        )
    report = fgrpo.report(*(tmp_path / name for name in "abc"))
    for text in (report.text, report.page.read_text()):
        assert "b is not compared with a, because success_threshold is 0.9 instead of 0.5" in text
        assert "c is within the noise of a" in text
        assert "-50.0" not in text


def test_token_limits_keep_evaluations_apart_only_if_the_lower_one_cut_samples_off(
    model_folder, sums, tmp_path
):
    job = {
        "model": model_folder,
        "data": sums,
        "samples": 4,
        "verifier": "exact_match",
        "stop": list("+=? 01"),
    }
    for limit in (2, 100, 200):
        fgrpo.evaluate(**job, max_new_tokens=limit, out=tmp_path / str(limit))
    text = fgrpo.report(*(tmp_path / name for name in ("200", "2", "100"))).text
    assert re.findall(r"(?m)^(\d+) .* it lost", text) == ["100"]
    assert "2 is not compared with 200, because max_new_tokens is 2 instead of 200" in text
