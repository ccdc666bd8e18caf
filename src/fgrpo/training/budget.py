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
from fgrpo.rollout.graders import open_graders, try_graders
from fgrpo.runtime.budget import Item, counted
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.solutions import scores_exactly
from fgrpo.training.data import Data, completion_limit, drop_long_prompts, longest_rollout, usable
from fgrpo.training.folder import RunFolder
from fgrpo.training.memory import check_memory
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.shaping import ShapedVerifier


def run_items(settings: TrainSettings, data: Data, tokenizer: Any) -> list[Item]:
    """Return the training's rollouts, and then the held-out evaluations' samples."""
    limit = completion_limit(data.train, settings.max_new_tokens, settings.overlong_buffer)
    batch = settings.prompts_per_step * settings.group_size * settings.max_rounds
    anchors = (
        min(settings.dph_problems, len(data.train.problems)) if settings.dph_coef and settings.steps else 0
    )
    evaluations = int(settings.eval_at_start or not settings.steps)
    evaluations += math.ceil(settings.steps / (settings.eval_every or max(1, settings.steps)))
    each = evaluation_samples(settings, data.held_out.problems, tokenizer) if data.held_out else 0
    return [
        Item(
            counted(settings.steps, "training step"),
            settings.steps * batch + anchors * settings.group_size,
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
        ShapedVerifier(verifier, settings.rewards, settings),
    ):
        data = usable(data, verifier)
        try_graders(settings.data, data.train.problems_to_check, verifier, toolbox)
        schemas = toolbox.schemas if toolbox else ()
    if task_model(settings.model):
        return
    files = read_model_files(settings.model, settings.trust_remote_code, settings.load_in_4bit)
    render = PromptRenderer(files.tokenizer, settings.section(PromptSettings), schemas)
    limit = completion_limit(data.train, settings.max_new_tokens, settings.overlong_buffer)
    for problems in data.sets:
        if settings.max_prompt_tokens:
            problems = drop_long_prompts(problems, render, settings.max_prompt_tokens)
        longest_rollout(problems, render, limit, find_context_length(files.config.get_text_config()))
    check_memory(settings, files, limit)
