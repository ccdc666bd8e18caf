import re
from pathlib import Path

import pytest
from study_results import PAGES, with_tables

import fgrpo
from fgrpo.reporting.study import read_summary
from fgrpo.study.settings import read_study
from fgrpo.training.settings import TrainSettings

ROOT = Path(__file__).parents[2]
STUDIES = [path for path in sorted(ROOT.glob("recipes/studies/*.yaml")) if path.stem != "maze"]
FINAL = [path for path in STUDIES if path.stem.startswith("final-")]
# A final study has a folder for each starting model.
RESULTS = [path.parent.relative_to(ROOT / "results") for path in sorted(ROOT.glob("results/**/summary.json"))]


def planned_seeds(name, start):
    row = re.search(rf"^\|.*`{name}`.*", (ROOT / "results/plan.md").read_text(), re.MULTILINE)[0]
    return [int(seed) for seed in re.search(rf"{start}: (\d+(?: and \d+)?)", row)[1].split(" and ")]


def meaning(values):
    settings = TrainSettings.from_values(values)
    return settings.model_dump() | {"algorithm": settings.plain_algorithm}


def test_every_study_has_results():
    assert {path.stem for path in STUDIES if path not in FINAL} <= {folder.parts[0] for folder in RESULTS}


@pytest.mark.parametrize("folder", RESULTS, ids=str)
def test_the_committed_results_are_those_of_the_study_as_it_stands(folder):
    name, *start = folder.parts
    planned = {"seed": int(start[0]), "seeds": planned_seeds(name, *start)} if start else {}
    study = read_study(ROOT / f"recipes/studies/{name}.yaml", planned)
    summary = fgrpo.load(ROOT / "results" / folder).summary
    # The trainer no longer has groups that stop early, so only the summaries have those arms.
    arms = [arm for arm in summary["arms"] if not arm.startswith("stop")]
    assert (summary["seeds"], arms) == (study.seeds, ["base", *study.arms, *study.choose])
    for arm, changes in study.arms.items():
        stored = (
            summary["settings"] | summary["arms"][arm]["settings"] | {"data": study.shared.data, "out": "o"}
        )
        assert meaning(stored) == meaning(study.given | changes | {"out": "o"})
    for arm in summary["arms"].values() if study.design.temperatures else ():
        assert [*map(float, arm["temperatures"])] == study.design.temperatures
    if name != "group-size":
        totals = set()
        for arm, changes in study.arms.items():
            own = TrainSettings.from_values(study.given | changes)
            before = own.dph_problems * own.group_size if own.dph_coef else 0
            share = 0.5 if arm.endswith("-half") else 1
            totals |= {(before + count) / share for count in summary["arms"][arm]["by_seed"]["rollouts"]}
        (total,) = totals
        for arm in summary["arms"].keys() - arms:  # groups that stop early meet their budget only on average
            counts = summary["arms"][arm]["by_seed"]["rollouts"]
            assert counts == pytest.approx([total / (1 + arm.endswith("-half"))] * len(counts), rel=0.04)


def test_a_summary_with_settings_that_the_trainer_lacks_has_a_report(tmp_path):
    fgrpo.report(ROOT / "results/final-loops/301", out=tmp_path / "report.html")
    assert "max_successes: 1" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("folder", "count"), [("final-word-problems/301", "up to 64"), ("language-model", "64")]
)
def test_a_report_says_whether_the_samples_stopped_early(folder, count):
    assert f"with {count} samples each" in read_summary(ROOT / "results" / folder).notes()[0]


@pytest.mark.parametrize("path", FINAL, ids=lambda path: path.stem)
def test_the_planned_arms_have_equal_rollouts_or_half_of_them(path):
    study = read_study(path, {})
    arms = {arm: TrainSettings.from_values(study.given | changes) for arm, changes in study.arms.items()}
    assert (
        len({own.steps * own.batch_rollouts * (1 + arm.endswith("-half")) for arm, own in arms.items()}) == 1
    )
    assert arms["grpo-half-rate"].lr == arms["grpo"].lr / 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_tables_in_the_docs_follow_from_the_committed_results(page):
    text = page.read_text()
    emptied, count = re.subn(r"(?<=-->\n)(?:\|.*\n)+", "", text)
    assert count
    assert with_tables(emptied) == text
