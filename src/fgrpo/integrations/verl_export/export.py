"""`fgrpo export --to verl`: the Parquet files and the launch script of a recipe's experiment."""

import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet
from transformers import AutoTokenizer

from fgrpo.data.problem import Problem
from fgrpo.data.sources import source_name
from fgrpo.errors import InputError
from fgrpo.integrations.verl_export.overrides import (
    check_expressible,
    custom_verifier,
    hydra_value,
    overrides,
)
from fgrpo.model.conversation import as_plain_text, conversation
from fgrpo.model.prompts import PromptRenderer, read_template
from fgrpo.model.settings import PromptSettings
from fgrpo.model.source import model_source
from fgrpo.objective.settings import describe_method
from fgrpo.storage.files import write_text
from fgrpo.storage.folders import lock_output_dir, write_config
from fgrpo.tasks.registry import create_verifier
from fgrpo.training.data import completion_limit, drop_long_prompts, drop_ungradable, load_data
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.gold import WrittenFloat

log = logging.getLogger(__name__)

KIND, SCRIPT = "export", "run.sh"
_TEMPLATE_TOKENS = 512  # allowed for the chat template, plus a token per byte, if the tokenizer is missing
_LAUNCH = """\
#!/usr/bin/env bash
# Needs verl 0.9 and fgrpo on every node, and this folder at the same path on each.
# Set NNODES and GPUS_PER_NODE. Arguments go to verl as further overrides.
set -euo pipefail
here="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"

exec python3 -m verl.trainer.main_ppo \\
    {overrides} \\
    "data.train_files='$here/train.parquet'" \\
    "data.val_files='$here/val.parquet'" \\
    "trainer.default_local_dir='$here/checkpoints'" \\
    "trainer.nnodes=${{NNODES:-1}}" \\
    "trainer.n_gpus_per_node=${{GPUS_PER_NODE:-8}}" \\
    "$@"
"""


def export_to_verl(settings: TrainSettings) -> Path:
    """Fill `settings.out`, and return the script."""
    check_expressible(settings)
    if (Path(model_source(settings.model)) / "adapter_config.json").exists():
        raise InputError(f"model: {settings.model} is an adapter. Export from a whole model.")
    log.info("Method: %s", describe_method(settings.algorithm, settings.gamma, settings.advantage))
    folder = Path(settings.out).expanduser()
    with lock_output_dir(folder, KIND):
        if (folder / "checkpoints").exists():
            raise InputError(
                f"verl has trained in {folder}, and would resume from there. Choose another out."
            )
        with create_verifier(settings) as verifier:
            data = load_data(settings).map(lambda problems: drop_ungradable(problems, verifier))
        render = _renderer(settings)
        if render and (limit := settings.max_prompt_tokens):
            data = data.map(lambda problems: drop_long_prompts(problems, render, limit))
        draws = settings.steps * settings.prompts_per_step * settings.max_rounds
        train = data.train.first(draws if data.train.generated else None)
        if len(train) < settings.prompts_per_step:
            raise InputError(
                f"prompts_per_step: verl needs a whole batch, and there are {len(train)} problems."
            )
        # verl insists on validation data, even if it never validates.
        held_out = data.held_out.problems if data.held_out else train[: settings.prompts_per_step]
        tables = {
            "train": _rows(train, data.train.source, settings),
            "val": _rows(held_out, (data.held_out or data.train).source, settings),
        }
        prompt_tokens = settings.max_prompt_tokens or max(
            _length(problem, render, settings) for problem in (*train, *held_out)
        )
        new_tokens = completion_limit(data.train, settings.max_new_tokens, settings.overlong_buffer)
        values = overrides(settings, prompt_tokens, new_tokens, validates=data.held_out is not None)
        values["trainer.experiment_name"] = folder.resolve().name
        if settings.chat_template:
            values["actor_rollout_ref.model.custom_chat_template"] = read_template(
                Path(settings.chat_template)
            )
        lines = [shlex.quote(f"{key}={hydra_value(value)}") for key, value in values.items()]

        write_config(folder, KIND, settings.model_dump())
        for name, rows in tables.items():
            parquet.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
        write_text(folder / SCRIPT, _LAUNCH.format(overrides=" \\\n    ".join(lines)))
        (folder / SCRIPT).chmod(0o755)
    _warn_of_differences(settings)
    held = f"{len(held_out):,} held out" if data.held_out else "none held out"
    log.info("Wrote %s problems, %s.", f"{len(train):,}", held)
    return folder / SCRIPT


def _rows(problems: Sequence[Problem], source: str, settings: PromptSettings) -> list[Mapping[str, Any]]:
    rows: list[Mapping[str, Any]] = []
    for index, problem in enumerate(problems):
        messages = conversation(problem, settings)
        if messages[-1]["role"] == "assistant":
            raise InputError(
                f"{source}: problem {problem.id} ends with an assistant message, which verl cannot continue."
            )
        # As one string, because Parquet would force every row's columns into one shape.
        whole = _json(vars(problem))
        rows.append(
            {
                "data_source": source_name(source),
                "prompt": [{"role": message["role"], "content": message["content"]} for message in messages],
                "reward_model": {"style": "rule", "ground_truth": problem.answer or ""},
                "extra_info": {"index": index, "fgrpo_problem": whole},
            }
        )
    return rows


def _json(value: Any) -> str:
    """Like `json.dumps`, but a number keeps its spelling, so that the answer 3.10 does not become 3.1."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value.text if isinstance(value, WrittenFloat) else json.dumps(value, default=str)


def _renderer(settings: TrainSettings) -> PromptRenderer | None:
    """Return None if the tokenizer cannot be loaded, since exporting should work without the model."""
    source = model_source(settings.model)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError):
        log.warning(
            "Cannot load the tokenizer of %s, so its chat template and the prompts' lengths go unchecked.",
            source,
        )
        return None
    render = PromptRenderer(tokenizer, settings)
    if not tokenizer.chat_template:
        raise InputError(f"verl always applies a chat template, and {source} has none. Set chat_template.")
    return render


def _length(problem: Problem, render: PromptRenderer | None, settings: PromptSettings) -> int:
    if render:
        return len(render(problem).tokens)
    return len(as_plain_text(conversation(problem, settings)).encode()) + _TEMPLATE_TOKENS


def _warn_of_differences(settings: TrainSettings) -> None:
    if custom_verifier(settings):
        log.warning(
            "verl calls your verifier on one completion at a time, from the same path on every node, and "
            "keeps only its reward. Unless that is 0/1 or -1/+1, it needs success_threshold."
        )
    if settings.dynamic_sampling:
        log.warning("verl's dynamic sampling has no limit on its rounds: with no mixed group, it never ends.")
