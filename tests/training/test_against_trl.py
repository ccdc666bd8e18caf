"""Our update beside a real step of TRL's trainer, on the rollouts that TRL sampled."""

import pytest
import tiny
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from fgrpo.data.problem import Problem
from fgrpo.model import kernels
from fgrpo.model.conversation import Prompt
from fgrpo.model.logprobs import token_logprobs
from fgrpo.rollout.collector import Group
from fgrpo.training.settings import TrainSettings
from fgrpo.training.setup import create_learner
from fgrpo.verifiers.verdict import Verdict

REWARDS = {"1+1=": [1, 0, 0, 0], "1+12=": [0, 0, 0, 0], "7=": [1, 1, 1, 1], "1+1+345=": [1, 0, 1, 1]}
LIMIT = 20


def as_groups(tokenizer, prompts, completion_ids, rewards):
    for start in range(0, len(prompts), 4):
        prompt = Prompt("", tokenizer.encode(prompts[start]))
        completions = [tiny.rollout(True, ids) for ids in completion_ids[start : start + 4]]
        verdicts = [Verdict.binary(bool(value)) for value in rewards[prompts[start]]]
        yield Group(Problem("0", "", None), prompt, completions, verdicts)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    ("loss_type", "ours"),
    [
        ("dapo", {}),
        ("cispo", {"algorithm": "cispo", "updates_per_step": 1, "overlong_buffer": 0}),
        ("grpo", {"aggregation": "sequence_mean"}),
        ("dr_grpo", {"aggregation": "constant"}),
    ],
)
def test_the_gradient_is_trls_with_flat_groups_skipped(tmp_path, monkeypatch, loss_type, ours, share):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 1)
    tokenizer, groups, gradients = tiny.tokenizer(), [], []

    def reward(prompts, completion_ids, **_):
        groups.extend(as_groups(tokenizer, prompts, completion_ids, REWARDS))
        return [verdict.reward for group in groups for verdict in group.verdicts]

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(tiny.gradient(model))

    shape = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    shared = {"temperature": 0.8, "max_grad_norm": 1e9}
    config = GRPOConfig(
        tmp_path, **tiny.TRL, **shape, **shared, loss_type=loss_type, max_completion_length=LIMIT
    )
    data = Dataset.from_dict({"prompt": list(REWARDS)})
    GRPOTrainer(tiny.model(), reward, config, data, processing_class=tokenizer, callbacks=[Spy()]).train()

    policy = tiny.policy(share=share)
    settings = TrainSettings(model="m", data="d", out="o", gamma=0, micro_batch_tokens=50, **shared, **ours)
    learner = create_learner(policy, settings, LIMIT)
    learner.optimizer.adamw.register_step_pre_hook(lambda *_: gradients.append(tiny.gradient(policy.model)))
    learner.update(tiny.scored(groups, settings, LIMIT), 1)

    theirs, found = gradients
    assert len({len(c.tokens) for group in groups for c in group.rollouts}) > 3
    # Both active groups have a standard deviation of 0.5, to which TRL adds 1e-4 and we add 1e-6.
    assert (found * 0.500001 / 0.5001 - theirs).norm() < 2e-5 * theirs.norm()


def test_gspo_has_the_gradient_of_trls_sequence_level_ratio(tmp_path):
    """A second pass over one batch is off-policy, so some sequences are clipped and some are not."""
    tokenizer, groups, gradients, weights = tiny.tokenizer(), [], [], []
    rewards = {"1+1=": [1, 0, 0, 0], "1+12=": [0, 1, 0, 0], "7=": [1, 1, 1, 0], "1+1+345=": [1, 0, 1, 1]}

    def reward(prompts, completion_ids, **_):
        groups.extend(as_groups(tokenizer, prompts, completion_ids, rewards))
        return [verdict.reward for group in groups for verdict in group.verdicts]

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(tiny.gradient(model))
            weights.append({name: weight.detach().clone() for name, weight in model.named_parameters()})

    options = {"num_generations": 4, "per_device_train_batch_size": 16, "num_iterations": 2, "max_steps": 2}
    options |= {
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    }
    config = GRPOConfig(
        tmp_path, **tiny.TRL | options, max_completion_length=LIMIT, learning_rate=3e-6, max_grad_norm=1e9
    )
    data = Dataset.from_dict({"prompt": list(rewards)})
    GRPOTrainer(tiny.model(), reward, config, data, processing_class=tokenizer, callbacks=[Spy()]).train()

    def ours(gamma):
        policy, found = tiny.policy(), []
        settings = TrainSettings(
            model="m", data="d", out="o", algorithm="gspo", gamma=gamma, updates_per_step=1, max_grad_norm=1e9
        )
        learner = create_learner(policy, settings, LIMIT)

        def move_on(mini_batches):
            for part in mini_batches[0]:
                part.old_logprobs = token_logprobs(policy, part.batch).logprobs.detach()
            policy.model.load_state_dict(weights[1])

        learner._add_old_and_reference_logprobs = move_on
        learner.optimizer.adamw.register_step_pre_hook(lambda *_: found.append(tiny.gradient(policy.model)))
        return learner.update(tiny.scored(groups, settings, LIMIT), 1), found[0]

    metrics, found = ours(0)
    assert 0.05 < metrics["clip_share"] < 0.95
    assert (found * 0.500001 / 0.5001 - gradients[1]).norm() < 1e-4 * gradients[1].norm()
    groups = [group for group in groups if group.successes == 1]
    assert torch.allclose(ours(1)[1], 0.75 * ours(0)[1], atol=1e-6)
