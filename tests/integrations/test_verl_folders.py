"""Commands on a made-up verl folder. hosts/test_verl_training.py runs them on folders that verl wrote."""

import json
import shutil

import digits
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import fgrpo
from fgrpo import InputError
from fgrpo.integrations.verl_export.export import export_to_verl
from fgrpo.model.source import checkpoints_of, model_source
from fgrpo.storage.files import read_rows
from fgrpo.training.recipe import resolve_settings

TEMPLATE = "{{ messages[0].content }}"
TOKENS = torch.tensor([[4, 13, 5, 14]])


@pytest.fixture
def export(tmp_path, sums):
    base = digits.prepare(tmp_path)
    tiny.tokenizer(chat_template=TEMPLATE).save_pretrained(base)
    values = {"model": base, "data": sums, "out": tmp_path / "export", "holdout": 2, "prompts_per_step": 2}
    values |= {"verifier": f"{tmp_path}/rewards.py:digit", "verifier_workers": 0, "max_new_tokens": 2}
    return export_to_verl(resolve_settings(None, values, False)).parent


def save(run, step, lora=False):
    """Write a checkpoint as verl 0.9.1 does, and return its model."""
    actor = run / f"checkpoints/global_step_{step}/actor"
    model = tiny.model(initializer_range=0.05 if lora else 0.05 + step / 100)
    model.save_pretrained(actor / "huggingface")
    tiny.tokenizer(chat_template=TEMPLATE).save_pretrained(actor / "huggingface")
    if lora:
        config = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, config)
        for name, weight in model.named_parameters():
            weight.data = weight.data.bfloat16().float() if "lora_" in name else weight.data
        weights = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
        save_file(weights, actor / "huggingface/model.safetensors", {"format": "pt"})
        (actor / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}')
    (actor / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 1}')
    (actor.parent / "data.pt").touch()
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_every_part_of_a_checkpoints_path_loads_its_model(export, lora):
    first, newest = save(export, 2, lora), save(export, 10, lora)
    for part in ("", "checkpoints"):
        torch.testing.assert_close(digits.loaded(export / part)(TOKENS).logits, newest(TOKENS).logits)
    for part in ("", "actor", "actor/huggingface"):
        found = digits.loaded(export / "checkpoints/global_step_2" / part)
        torch.testing.assert_close(found(TOKENS).logits, first(TOKENS).logits)


def test_deleted_and_unfinished_checkpoints_are_passed_over(export):
    with pytest.raises(InputError, match="has saved no checkpoint"):
        digits.loaded(export)
    for step in (1, 2, 3):
        save(export, step)
    shutil.rmtree(export / "checkpoints/global_step_1/actor")
    (export / "checkpoints/global_step_3/data.pt").unlink()
    assert list(checkpoints_of(export)) == [2]
    assert model_source(str(export)) == str(export / "checkpoints/global_step_2/actor/huggingface")


def test_a_run_from_elsewhere_may_need_verls_merger(tmp_path):
    save(tmp_path, 1, lora=True)
    with pytest.raises(InputError, match=r"(?s)names no base model.*verl\.model_merger"):
        digits.loaded(tmp_path / "checkpoints")
    save(tmp_path, 2)
    (tmp_path / "checkpoints/global_step_2/actor/huggingface/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"(?s)holds only shards.*verl\.model_merger"):
        digits.loaded(tmp_path / "checkpoints")


@pytest.mark.parametrize("lora", [False, True])
def test_eval_and_recover_use_the_exports_settings_and_problems(export, sums, tmp_path, lora):
    save(export, 2, lora), save(export, 10, lora)
    out = tmp_path / "evaluation"
    summary = fgrpo.evaluate(
        model=export, data=sums, out=out, checkpoints=True, samples=8, verifier_workers=0
    )
    assert list(summary["models"]) == ["export, step 2", "export, step 10"]
    rows = read_rows(next(out.glob("*step-10/*/samples.jsonl")))
    assert len(rows) == 2 * 8  # the other four problems were trained on
    assert all(row["correct"] == row["completion"][:1].isdigit() for row in rows)

    options = {"k": 2, "weights": [0.5], "temperatures": [1.0], "verifier_workers": 0}
    fgrpo.recover(export, out=tmp_path / "recovered", **options)
    assert json.loads((tmp_path / "recovered/model/blend.json").read_text())["base"] == str(tmp_path / "base")
    assert (tmp_path / "recovered/adapter").exists() == lora
    sums.write_text(sums.read_text().replace('"answer": ', '"answer": 1'))
    with pytest.raises(InputError, match="have changed since it was exported"):
        fgrpo.recover(export, out=tmp_path / "again", **options)


def test_report_joins_the_launches_of_a_resumed_run(export, tmp_path):
    def log(path, key, values):
        path.parent.mkdir(exist_ok=True)
        tiny.write_rows(path, [{"step": step, "data": {key: value}} for step, value in values.items()])

    with pytest.raises(InputError, match="has logged no step"):
        fgrpo.report(export)
    log(export / "logs/20260101-000000.jsonl", "critic/score/mean", {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4})
    log(export / "logs/20260102-000000.jsonl", "critic/score/mean", {3: 0.7})
    log(export / "logs/20260102-000000-focal.jsonl", "focal/success_rate", {3: 0.5})
    log(tmp_path / "own/metrics.jsonl", "critic/score/mean", {1: 0.9})
    ours, own = fgrpo.report(export, tmp_path / "own").summary["runs"].values()
    assert [row["reward"] for row in ours["metrics"]] == [0.1, 0.2, 0.7]
    assert [row.get("success_rate") for row in ours["metrics"]] == [None, None, 0.5]
    assert (own["config"]["algorithm"], own["metrics"]) == ("verl", [{"step": 1, "reward": 0.9}])
