"""What a run may sample, and the checks of `--dry-run`. Neither loads any weights."""

import math
from collections.abc import Sequence
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.model.loading import read_model_files
from fgrpo.model.policy import find_context_length
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.quantization import import_bitsandbytes
from fgrpo.model.settings import PromptSettings
from fgrpo.objective.advantage import choose_rule
from fgrpo.rollout.engine import check_engine
from fgrpo.rollout.graders import open_graders, shaped_verifier, try_graders
from fgrpo.runtime.budget import Item, counted
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.solutions import scores_exactly
from fgrpo.training.data import Data, completion_limits, drop_long_prompts, longest_rollout, usable
from fgrpo.training.folder import RunFolder
from fgrpo.training.memory import check_memory
from fgrpo.training.settings import TrainSettings


def run_items(settings: TrainSettings, data: Data, tokenizer: Any) -> list[Item]:
    """Return the training's rollouts, and then the held-out evaluations' samples."""
    limit = completion_limits(data, settings).longest
    rollouts = settings.steps * settings.batch_rollouts * settings.max_rounds
    anchors = (
        min(settings.dph_problems, len(data.first.problems)) if settings.dph_coef and settings.steps else 0
    )
    evaluations = int(settings.eval_at_start or not settings.steps)
    evaluations += math.ceil(settings.steps / (settings.eval_every or max(1, settings.steps)))
    each = evaluation_samples(settings, data.held_out_problems, tokenizer)
    return [
        Item(
            counted(settings.steps, "training step"),
            rollouts + anchors * settings.group_size,
            limit,
        ),
        Item(counted(evaluations, "held-out evaluation"), evaluations * each, limit),
    ]


def evaluation_samples(settings: TrainSettings, problems: Sequence[Problem], tokenizer: Any) -> int:
    listed = [problem for problem in problems if not problem.fault]
    exact = not settings.multi_turn and scores_exactly(listed, settings.verifier, tokenizer)
    return 0 if exact else len(listed) * settings.eval_samples


def starting_tokenizer(settings: TrainSettings) -> Any:
    warmed_up = RunFolder(settings.out).sft_model
    source = str(warmed_up) if warmed_up.exists() else settings.model
    if untrained := task_model(source):
        task, name = untrained
        return task.create_model(name, 1, settings.seed)[1]
    return read_model_files(source, settings.trust_remote_code).tokenizer


def check_run(settings: TrainSettings, data: Data) -> None:
    """Make the checks that a run makes before its first step, as far as they need no weights."""
    choose_rule(settings)
    check_engine(settings)
    if settings.load_in_4bit or settings.optimizer == "adamw_8bit":
        import_bitsandbytes("load_in_4bit" if settings.load_in_4bit else "optimizer adamw_8bit")
    with (
        open_graders(settings, settings.seed) as (verifier, toolbox),
        shaped_verifier(settings, verifier, toolbox) as shaped,
    ):
        data = usable(data, verifier)
        for problems in data.train.values():
            try_graders(settings.data_source, problems.problems_to_check, shaped, toolbox)
        schemas = toolbox.schemas if toolbox else ()
    if task_model(settings.model):
        return
    files = read_model_files(settings.model, settings.trust_remote_code, settings.load_in_4bit)
    render = PromptRenderer(files.tokenizer, settings.section(PromptSettings), schemas)
    limits = completion_limits(data, settings)
    for problems in data.sets:
        if settings.max_prompt_tokens:
            problems = drop_long_prompts(problems, render, settings.max_prompt_tokens)
        longest_rollout(problems, render, limits.default, find_context_length(files.config.get_text_config()))
    check_memory(settings, files, limits.longest)
