"""`fgrpo export --to verl`: the Parquet files and the launch script of a recipe's experiment."""

import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet
from transformers import AutoConfig, AutoTokenizer

from fgrpo.data.manifest import MANIFEST, entries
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
from fgrpo.model.policy import find_context_length
from fgrpo.model.prompts import PromptRenderer, read_template
from fgrpo.model.settings import PromptSettings
from fgrpo.model.source import model_source, refuse_unfinished_run, weights_fingerprint
from fgrpo.runtime.hub import offline_if_unreachable
from fgrpo.storage.files import write_rows, write_text
from fgrpo.storage.folders import lock_output_dir, write_config
from fgrpo.storage.verl import KIND, LOGS
from fgrpo.tasks.registry import create_verifier
from fgrpo.training.data import completion_limits, drop_long_prompts, load_data, usable, with_steps
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.gold import WrittenFloat

log = logging.getLogger(__name__)

SCRIPT = "run.sh"
_TEMPLATE_TOKENS = 512  # allowed for the chat template, plus a token per byte, if the tokenizer is missing
_ESCAPE = shlex.quote(r"s/(\\*)'/\1\1\\'/g")
_LAUNCH = """\
#!/usr/bin/env bash
# Needs verl 0.9 and fgrpo on every node, and this folder at the same path on each.
# Set NNODES and GPUS_PER_NODE. Arguments go to verl as further overrides.
set -euo pipefail
here="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"
NNODES="${{NNODES:-{nnodes}}}" GPUS_PER_NODE="${{GPUS_PER_NODE:-{gpus_per_node}}}"

# Overrides that may change the batch or how it is split are left for verl to check.
resized='batch_size=|rollout\\.n=|nnodes=|n_gpus_per_node=|parallel_size='
if [[ ! "$*" =~ $resized ]] && (({mini_batch} % (NNODES * GPUS_PER_NODE))); then
    echo "A mini-batch of {mini_batch} rollouts does not divide among $((NNODES * GPUS_PER_NODE)) GPUs." \\
        "Set NNODES and GPUS_PER_NODE, or export another batch size." >&2
    exit 2
fi

# Ray would take minutes to reach a broken import, and verl hides a plug-in's.
if ! python3 -m fgrpo.integrations.verl_export.check "$@"; then
    echo "verl was not started. docs/scaling.md in fgrpo has the steps that install it." >&2
    exit 2
fi

# Inside Hydra's quotes, an apostrophe and the backslashes before it are escaped.
folder="$(sed -E {escape} <<< "$here")"
# verl overwrites its log, so each launch has its own.
mkdir -p "$here/{logs}"
log="$folder/{logs}/$(date -u +%Y%m%d-%H%M%S)"

exec python3 -m verl.trainer.main_ppo \\
    {overrides} \\
    "data.train_files='$folder/train.parquet'" \\
    "data.val_files='$folder/val.parquet'" \\
    "trainer.default_local_dir='$folder/checkpoints'" \\
    "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH='$log.jsonl'" \\
    "+algorithm.focal_log='$log-focal.jsonl'" \\
    "trainer.nnodes=$NNODES" \\
    "trainer.n_gpus_per_node=$GPUS_PER_NODE" \\
    "$@"
"""


def export_to_verl(
    settings: TrainSettings, nnodes: int | None = None, gpus_per_node: int | None = None
) -> Path:
    """Fill `settings.out`, and return the script."""
    check_expressible(settings)
    cluster = _cluster(settings, nnodes, gpus_per_node)
    refuse_unfinished_run(settings.model)
    if (Path(model_source(settings.model)) / "adapter_config.json").exists():
        raise InputError(f"model: {settings.model} is an adapter. Export from a whole model.")
    log.info("Method: %s", settings.describe())
    folder = Path(settings.out).expanduser()
    hydra_value(str(folder.absolute()))  # refuses a path that verl would misread
    with lock_output_dir(folder, KIND):
        if (folder / "checkpoints").exists():
            raise InputError(
                f"verl has trained in {folder}, and would resume from there. Choose another out."
            )
        with create_verifier(settings) as verifier:
            # verl's own scores would not show what is forgotten, so nothing is held out unasked.
            data = load_data(settings := settings.model_copy(update={"holdout": settings.holdout or 0}))
            settings, data = with_steps(settings, data), usable(data, verifier)
        render = _renderer(settings)
        if render and (limit := settings.max_prompt_tokens):
            data = data.map(lambda problems: drop_long_prompts(problems, render, limit))
        draws = settings.steps * settings.prompts_per_step * settings.max_rounds
        train = data.first.first(draws if data.first.generated else None)
        if len(train) < settings.prompts_per_step:
            raise InputError(
                f"prompts_per_step: verl needs a whole batch, and there are {len(train)} problems."
            )
        # verl insists on validation data, even if it never validates.
        held_out = data.held_out_problems or train[: settings.prompts_per_step]
        tables = {
            "train": _rows(train, data.first.source, settings),
            "val": _rows(held_out, data.sets[-1].source, settings),
        }
        prompt_tokens = settings.max_prompt_tokens or max(
            _length(problem, render, settings) for problem in (*train, *held_out)
        )
        new_tokens = completion_limits(data, settings).default
        _check_context(settings, prompt_tokens, new_tokens)
        values = overrides(settings, prompt_tokens, new_tokens, validates=data.held_out is not None)
        values["trainer.experiment_name"] = folder.resolve().name
        if settings.chat_template:
            values["actor_rollout_ref.model.custom_chat_template"] = read_template(
                Path(settings.chat_template)
            )
        lines = [shlex.quote(f"{key}={hydra_value(value)}") for key, value in values.items()]

        manifest = entries("training", train) + entries("held-out", held_out if data.held_out else [])
        records = {"max_new_tokens": new_tokens, "weights": weights_fingerprint(settings.model)}
        write_config(folder, KIND, settings.model_dump() | records)
        for name, rows in tables.items():
            parquet.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
        write_rows(folder / MANIFEST, manifest)
        script = _LAUNCH.format(**cluster, escape=_ESCAPE, logs=LOGS, overrides=" \\\n    ".join(lines))
        write_text(folder / SCRIPT, script)
        (folder / SCRIPT).chmod(0o755)
    _warn_of_differences(settings)
    held = f"{len(held_out):,} held out" if data.held_out else "none held out"
    log.info("Wrote %s problems, %s.", f"{len(train):,}", held)
    return folder / SCRIPT


def _cluster(settings: TrainSettings, nnodes: int | None, gpus_per_node: int | None) -> dict[str, int]:
    """Return the script's sizes. verl gives each GPU an equal share of every mini-batch."""
    nodes, per_node = 1 if nnodes is None else nnodes, 8 if gpus_per_node is None else gpus_per_node
    if min(nodes, per_node) < 1:
        raise InputError("nnodes and gpus_per_node must be at least 1.")
    mini_batch = settings.prompts_per_step // settings.updates_per_step * settings.group_size
    if mini_batch % (nodes * per_node):
        fault = (
            f"A mini-batch of {mini_batch} rollouts (prompts_per_step x group_size / updates_per_step) "
            f"does not divide among {nodes * per_node} GPUs."
        )
        if nnodes or gpus_per_node:
            raise InputError(f"{fault} Change one of those settings, or the number of GPUs.")
        log.warning("%s The script will refuse to start until GPUS_PER_NODE divides it.", fault)
    return {"nnodes": nodes, "gpus_per_node": per_node, "mini_batch": mini_batch}


def _check_context(settings: TrainSettings, prompt_tokens: int, new_tokens: int) -> None:
    source = model_source(settings.model)
    try:
        with offline_if_unreachable(source):
            config = AutoConfig.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError):
        log.warning("Cannot load the config of %s, so its context length goes unchecked.", source)
        return
    if (context := find_context_length(config.get_text_config())) and prompt_tokens + new_tokens > context:
        raise InputError(
            f"Prompts of {prompt_tokens} tokens and max_new_tokens of {new_tokens} need a max_model_len of "
            f"{prompt_tokens + new_tokens}, but the model's context is {context}. "
            "Lower max_new_tokens or max_prompt_tokens."
        )


def _rows(problems: Sequence[Problem], source: str, settings: PromptSettings) -> list[Mapping[str, Any]]:
    rows: list[Mapping[str, Any]] = []
    for index, problem in enumerate(problems):
        messages = conversation(problem, settings)
        if messages[-1]["role"] == "assistant":
            raise InputError(
                f"{source}: problem {problem.id} ends with an assistant message, which verl cannot continue."
            )
        if problem.tools or any("tool_calls" in message for message in messages):
            raise InputError(f"{source}: problem {problem.id} has tools, which the export cannot carry.")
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
        with offline_if_unreachable(source):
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
    if custom_verifier(settings) or settings.rewards:
        log.warning(
            "verl calls your functions on one completion at a time, from the same path on every node."
        )
    if settings.dynamic_sampling:
        log.warning("verl's dynamic sampling has no limit on its rounds: with no mixed group, it never ends.")
