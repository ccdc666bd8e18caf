"""The replacement forward passes of linear layers, which tiny models would otherwise never use."""

import pytest
import tiny
import torch

from fgrpo.model import linears
from fgrpo.model.logprobs import token_logprobs
from fgrpo.model.packing import PromptGroup
from fgrpo.rollout.local import LocalSampler


@pytest.fixture(autouse=True)
def _every_layer_is_large(monkeypatch):
    monkeypatch.setattr(linears, "MIN_WEIGHTS", 1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", [*tiny.SHARING, "gemma2"])
def test_gradients_added_in_place_are_autograds(kind, tied, recompute):
    changes = {"tie_word_embeddings": tied, "pad_token_id": 5}
    policy, model = tiny.policy(kind, **changes), tiny.model(kind, **changes)
    batches = [PromptGroup([5, 6, 7, 6], [[8, 9, 3], [8, 4]]), PromptGroup([9, 9], [[5, 6, 7, 0]])]
    for branches in batches:
        with linears.accumulate_in_place(policy):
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
    if not linears.prepacked_forwards(policy, 4):
        pytest.skip("this CPU has no oneDNN kernels")
    sampler = LocalSampler(policy, 8)
    for _ in range(2):
        for _, _, group, _ in sampler.generate([tiny.request([5, 6], range(4), (0,))]):
            assert torch.is_grad_enabled()
            assert "forward" not in vars(policy.head)
            expected = [tiny.naive_logprobs(model, [5, 6], c.tokens).sum().item() for c in group]
            assert [sum(c.logprobs) for c in group] == pytest.approx(expected, abs=1e-3)
        for weight in (*policy.model.parameters(), *model.parameters()):
            weight.data.mul_(1.3)
