"""Against real models and services' own clients. `make test-all` runs these."""

import os
import subprocess
import sys

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fgrpo.policy.packing import Branches
from fgrpo.policy.paths import choose_path
from fgrpo.policy.prompts import Renderer
from fgrpo.policy.scoring import score
from fgrpo.policy.settings import PolicySettings, PromptSettings
from fgrpo.policy.storage import load_policy
from fgrpo.sampling.local import LocalSampler, Request

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@torch.no_grad()
def test_a_hub_model_shares_prefixes_and_keeps_its_own_logprobs(name):
    policy = load_policy(PolicySettings(model=name, device="cpu"), name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert choose_path(policy, 200) is None
    render = Renderer(policy.tokenizer, PromptSettings())
    prompts = [
        render(text).tokens for text in ("What is 17 * 6?", "Name a colour, then say why you chose it.")
    ]
    groups = LocalSampler(policy, 16, 0.8).sample([Request(prompt, 3, (0,)) for prompt in prompts])
    batch = [
        Branches(prompt, [c.tokens for c in group]) for prompt, group in zip(prompts, groups, strict=True)
    ]
    expected = [tiny.naive_logprobs(model, prompt, c, 0.8) for prompt, cs in batch for c in cs]
    torch.testing.assert_close(score(policy, batch, 0.8).logprobs, torch.cat(expected), atol=1e-3, rtol=0)
    sampled = [completion.logprob for group in groups for completion in group]
    assert sampled == pytest.approx([row.sum().item() for row in expected], abs=1e-2)


def train_with(tracker, tmp_path, environment):
    flags = f"--model maze:small --data maze:5 --steps 3 --eval-limit 2 --log-to {tracker} --out run".split()
    options = {
        "cwd": tmp_path,
        "env": os.environ | environment,
        "capture_output": True,
        "text": True,
        "check": True,
    }
    done = subprocess.run([sys.executable, "-m", "fgrpo", "train", *flags], **options)
    assert len(done.stdout.splitlines()) == 4  # the table and the model's folder, and no chatter
    return options


def test_wandb_offline(tmp_path):
    train_with("wandb", tmp_path, {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"train/success_rate") >= 3
    assert b"eval/pass_at_256" in record.read_bytes()


def test_trackio(tmp_path):
    environment = {
        "TRACKIO_DIR": str(tmp_path / "trackio"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    options = train_with("trackio", tmp_path, environment)
    code = (
        "from trackio.sqlite_storage import SQLiteStorage as s;"
        "print([row['step'] for row in s.get_logs('fgrpo', 'run') if 'train/success_rate' in row])"
    )
    assert subprocess.run([sys.executable, "-c", code], **options).stdout.strip() == "[1, 2, 3]"
