"""The model card of a run's model. It may be published, so it names no local path."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from fgrpo.analysis.diagnosis import find_exploits, first_collapse
from fgrpo.config import as_list
from fgrpo.storage.files import read_rows
from fgrpo.storage.folders import read_config
from fgrpo.tasks.sources import name_of
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import TrainSettings

_FOUND = "`fgrpo eval --temperatures 0.1 0.6 1.5` finds the best ones for this model."


def write_model_card(folder: RunFolder, model: Path, steps: int) -> None:
    config, metrics = read_config(folder.path), read_rows(folder.metrics)
    base = config["model"]
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base) and not Path(base).exists()
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["fgrpo", "grpo"]}
    named: dict[str, Any] = config | {"advantage": config["advantage"] and Path(config["advantage"]).name}
    method = TrainSettings.model_construct(**named).describe()
    data = ", ".join(_text(name_of(source)) for source in as_list(config["data"]))
    adapter = f", with LoRA of rank {config['lora_rank']}, which is merged in" * bool(config["lora_rank"])
    collapse = first_collapse(metrics, config) if metrics else None
    parts = [
        f"---\n{yaml.safe_dump(header | ({'base_model': base} if on_hub else {}))}---",
        f"# {_text(folder.path.resolve().name)}",
        f"This is {_text(base if on_hub else Path(base).name)}, trained with fgrpo on {data}.",
        "## Method",
        f"It was trained with {_text(method)} The focal weight is from arXiv 2602.06717.",
        f"The run took {steps} steps and {sum(row['rollouts'] for row in metrics):,} rollouts, "
        f"at a learning rate of {config['lr']:g}{adapter}.",
        *(
            _text(warning)
            for warning in [
                *find_exploits(metrics, config).values(),
                *([collapse.message] if collapse else []),
            ]
        ),
        "## Scores",
        *_scores(read_rows(folder.evals), config["temperature"]),
        "## Temperatures",
        _temperatures(config),
    ]
    (model / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _scores(evals: Sequence[Mapping[str, Any]], temperature: float) -> list[str]:
    if not evals:
        return ["The run had no held-out problems, so nothing was measured."]
    last = evals[-1]["pass_at_k"]
    ks = dict.fromkeys(["1", "256" if "256" in last else max(last, key=int)])
    lines = [f"| Problems | Step | {' | '.join(f'pass@{k}' for k in ks)} |", "|---|---|" + "---|" * len(ks)]
    for name in evals[-1].get("sources", [None]):
        for row in [evals[0], *evals[1:][-1:]]:
            own = row.get("sources", {}).get(name, row)
            cells = [f"{100 * own['pass_at_k'][k]:.1f}" if k in own["pass_at_k"] else "" for k in ks]
            problems = f"{own['problems']} of {_text(name)}" if name else own["problems"]
            lines.append(f"| {problems} | {row['step']} | {' | '.join(cells)} |")
    return [f"These are percentages of held-out problems, at temperature {temperature:g}.", "\n".join(lines)]


def _temperatures(config: Mapping[str, Any]) -> str:
    advice = "Sample near 0.1 for one answer, and near 1.5 for the best of many"
    if config["algorithm"] != "recommended":
        advice = (
            f"Sample below {config['temperature']:g} for one answer, and at or above it for the best of many"
        )
    return f"{advice}. That advice comes from experiments on other models. {_FOUND}"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&]", lambda found: f"&#{ord(found[0])};", " ".join(text.split()))
