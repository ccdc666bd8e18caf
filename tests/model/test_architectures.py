"""What particular architectures need: LongRoPE, experts, other modalities, and masks without cuDNN."""

import json

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import fgrpo
from fgrpo.model.attention import PromptGroup
from fgrpo.model.loading import load_policy
from fgrpo.model.logprobs import token_logprobs
from fgrpo.model.saving import save_for_serving
from fgrpo.model.settings import PolicySettings, RuntimeSettings
from fgrpo.rollout.local import LocalSampler
from fgrpo.training import run as run_module

TRAIN = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3, "lr": 1e-2}


def alternating(completions):
    return [index % 2 for index in range(len(completions))]


def longrope(short):
    factors = {"short_factor": short, "long_factor": [4.0, 5.0, 6.0, 7.0], "factor": 16.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_longrope_does_not_depend_on_the_batch(kind, share):
    short, long = PromptGroup([3, 4, 5], [[6, 7, 8]]), PromptGroup([9] * 20, [[3, 4]])
    policy = tiny.policy(kind, share, longest=40, **longrope([1.0] * 4))
    always_long = tiny.model(kind, **longrope([4.0, 5.0, 6.0, 7.0]))
    expected = tiny.naive_logprobs(always_long, short.prompt, short.completions[0])
    for batch in ([short], [short, long]):
        torch.testing.assert_close(token_logprobs(policy, batch).logprobs[:3], expected)
    for rollout in tiny.sample(LocalSampler(policy, 20), [tiny.request(short.prompt, range(8), (0,))])[0]:
        expected = tiny.naive_logprobs(always_long, short.prompt, rollout.tokens)
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    within = tiny.policy(kind, share, longest=16, **longrope([1.0] * 4))
    expected = tiny.naive_logprobs(
        tiny.model(kind, **longrope([1.0] * 4)), short.prompt, short.completions[0]
    )
    torch.testing.assert_close(token_logprobs(within, [short]).logprobs, expected)


@pytest.mark.parametrize("targets", [[], ["q_proj"]])
def test_frozen_experts_are_stored_in_the_compute_precision(tmp_path, sums, monkeypatch, targets):
    found = {}
    monkeypatch.setattr(
        run_module, "_save_model", lambda setup, _: found.update(setup.policy.model.named_parameters())
    )
    base = tiny.save(tmp_path / "moe", tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2))
    lora = {"lora_rank": 2, "lora_targets": targets, "dtype": "bfloat16", "verifier": alternating}
    fgrpo.train(model=base, data=sums, out=tmp_path / "run", **TRAIN, **lora)
    frozen = {name: weight.dtype for name, weight in found.items() if not weight.requires_grad}
    assert any("experts" in name for name in frozen)
    assert set(frozen.values()) == {torch.bfloat16}


def multimodal(kind, folder):
    text = {
        "vocab_size": len(tiny.VOCABULARY),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
    }
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": tiny.EOS}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    more = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    tiny.save(folder, AutoModelForImageTextToText.from_config(config))
    (folder / "preprocessor_config.json").write_text('{"size": 28}')
    return folder


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
@pytest.mark.slow
def test_a_multimodal_model_is_saved_whole(tmp_path, sums, kind, lora_rank):
    base = multimodal(kind, tmp_path / "base")
    settings = TRAIN | {
        "model": base,
        "data": sums,
        "verifier": alternating,
        "lora_rank": lora_rank,
        "weight_decay": 0,
    }
    fgrpo.train(**settings, out=tmp_path / "run")
    run = fgrpo.train(**settings | {"steps": 2}, out=tmp_path / "run", resume=True)
    unbroken = fgrpo.train(**settings | {"steps": 2}, out=tmp_path / "unbroken")

    before, after, again = (load_file(f / "model.safetensors") for f in (base, run.model, unbroken.model))
    assert set(after) == set(before)
    torch.testing.assert_close(after, again)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert not any("visual" in name or "vision" in name for name in changed)
    assert (run.model / "preprocessor_config.json").read_text() == '{"size": 28}'
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (base, run.model))
    assert (new["model_type"], new["architectures"]) == (old["model_type"], old["architectures"])

    tokens = torch.tensor([[3, 4, 5]])
    expected = (
        load_policy(RuntimeSettings(), str(run.out / "checkpoints" / "step-000002")).model(tokens).logits
    )
    for auto in (AutoModelForCausalLM, AutoModelForImageTextToText):
        torch.testing.assert_close(auto.from_pretrained(run.model)(tokens).logits, expected)
        if lora_rank:
            adapted = PeftModel.from_pretrained(auto.from_pretrained(base), run.out / "adapter")
            torch.testing.assert_close(adapted(tokens).logits, expected)


def test_weights_for_a_server_are_small_and_stay_tied(tmp_path):
    base = str(tiny.save(tmp_path / "base", tiny.model(tie_word_embeddings=True)))
    policy = load_policy(RuntimeSettings(dtype="bfloat16"), base, PolicySettings(model=base))
    save_for_serving(policy, tmp_path / "sent", torch.bfloat16)
    stored, sent = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "sent"))
    torch.testing.assert_close(sent, {name: weight.bfloat16() for name, weight in stored.items()})
    assert policy.model.dtype == torch.float32


@pytest.mark.parametrize("share", [True, False])
def test_cudnn_attention_is_off_in_every_pass_and_restored_afterwards(monkeypatch, share):
    policy, seen, attend = tiny.policy(share=share), [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr("fgrpo.model.attention.scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    tiny.sample(LocalSampler(policy, 3), [tiny.request([3], [0], (0,)), tiny.request([3, 4, 5], [0], (1,))])
    with policy.activation_checkpointing(True):
        loss = token_logprobs(policy, [PromptGroup([3] * 9, [[4, 5], [6, 7]])]).logprobs.sum()
    forward = len(seen)
    loss.backward()
    assert len(seen) > forward > 0
    assert not any(seen)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_decoding_without_a_cache_is_announced(caplog):
    LocalSampler(tiny.policy(share=False), 3)
    assert not caplog.text
    LocalSampler(tiny.policy("rwkv"), 3)
    assert "decodes without one, which is far slower" in caplog.text
