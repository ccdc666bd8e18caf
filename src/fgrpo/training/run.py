"""`fgrpo.train`: check everything that can be checked, set a run up, and leave a model."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fgrpo.disk import claimed, discard, flush, read_rows, replacing, write_rows
from fgrpo.errors import InputError, needing_memory
from fgrpo.evaluation.trajectories import RareSet
from fgrpo.objective.rules import Rule
from fgrpo.policy import maze_models
from fgrpo.policy.paths import choose_path
from fgrpo.policy.policy import Policy
from fgrpo.policy.prompts import Renderer
from fgrpo.policy.storage import load_policy, save_merged, save_policy
from fgrpo.sampling.groups import Roller
from fgrpo.sampling.local import LocalSampler
from fgrpo.stopping import stoppable, uninterrupted
from fgrpo.tasks.manifest import digest
from fgrpo.team import Team, joined
from fgrpo.training.credit import choose_rule
from fgrpo.training.data import (
    Data,
    answerable,
    check_same,
    completion_limit,
    load_data,
    longest_rollout,
    short_enough,
)
from fgrpo.training.folder import KIND, STEP_MARK, RunFolder
from fgrpo.training.loop import Trainer
from fgrpo.training.recipe import resolve_settings, store_settings
from fgrpo.training.settings import TrainSettings
from fgrpo.training.trackers import check_installed
from fgrpo.training.warmup import warm_up
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path
    model: Path
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]


@stoppable()
def train(recipe: str | PathLike[str] | None = None, *, resume: bool = False, **settings: Any) -> Run:
    """Train a model, as `fgrpo train` does.

    Args:
        recipe: A YAML file of settings.
        resume: Continue the run in `out` from its newest checkpoint.
        **settings: Any recipe key, overriding the recipe. `verifier` and `advantage` may be functions.

    Returns:
        The run's folder (`out`), its model's folder (`model`), and the rows of its `metrics` and `evals`.
    """
    functions = {key: value for key, value in settings.items() if callable(value)}
    resolved = resolve_settings(recipe, settings, resume)
    rule = choose_rule(resolved, functions.get("advantage"))
    check_installed(resolved.log_to)
    folder = RunFolder(resolved.out)
    with joined(resolved.device) as team, claimed(folder.path, KIND) if team.leads else nullcontext():
        if team.leads and folder.begun and not resume:
            raise InputError(
                f"{folder.path} already holds a run. Continue it with --resume, or choose another out."
            )
        data = load_data(resolved)
        manifest = _checked_manifest(data, folder, team)
        if not team.from_leader(folder.finished(resolved.steps)):

            def store() -> None:
                if team.leads:
                    store_settings(folder, resolved)
                    write_rows(folder.manifest, manifest)

            with Verifier(resolved, functions.get("verifier")) as verifier:
                _train(resolved, folder, data, verifier, rule, team, store)
        logs = [read_rows(log) if team.leads else [] for log in (folder.metrics, folder.evals)]
        return team.from_leader(Run(folder.path, folder.model, *logs))


def _checked_manifest(data: Data, folder: RunFolder, team: Team) -> list[dict[str, str]]:
    manifest = data.manifest()
    if team.size > 1 and len(set(team.gather(digest(manifest)))) > 1:
        raise InputError("The processes found different data. Every node needs the same.")
    if team.leads and folder.begun and folder.manifest.exists():
        check_same(read_rows(folder.manifest), manifest, folder.path)
    return manifest


def _finish(folder: RunFolder, policy: Policy, settings: TrainSettings) -> None:
    flush(*folder.logs)
    if policy.adapter:
        with replacing(folder.adapter) as draft:
            save_policy(policy, draft)
    with replacing(folder.model) as draft, needing_memory("saving the model", "Resume with more."):
        (save_merged if policy.adapter else save_policy)(policy, draft)
        (draft / STEP_MARK).write_text(str(settings.steps))


def _train(
    settings: TrainSettings,
    folder: RunFolder,
    data: Data,
    verifier: Verifier,
    rule: Rule,
    team: Team,
    store: Callable[[], None],
) -> None:
    """`store` writes the run down, which waits until nothing is left to refuse."""
    warmed = team.from_leader(folder.warmed.exists())
    max_new_tokens = completion_limit(settings, data)
    if settings.sft_steps and not data.mazes:
        raise InputError("sft_steps needs the solved problems of a maze, such as --data maze:11.")
    data = data.each(lambda problems: answerable(problems, verifier))

    policy = _starting_policy(
        settings, str(folder.warmed) if warmed else settings.model, data, max_new_tokens, team
    )
    render = Renderer(policy.tokenizer, settings)
    if limit := settings.max_prompt_tokens:
        data = data.each(lambda problems: short_enough(problems, render, limit))
    longest = max(
        longest_rollout(problems, render, max_new_tokens, policy.context_length) for problems in data.sets
    )
    rare = RareSet.read(Path(settings.rare_trajectories), policy) if settings.rare_trajectories else None
    obstacle = choose_path(policy, max(longest, rare.longest if rare else 0), settings.share_prefix)
    _describe(policy, data, obstacle, team)

    sampler = LocalSampler(policy, max_new_tokens, settings.temperature, settings.sampling_batch_size)
    roller = Roller(render, sampler, verifier, settings.data, team)
    if settings.sft_steps and not warmed:
        store()
        warm_up(roller, data.train.problems, settings, folder.warming)
        if team.leads:
            with uninterrupted(), replacing(folder.warmed) as draft:
                save_policy(policy, draft)
            discard(folder.warming)
    trainer = Trainer(settings, folder, data, roller, rule, rare)
    store()
    trainer.run(lambda: _finish(folder, policy, settings))


def _starting_policy(
    settings: TrainSettings, source: str, data: Data, max_new_tokens: int, team: Team
) -> Policy:
    if not source.startswith(maze_models.PREFIX):
        return load_policy(settings, source, settings, settings.seed)
    if settings.lora_rank:
        raise InputError(f"{source} is a new model with random weights, which leaves LoRA nothing to adapt.")
    prompt_length = max(len(problems.problems[0].prompt) for problems in data.sets)
    with TemporaryDirectory() as scratch:
        if team.leads:  # transformers saves on no other process
            maze_models.create(source, prompt_length + max_new_tokens, settings.seed, Path(scratch))
        for name, content in team.from_leader(
            {f.name: f.read_bytes() for f in Path(scratch).iterdir()}
        ).items():
            Path(scratch, name).write_bytes(content)
        return load_policy(settings, scratch, settings)


def _describe(policy: Policy, data: Data, obstacle: str | None, team: Team) -> None:
    held_out = f", {len(data.held_out.problems):,} held out" if data.held_out else ""
    log.info("%s problems%s: %s.", f"{len(data.train.problems):,}", held_out, data.train.layout)
    weights = sum(weight.numel() for weight in policy.trainable().values())
    path = f"on the plain path, because {obstacle}" if obstacle else "with shared prefixes"
    place = f"{team.size} {policy.device.type} processes" if team.size > 1 else policy.device
    precision = str(policy.dtype).removeprefix("torch.")
    log.info("Training %s weights on %s in %s, %s.", f"{weights:,}", place, precision, path)
