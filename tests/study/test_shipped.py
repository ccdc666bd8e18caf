import re
from pathlib import Path

import pytest
from study_results import PAGES, with_tables

import fgrpo
from fgrpo.study.settings import read_study
from fgrpo.training.settings import TrainSettings

ROOT = Path(__file__).parents[2]
PLANNED = sorted(ROOT.glob("recipes/studies/final-*.yaml"))
STUDIES = [path for path in sorted({*ROOT.glob("recipes/studies/*.yaml")} - {*PLANNED}) if path.stem != "maze"]


def meaning(values):
    settings = TrainSettings.from_values(values)
    return settings.model_dump() | {"algorithm": settings.plain_algorithm}


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_the_committed_results_are_those_of_the_study_as_it_stands(path):
    study = read_study(path, {})
    summary = fgrpo.load(ROOT / "results" / path.stem).summary
    assert (summary["seeds"], list(summary["arms"])) == (study.seeds, ["base", *study.arms, *study.choose])
    for arm, changes in study.arms.items():
        stored = (
            summary["settings"] | summary["arms"][arm]["settings"] | {"data": study.shared.data, "out": "o"}
        )
        assert meaning(stored) == meaning(study.given | changes | {"out": "o"})
    for arm in summary["arms"].values() if study.design.temperatures else ():
        assert [*map(float, arm["temperatures"])] == study.design.temperatures
    if path.stem != "group-size":
        totals = set()
        for arm, changes in study.arms.items():
            own = TrainSettings.from_values(study.given | changes)
            before = own.dph_problems * own.group_size if own.dph_coef else 0
            totals |= {before + count for count in summary["arms"][arm]["by_seed"]["rollouts"]}
        # Groups that stop early meet their budget only on average.
        assert max(totals) - min(totals) <= 0.04 * max(totals) * ("stopping" in path.stem)


@pytest.mark.parametrize("path", PLANNED, ids=lambda path: path.stem)
def test_the_planned_arms_have_equal_rollouts_or_half_of_them(path):
    study = read_study(path, {})
    arms = {arm: TrainSettings.from_values(study.given | changes) for arm, changes in study.arms.items()}
    assert len({own.steps * own.batch_rollouts * (1 + arm.endswith("-half")) for arm, own in arms.items()}) == 1
    assert arms["grpo-half-rate"].lr == arms["grpo"].lr / 2
    assert arms["stopping-replay"].lr == arms["fixed"].lr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_tables_in_the_docs_follow_from_the_committed_results(page):
    text = page.read_text()
    emptied, count = re.subn(r"(?<=-->\n)(?:\|.*\n)+", "", text)
    assert count
    assert with_tables(emptied) == text
