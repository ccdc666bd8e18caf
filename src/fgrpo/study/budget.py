"""What a study may sample, and the checks of its dry run."""

from collections.abc import Sequence
from typing import Any

from fgrpo.data.problem import ProblemSet
from fgrpo.errors import error_location
from fgrpo.runtime.budget import Item, announce, counted
from fgrpo.storage.folders import check_kind
from fgrpo.study.settings import KIND, Study
from fgrpo.training.budget import check_run, evaluation_samples, run_items, starting_tokenizer
from fgrpo.training.data import load_data, with_steps
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import TrainSettings


def announce_study(study: Study, extra: Sequence[ProblemSet], dry_run: bool) -> dict[str, Any]:
    check_kind(study.folder, KIND)
    start, seeds = TrainSettings.from_values(study.start()), len(study.seeds)
    data, tokenizer = load_data(start, RunFolder(start.out).begun), starting_tokenizer(start)
    training, (_, held_out) = 0, run_items(start, data, tokenizer)
    evaluating = held_out.samples
    for name, changes in study.arms.items():
        arm = TrainSettings.from_values(study.given | changes | {"eval_at_start": False})
        if dry_run:
            with error_location(f"arm {name}"):
                check_run(arm, data)
        steps, evaluations = run_items(with_steps(arm, data), data, tokenizer)
        training, evaluating = training + seeds * steps.samples, evaluating + seeds * evaluations.samples
    further = len(study.other_temperatures) * held_out.samples
    for problems in extra:
        listed = problems.first(start.eval_limit) if problems.generated else problems.problems
        further += evaluation_samples(start, listed[: start.eval_limit], tokenizer)
    runs, limit = seeds * len(study.arms), held_out.max_new_tokens
    items = [
        Item(f"training {counted(runs, 'run')}", training, limit),
        Item("evaluating them and the starting model", evaluating + (runs + 1) * further, limit),
    ]
    return announce(items, dry_run=dry_run)
