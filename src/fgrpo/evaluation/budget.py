"""What evaluations may sample, and the checks of `--dry-run`. Neither loads any weights."""

from collections.abc import Sequence

from fgrpo.evaluation.problems import Problems
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.engine import check_engine
from fgrpo.rollout.graders import open_graders, try_graders
from fgrpo.runtime.budget import Item, counted
from fgrpo.verifiers.verifier import refuse_ungradable


def evaluation_item(settings: EvalSettings, problems: Problems, count: int, what: str) -> Item:
    samples = 0 if settings.exact else count * problems.size * settings.samples
    limit = max((problem.limit(settings.max_new_tokens or 0) for problem in problems.usable), default=0)
    return Item(f"{what} on {counted(problems.size, 'problem')}", samples, limit)


def describe_savings(settings: EvalSettings, drops_losers: bool) -> str:
    if drops_losers:
        return "Far fewer are likely, since sampling stops early and drops the candidates that cannot win."
    if most := settings.max_successes:
        return f"Fewer are likely, since sampling of a problem stops at {most} correct samples."
    return "--max-successes 8 would stop early on easy problems, without bias." * (settings.samples > 32)


def check_evaluation(settings: EvalSettings, problems: Problems, models: Sequence[str]) -> None:
    check_engine(settings)
    with open_graders(settings, settings.seed) as (verifier, toolbox):
        gradable = []
        for name, listed in problems.benchmarks.items():
            refuse_ungradable(name, faults := verifier.faults([problem.attempt() for problem in listed]))
            own = [problem for problem, fault in zip(listed, faults, strict=True) if not fault]
            try_graders(name, own, verifier, toolbox)
            gradable += own
    for model in models:
        from fgrpo.model.loading import read_model_files  # a server's evaluation never loads torch
        from fgrpo.model.prompts import PromptRenderer

        files = read_model_files(model, settings.trust_remote_code)
        PromptRenderer(files.tokenizer, settings.section(PromptSettings))(gradable[0])
