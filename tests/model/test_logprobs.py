import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from fgrpo.model import logprobs
from fgrpo.model.attention import Pack, PromptGroup
from fgrpo.model.logprobs import micro_batches, token_logprobs


def branches(shapes, seed=0):
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(len(tiny.VOCABULARY)) for _ in range(count)]

    return [PromptGroup(tokens(prompt), [tokens(n) for n in completions]) for prompt, completions in shapes]


# Completions of one token, shorter than their prompt, and far longer.
BATCH = branches([(9, [1, 3, 8, 40]), (1, [2, 5]), (30, [4, 1, 12]), (17, [6])])
BATCH[0].completions.append(BATCH[0].completions[2])  # and one that was sampled twice
TWO_TOKENS = st.lists(st.integers(5, 6), min_size=1, max_size=10)
SHAPES = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 30), min_size=1, max_size=4)),
    min_size=1,
    max_size=4,
)


def naive(model, batch, temperature=1.0):
    return torch.cat([tiny.naive_logprobs(model, p, c, temperature) for p, cs in batch for c in cs])


def assert_same_as_naive(policy, model):
    expected, found = naive(model, BATCH, 0.7), token_logprobs(policy, BATCH, 0.7).logprobs
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(1))
    for values in (expected, found):
        (values * weights).mean().backward()
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    torch.testing.assert_close(tiny.gradient(policy.model), tiny.gradient(model), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("kind", tiny.SHARING)
def test_both_paths_give_the_models_own_logprobs_and_gradients(kind, share, recompute):
    policy = tiny.policy(kind, share)
    assert policy.shares_prefix == share
    with policy.activation_checkpointing(recompute):
        assert_same_as_naive(policy, tiny.model(kind))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 16}),
        ("gemma2", {}),
        ("granite", {"logits_scaling": 4.0}),
        ("bloom", {}),
        ("mamba", {}),
    ],
)
def test_other_architectures_take_the_plain_path_by_themselves(kind, changes):
    policy = tiny.policy(kind, **changes)
    assert not policy.shares_prefix
    assert_same_as_naive(policy, tiny.model(kind, **changes))


def test_a_window_that_no_rollout_fills_does_not_stop_sharing():
    assert tiny.policy("mistral", longest=64, sliding_window=64).shares_prefix


@pytest.fixture(scope="module")
def llama():
    return tiny.policy(), tiny.model()


@given(SHAPES, st.integers(1, 120))
@torch.no_grad()
def test_any_shapes_in_any_budget(llama, shapes, budget):
    policy, model = llama
    batch = branches(shapes)
    parts = list(micro_batches(policy, batch, budget))
    found = torch.cat([token_logprobs(policy, part.batch).logprobs for part in parts])
    torch.testing.assert_close(found, naive(model, batch), atol=5e-5, rtol=0)
    completions = [c for _, cs in batch for c in cs]
    for part in parts:
        assert [c for _, cs in part.batch for c in cs] == completions[part.rollouts]
        assert part.tokens <= budget or len(completions[part.rollouts]) == 1


@pytest.mark.parametrize("share", [True, False])
def test_logits_in_chunks(monkeypatch, share):
    monkeypatch.setattr(logprobs, "MAX_LOGITS_PER_CHUNK", 7 * len(tiny.VOCABULARY))
    policy, rows = tiny.policy(share=share), []
    policy.head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    assert_same_as_naive(policy, tiny.model())
    assert max(rows) == 7


def test_entropy(llama):
    policy, model = llama
    logits = torch.cat([tiny.naive_distributions(model, p, c) for p, cs in BATCH for c in cs])
    expected = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(
        token_logprobs(policy, BATCH, entropy=True).entropy, expected, atol=5e-5, rtol=0
    )


def test_a_prompt_is_computed_once_and_nothing_is_padded():
    policy, fed = tiny.policy(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: fed.append(ids[0].numel()))
    ((prompt, completions),) = branches([(50, [3, 10, 1])])
    token_logprobs(policy, [PromptGroup(prompt, completions * 2)])
    assert fed == [50 + 2 + 9 + 0]


@given(st.lists(st.tuples(TWO_TOKENS, st.lists(TWO_TOKENS, min_size=1, max_size=5)), min_size=1, max_size=3))
@torch.no_grad()
def test_shared_beginnings_are_computed_once_and_change_nothing(llama, pairs):
    (policy, model), batch = llama, [PromptGroup(*pair) for pair in pairs]
    rows = [[*prompt, *c[:-1]] for prompt, completions in batch for c in completions]
    assert len(Pack(batch, policy.device).tokens) == len(
        {(*row[: n + 1],) for row in rows for n in range(len(row))}
    )
    torch.testing.assert_close(token_logprobs(policy, batch).logprobs, naive(model, batch), atol=5e-5, rtol=0)


def kept_for_backward(policy, batch, recompute):
    sizes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t)
    with hooks, policy.activation_checkpointing(recompute):
        return token_logprobs(policy, batch).logprobs, sizes


@pytest.mark.slow
def test_8k_completions_use_the_fused_kernel_and_nothing_quadratic():
    changes = {"max_position_embeddings": 9000, "num_attention_heads": 2, "num_key_value_heads": 1}
    policy, model = tiny.policy(longest=9000, **changes), tiny.model(**changes)
    batch = branches([(300, [8192, 20])])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        _, stored = kept_for_backward(policy, batch, recompute=False)
        found, recomputed = kept_for_backward(policy, batch, recompute=True)
        found.mean().backward()
    assert max(stored) < 8192 * 100
    assert sum(recomputed) < sum(stored) / 3
    expected = naive(model, batch)
    expected.mean().backward()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(tiny.gradient(policy.model), tiny.gradient(model), atol=1e-4, rtol=1e-3)


def test_a_large_vocabulary_keeps_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(logprobs, "MAX_LOGITS_PER_CHUNK", 20 * 150_000)
    policy = tiny.policy(vocab_size=150_000, max_position_embeddings=512)
    short, long = (sum(kept_for_backward(policy, branches([(5, [n])]), False)[1]) for n in (40, 400))
    assert long < 10 * short
    assert long < 400 * 150_000 / 50


def test_short_completions_do_not_each_keep_a_copy_of_a_long_prompt():
    policy, model = (make(max_position_embeddings=2000) for make in (tiny.policy, tiny.model))
    batch = branches([(1000, [20] * 64)])
    found = token_logprobs(policy, batch).logprobs
    (block,) = (block for block in Pack(batch, policy.device)._blocks if block.mask is not None)
    assert block.keys.numel() < 3 * (1000 + 64 * 20)
    torch.testing.assert_close(
        found[-40:],
        naive(model, [PromptGroup(batch[0].prompt, batch[0].completions[-2:])]),
        atol=2e-4,
        rtol=0,
    )
