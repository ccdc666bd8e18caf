"""The replacement forward passes, which tiny models would otherwise never use."""

import pytest
import tiny
import torch

import fgrpo
from fgrpo.model import kernels, matmul
from fgrpo.model.attention import PromptGroup
from fgrpo.model.logprobs import sequence_logprobs, token_logprobs
from fgrpo.model.policy import Policy
from fgrpo.rollout.local import LocalSampler
from fgrpo.storage.folders import read_config

onednn = pytest.mark.skipif(not matmul.has_onednn(torch.float32), reason="this CPU lacks oneDNN's kernels")
BACKENDS = ["default", pytest.param("onednn", marks=onednn)]
GROUP = PromptGroup([5, 6, 7, 6], [[8, 9, 3], [8, 4]])


@pytest.fixture(autouse=True)
def _every_layer_is_large(monkeypatch):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "_BLOCK", 20)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", [*tiny.SHARING, "gemma2"])
def test_gradients_added_in_place_are_autograds(kind, tied, recompute, backend):
    changes = {"tie_word_embeddings": tied, "pad_token_id": 5}
    policy, model = tiny.policy(kind, **changes), tiny.model(kind, **changes)
    policy.matmul_backend = backend
    for weight in (*policy.model.parameters(), *model.parameters()):
        if weight.ndim == 1:  # norms start at one and biases at zero, which would hide a mistake
            weight.data += torch.linspace(-0.5, 0.5, len(weight))
    batches = [GROUP, PromptGroup([9, 9], [[5, 6, 7, 0]])]
    for branches in batches:
        with kernels.training_kernels(policy):
            assert "forward" in vars(policy.head)
            with policy.activation_checkpointing(recompute):
                loss = token_logprobs(policy, [branches]).logprobs.sum()
            loss.backward()
        for completion in branches.completions:
            tiny.naive_logprobs(model, branches.prompt, completion).sum().backward()
    torch.testing.assert_close(tiny.gradient(policy.model), tiny.gradient(model), atol=2e-4, rtol=1e-3)
    assert "forward" not in vars(policy.head)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
def test_the_sampler_follows_the_weights_as_they_change(kind):
    policy, model = tiny.policy(kind), tiny.model(kind)
    sampler = LocalSampler(policy, 8)
    for _ in range(2):
        for _, _, group, _ in sampler.generate([tiny.request([5, 6], range(4), (0,))]):
            assert torch.is_grad_enabled()
            assert "forward" not in vars(policy.head)
            expected = [tiny.naive_logprobs(model, [5, 6], c.tokens).sum().item() for c in group]
            assert [sum(c.logprobs) for c in group] == pytest.approx(expected, abs=1e-3)
        for weight in (*policy.model.parameters(), *model.parameters()):
            weight.data.mul_(1.3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_layers_pass_the_gradient_on_and_get_none(backend):
    policy, model = tiny.policy(), tiny.model()
    policy.matmul_backend = backend
    for made in (policy.model, model):
        for name, weight in made.named_parameters():
            weight.requires_grad = "layers.0.mlp.up_proj" in name
    with kernels.training_kernels(policy):
        token_logprobs(policy, [GROUP]).logprobs.sum().backward()
    for completion in GROUP.completions:
        tiny.naive_logprobs(model, GROUP.prompt, completion).sum().backward()
    torch.testing.assert_close(tiny.gradient(policy.model), tiny.gradient(model), atol=2e-4, rtol=1e-3)
    assert sum(weight.grad is not None for weight in policy.model.parameters()) == 1


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_bfloat16_is_as_close_to_float32_as_autocast_is(kind):
    policy, cast, exact = (
        Policy(tiny.model(kind), tiny.tokenizer(), torch.bfloat16),
        *map(tiny.model, [kind] * 2),
    )
    with kernels.training_kernels(policy):
        token_logprobs(policy, [GROUP]).logprobs.sum().backward()
    for completion in GROUP.completions:
        tiny.naive_logprobs(exact, GROUP.prompt, completion).sum().backward()
        with torch.autocast("cpu", torch.bfloat16):
            loss = tiny.naive_logprobs(cast, GROUP.prompt, completion).sum()
        loss.backward()
    ours, theirs = ((tiny.gradient(made) - tiny.gradient(exact)).norm() for made in (policy.model, cast))
    assert 0 < ours < 1.5 * theirs
    (group,) = tiny.sample(LocalSampler(policy, 4), [tiny.request([5, 6], range(4), (0,))])
    scored = sequence_logprobs(policy, [PromptGroup([5, 6], [rollout.tokens for rollout in group])], None)
    assert [sum(rollout.logprobs) for rollout in group] == pytest.approx(scored, abs=0.15)


@onednn
@pytest.mark.parametrize(("began", "resumed"), [("onednn", "onednn"), ("default", "default")])
@pytest.mark.slow
def test_a_resumed_run_keeps_its_backend_on_another_processor(
    tmp_path, monkeypatch, model_folder, sums, began, resumed
):
    out, settings = tmp_path / "run", {"model": model_folder, "data": sums, "max_new_tokens": 3}
    monkeypatch.setattr(matmul, "_is_amd", lambda: began == "onednn")
    fgrpo.train(out=out, steps=1, **settings)
    monkeypatch.setattr(matmul, "_is_amd", lambda: began != "onednn")
    used, choose = set(), matmul.linear_function
    monkeypatch.setattr(matmul, "linear_function", lambda name, dtype: used.add(name) or choose(name, dtype))
    fgrpo.train(out=out, steps=2, resume=True)
    assert used == {resumed} == {read_config(out)["matmul_backend_used"]}
