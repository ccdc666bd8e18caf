"""`fgrpo.train`: check the settings and the data, run the trainer, and save the model."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, overload

import torch

from fgrpo.data.manifest import digest
from fgrpo.errors import InputError, explain_out_of_memory
from fgrpo.model.borrowing import borrowed
from fgrpo.model.loading import is_adapter, resolve_device
from fgrpo.model.matmul import has_onednn, resolve_matmul_backend
from fgrpo.model.saving import save_merged, save_policy
from fgrpo.model.source import STEP_MARK
from fgrpo.objective.advantage import Rule, choose_rule
from fgrpo.rollout.graders import open_graders
from fgrpo.runtime.budget import announce
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import Distributed, init_distributed
from fgrpo.runtime.machine import releasing_gpu_memory
from fgrpo.runtime.signals import defer_signals, handle_sigterm
from fgrpo.storage.files import atomic_directory, discard, read_rows, write_rows
from fgrpo.storage.folders import check_kind, lock_output_dir, read_config, write_config
from fgrpo.training.budget import check_run, run_items, starting_tokenizer
from fgrpo.training.data import Data, check_same, load_data, with_steps
from fgrpo.training.folder import KIND, RunFolder
from fgrpo.training.heldout import update_stored_scores
from fgrpo.training.hub import open_repository, push
from fgrpo.training.model_card import write_model_card
from fgrpo.training.recipe import resolve_settings, run_records
from fgrpo.training.settings import LORA_RATES, TrainSettings
from fgrpo.training.setup import RunSetup
from fgrpo.training.trackers import check_installed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path
    model: Path
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]

    def __fspath__(self) -> str:
        return str(self.out)


@overload
def train(
    recipe: str | PathLike[str] | None = None, *, dry_run: Literal[False] = False, **settings: Any
) -> Run: ...
@overload
def train(
    recipe: str | PathLike[str] | None = None, *, dry_run: Literal[True], **settings: Any
) -> dict[str, Any]: ...
def train(
    recipe: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    callbacks: Any = (),
    dry_run: bool = False,
    **settings: Any,
) -> Run | dict[str, Any]:
    """Train a model, as `fgrpo train` does.

    Args:
        recipe: A YAML file of settings.
        resume: Continue the run in `out` from its newest checkpoint.
        callbacks: `TrainerCallback`s, or functions that receive each step's logs and return True to stop.
        dry_run: Only check the settings, data and verifier, and return the most `samples` and `tokens`.
        **settings: Any recipe key, overriding the recipe. `model` may be a loaded model, with its
            `tokenizer`; `data` and `eval_data` a `Dataset`, a DataFrame or a list of dicts; and `verifier`,
            `rewards`, `tools`, `environment_factory` and `advantage` the functions themselves.

    Returns:
        The run's folder (`out`), its model's folder (`model`), and the rows of its `metrics` and `evals`.
    """
    resolved = resolve_settings(recipe, settings, resume)
    if not resolved.lora_rank and is_adapter(resolved.model):  # training continues in that adapter
        resolved = resolve_settings(recipe, settings, resume, defaults=LORA_RATES)
    return _dry_run(resolved, resume) if dry_run else run_training(resolved, resume, callbacks)


def _dry_run(settings: TrainSettings, resume: bool) -> dict[str, Any]:
    check_installed(settings.log_to)
    check_kind((folder := RunFolder(settings.out)).path, KIND)
    _refuse_begun(folder, resume)
    log.info("Method: %s", settings.describe())
    check_run(settings, data := load_data(settings, folder.begun))
    return _announce(with_steps(settings, data), data, dry_run=True)


def _announce(settings: TrainSettings, data: Data, dry_run: bool = False) -> dict[str, Any]:
    savings = "Dynamic sampling draws fewer once it has a full batch." * settings.dynamic_sampling
    return announce(run_items(settings, data, starting_tokenizer(settings)), savings, dry_run)


def _refuse_begun(folder: RunFolder, resume: bool) -> None:
    if folder.begun and not resume:
        raise InputError(
            f"{folder.path} already holds a run. Continue it with --resume, or choose another out."
        )


@handle_sigterm()
@releasing_gpu_memory()
def run_training(
    resolved: TrainSettings, resume: bool, callbacks: Any = (), temperatures: Sequence[float] = ()
) -> Run:
    """Exact held-out scores are also stored at `temperatures`, which takes no further pass."""
    rule = choose_rule(resolved)
    check_installed(resolved.log_to)
    folder = RunFolder(resolved.out)
    with (
        init_distributed(resolved.device) as distributed,
        lock_output_dir(folder.path, KIND) if distributed.is_main else nullcontext(),
        borrowed(resolved.model),
    ):
        if distributed.is_main:
            _refuse_begun(folder, resume)
        data = load_data(resolved, distributed.broadcast(folder.begun))
        resolved = with_steps(resolved, data)
        watching = Callbacks(callbacks, resolved.model_dump())
        if resolved.steps and not folder.finished(resolved.steps):
            log.info("Method: %s", resolved.describe())
        repository = (
            open_repository(resolved, folder) if distributed.is_main and resolved.push_to_hub else None
        )
        manifest = _checked_manifest(data, folder, distributed)
        if distributed.is_main and folder.begun and data.held_out:
            update_stored_scores(folder, resolved, data.held_out_problems)
        if distributed.broadcast(folder.finished(resolved.steps)):
            logs = [read_rows(path) if distributed.is_main else [] for path in (folder.metrics, folder.evals)]
            if repository:
                push(folder, repository)
            return distributed.broadcast(Run(folder.path, folder.model, *logs))

        if distributed.is_main:
            _announce(resolved, data)
        backend = distributed.broadcast(_matmul_backend(folder, resolved))
        records = run_records(folder, resolved) if distributed.is_main else {}
        records["matmul_backend_used"] = backend

        def store_config() -> None:
            if distributed.is_main:
                write_config(folder.path, KIND, resolved.model_dump() | records)
                write_rows(folder.manifest, manifest)

        with open_graders(resolved, resolved.seed) as (verifier, toolbox):
            setup = RunSetup(
                resolved.model_copy(update={"matmul_backend": backend}),
                folder,
                data,
                verifier,
                distributed,
                toolbox,
                temperatures,
            )
            run = distributed.broadcast(_train(setup, rule, watching, store_config))
    if repository:
        push(folder, repository)
    return run


def _matmul_backend(folder: RunFolder, settings: TrainSettings) -> str:
    """The libraries round differently, so a resumed run keeps the one that it began with."""
    name = settings.matmul_backend
    if name == "auto" and folder.begun and folder.config.exists():
        used = read_config(folder.path)["matmul_backend_used"]
        name = used if has_onednn(torch.float32) else "default"
    return resolve_matmul_backend(name, resolve_device(settings.device))


def _checked_manifest(data: Data, folder: RunFolder, distributed: Distributed) -> list[dict[str, str]]:
    manifest = data.manifest()
    if distributed.world_size > 1 and len(set(distributed.all_gather(digest(manifest)))) > 1:
        raise InputError("The processes found different data. Every node needs the same files.")
    if distributed.is_main and folder.begun and folder.manifest.exists():
        check_same(folder, manifest)
    return manifest


def _train(setup: RunSetup, rule: Rule, callbacks: Callbacks, store_config: Callable[[], None]) -> Run:
    """The config is stored as late as possible, so that a run that is refused leaves nothing behind."""
    folder = setup.folder
    _fine_tune(setup, store_config)
    with setup.trainer(rule, callbacks) as trainer:
        store_config()
        trainer.run(partial(_save_model, setup))
    return Run(folder.path, folder.model, trainer.monitor.metrics, trainer.monitor.evals)


def _fine_tune(setup: RunSetup, store_config: Callable[[], None]) -> None:
    """Run any supervised warm-up. Its optimizer's memory is freed on return."""
    folder = setup.folder
    if sft := setup.sft_trainer():
        store_config()
        sft.run(folder.sft_checkpoints)
        if setup.distributed.is_main:
            with defer_signals(), atomic_directory(folder.sft_model) as draft:
                save_policy(setup.policy, draft)
            discard(folder.sft_checkpoints)


def _save_model(setup: RunSetup, steps: int) -> None:
    folder, policy = setup.folder, setup.policy
    if rows := list(setup.mixture.successes()):
        write_rows(folder.successes, rows)
    if policy.adapter:
        with atomic_directory(folder.adapter) as draft:
            save_policy(policy, draft)
    with (
        atomic_directory(folder.model) as draft,
        explain_out_of_memory("saving the model", "Resume on a machine with more memory."),
    ):
        if policy.adapter:
            save_merged(policy, draft, setup.borrows_adapter, setup.trust_remote_code)
        else:
            # Every score was computed with the weights rounded to the compute precision.
            save_policy(policy, draft, policy.dtype if policy.dtype == setup.base_dtype else None)
        write_model_card(folder, draft, steps)
        (draft / STEP_MARK).write_text(str(steps))
