from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from transformers import Qwen2Config

import fgrpo
from fgrpo.model import footprint
from fgrpo.model.loading import load_policy
from fgrpo.training import memory, setup
from fgrpo.training.memory import estimate_memory, warn_if_too_large
from fgrpo.training.recipe import resolve_settings
from fgrpo.training.settings import TrainSettings

RECIPES = Path(__file__).parents[2] / "recipes" / "gpu"
QWEN = {
    "Qwen/Qwen2.5-Math-1.5B": (151936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-Math-7B": (152064, 3584, 18944, 28, 28, 4, False),
}
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def warning(caplog, recipe, gigabytes, **changes):
    settings = resolve_settings(RECIPES / f"qwen2.5-math-{recipe}.yaml", changes, False)
    config = Qwen2Config(
        **dict(zip([*FIELDS.split(), "tie_word_embeddings"], QWEN[settings.model], strict=True))
    )
    gpu = torch.bfloat16, torch.device("cuda")
    with (
        patch.object(memory, "available_memory", lambda _: gigabytes * 1e9),
        patch.object(footprint, "device_memory", lambda _: gigabytes * 1e9),
    ):
        estimate = estimate_memory(config, settings, *gpu, settings.max_new_tokens, settings.lora_rank)
    warn_if_too_large(estimate, settings, gigabytes * 1e9)
    return caplog.text


@pytest.mark.parametrize(
    ("recipe", "gigabytes"), [("1.5b", 80), ("7b-lora", 80), ("1.5b-lora", 24), ("7b-qlora", 24)]
)
def test_each_one_gpu_recipe_fits_its_card_with_room_to_spare(caplog, recipe, gigabytes):
    assert warning(caplog, recipe, 0.8 * gigabytes) == ""


@pytest.mark.parametrize(
    ("recipe", "gigabytes", "changes", "named", "not_named"),
    [
        ("7b-lora", 42, {}, "vllm_devices", "micro_batch_tokens"),
        ("7b-lora", 80, {"lora_rank": 0}, "set lora_rank", "micro_batch_tokens"),
        ("1.5b-lora", 24, {"micro_batch_tokens": 32768}, "lower micro_batch_tokens", "sampling_batch_size"),
        (
            "1.5b-lora",
            24,
            {"engine": "local", "sampling_batch_size": 256},
            "sampling_batch_size",
            "lora_rank",
        ),
    ],
)
def test_the_warning_names_the_settings_that_help(caplog, recipe, gigabytes, changes, named, not_named):
    assert named in warning(caplog, recipe, gigabytes, **changes)
    assert not_named not in caplog.text


@pytest.mark.parametrize("rank", [0, 4])
def test_the_state_is_counted_from_the_real_weights(model_folder, rank):
    settings = TrainSettings(model=str(model_folder), data="d", out="o", lora_rank=rank)
    policy = load_policy(settings, settings.model, settings)
    trained = sum(weight.numel() for weight in policy.trainable().values())
    actual = sum(weight.nbytes for weight in policy.model.parameters()) + 8 * trained
    assert (
        estimate_memory(tiny.model().config, settings, torch.float32, policy.device, 8, rank).state
        == actual + 1e9
    )


def test_the_warning_comes_before_the_weights_are_loaded(model_folder, sums, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_memory", lambda _: 1e9)
    monkeypatch.setattr(setup, "load_policy", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fgrpo.train(model=model_folder, data=sums, out=tmp_path / "run", verifier_workers=0)
    assert "the device has 1.0 GB" in caplog.text
