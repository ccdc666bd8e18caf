"""`load_in_4bit` and `adamw_8bit`, against transformers' and peft's own 4-bit model."""

import math

import pytest
import tiny
import torch
from mock_vllm import COMMAND
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import fgrpo
from fgrpo.model.quantization import keep_differentiable
from fgrpo.storage.files import read_rows


def starts_low(completion):
    return completion[:1] in ("0", "1", "2", "3", "4")


@pytest.fixture(params=["llama"])
def job(request, sums, tmp_path):
    model = tiny.save(tmp_path / "base", tiny.model(request.param))
    return {
        "model": model,
        "data": sums,
        "verifier": starts_low,
        "max_new_tokens": 2,
        "lr": 1e-2,
        "group_size": 4,
    }


def weights(run):
    return torch.cat([w.flatten() for _, w in sorted(load_file(run.model / "model.safetensors").items())])


def in_4_bits(base, adapter=None, share=1):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map={"": "cpu"})
    keep_differentiable(model)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
        for layer in model.modules():
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(share)
    return model


@pytest.mark.parametrize("job", ["llama", "gpt2"], indirect=True)
def test_what_is_saved_evaluated_and_blended_is_what_was_trained(job, other_sums, tmp_path):
    run = fgrpo.train(**job, load_in_4bit=True, lora_rank=2, steps=2, out=tmp_path / "run")
    tokens, tokenizer = torch.tensor([[5, 6, 7, 8]]), tiny.tokenizer()
    trained = in_4_bits(job["model"], run.out / "adapter")
    assert not torch.allclose(trained(tokens).logits, in_4_bits(job["model"])(tokens).logits, atol=1e-2)
    blends = [
        fgrpo.blend(job["model"], run.out / part, weight=0.5, out=tmp_path / part)
        for part in ("adapter", "model")
    ]
    for folder, share in [(run.model, 1), *((blend, 0.5) for blend in blends)]:
        expected = in_4_bits(job["model"], run.out / "adapter", share)(tokens).logits
        torch.testing.assert_close(
            AutoModelForCausalLM.from_pretrained(folder)(tokens).logits, expected, atol=1e-3, rtol=0
        )
    exact = {"data": other_sums, "verifier": "exact_match", "exact": True, "limit": 1}
    for number, (model, flag) in enumerate(
        [(run, False), (run, True), (run.out / "checkpoints/step-000002", False)]
    ):
        fgrpo.evaluate(model=model, **exact, load_in_4bit=flag, out=tmp_path / str(number))
        (row,) = read_rows(tmp_path / str(number) / "problems.jsonl")
        path = [*tokenizer.encode(row["answer"]), tiny.EOS]
        logprob = tiny.naive_logprobs(trained, tokenizer.encode(row["prompt"]), path).sum().item()
        assert math.log(row["success"]) == pytest.approx(logprob, abs=1e-3)


@pytest.mark.slow
def test_a_server_samples_from_the_rounded_base(job, other_sums, tmp_path):
    vllm = {"engine": "vllm", "vllm_command": COMMAND}
    run = fgrpo.train(
        **job, **vllm, load_in_4bit=True, lora_rank=2, steps=2, prompts_per_step=2, out=tmp_path / "run"
    )
    assert max(row["sampler_logprob_gap"] for row in run.metrics) < 1e-4
    assert not list(run.out.glob(".vllm*"))


@pytest.mark.parametrize("how", [{"load_in_4bit": True, "lora_rank": 2}, {"optimizer": "adamw_8bit"}])
def test_a_resumed_run_is_the_unbroken_one(job, how, tmp_path):
    job |= how | {"model": tiny.save(tmp_path / "wide", tiny.model(intermediate_size=256)), "lr": 1e-3}
    whole = fgrpo.train(**job, steps=3, out=tmp_path / "whole")
    fgrpo.train(**job, steps=2, out=tmp_path / "parts")
    assert torch.equal(
        weights(fgrpo.train(**job, steps=3, out=tmp_path / "parts", resume=True)), weights(whole)
    )
    if "optimizer" in how:
        moments = load_file(whole.out / "checkpoints/step-000003/optimizer.safetensors")
        assert moments["model.layers.0.mlp.up_proj.weight/state1"].dtype == torch.uint8
        start, full = (
            weights(fgrpo.train(**job | {"optimizer": "adamw"}, steps=n, out=tmp_path / str(n)))
            for n in (0, 3)
        )
        assert torch.cosine_similarity(weights(whole) - start, full - start, 0) > 0.9


@pytest.mark.parametrize(
    ("changes", "message"), [({"load_in_4bit": True}, "needs lora_rank"), ({"device": "mps"}, "On a Mac")]
)
def test_refusals(job, tmp_path, changes, message):
    with pytest.raises(fgrpo.InputError, match=message):
        fgrpo.train(**job, **changes, out=tmp_path / "run")
