"""Let a stored run continue as it began, although some defaults have changed since the first release.

That release gave the user's verifier the extracted gold answer, took a generated `eval_data` from the train
split, and read a prompt from one column. Its configs have no `extract_gold` or `layout_version` key.
"""

from collections.abc import Mapping
from typing import Any

from fgrpo.objective.settings import RECOMMENDED
from fgrpo.tasks.sources import task_source
from fgrpo.verifiers.settings import stored_extract_gold


def migrate(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored settings with the old defaults written out."""
    migrated = {"layout_version": 1, **config, "extract_gold": stored_extract_gold(config)}
    generated = task_source(config.get("eval_data") or "")
    if "extract_gold" not in config and generated and not generated.split:
        migrated["eval_data"] += "@train"
    return migrated


def kept_settings(stored: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the migrated settings to keep when a run is resumed with its original recipe or flags."""
    kept = {key: stored[key] for key in ("extract_gold", "layout_version") if key not in values}
    if stored.get("eval_data") == f"{values.get('eval_data')}@train" and task_source(stored["eval_data"]):
        kept["eval_data"] = stored["eval_data"]
    if stored.get("algorithm") == values.get("algorithm") == "recommended":  # which may have changed since
        kept |= {key: stored[key] for key, own in RECOMMENDED.items() if values.get(key, own) == own}
    return kept
