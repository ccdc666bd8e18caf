"""Our update beside a real step of TRL's trainer, on the rollouts that TRL sampled."""

import pytest
import tiny
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from fgrpo.data.problem import Problem
from fgrpo.model import linears
from fgrpo.model.conversation import Prompt
from fgrpo.rollout.collector import Group
from fgrpo.training.settings import TrainSettings
from fgrpo.training.setup import create_learner
from fgrpo.verifiers.verdict import Verdict

REWARDS = {"1+1=": [1, 0, 0, 0], "1+12=": [0, 0, 0, 0], "7=": [1, 1, 1, 1], "1+1+345=": [1, 0, 1, 1]}
LIMIT = 20


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    ("loss_type", "ours"),
    [
        ("dapo", {}),
        ("cispo", {"algorithm": "cispo"}),
        ("grpo", {"aggregation": "sequence_mean"}),
        ("dr_grpo", {"aggregation": "constant"}),
    ],
)
def test_the_gradient_is_trls_with_flat_groups_skipped(tmp_path, monkeypatch, loss_type, ours, share):
    monkeypatch.setattr(linears, "MIN_WEIGHTS", 1)
    tokenizer, groups, gradients = tiny.tokenizer(), [], []

    def reward(prompts, completion_ids, **_):
        for start in range(0, len(prompts), 4):
            prompt = Prompt("", tokenizer.encode(prompts[start]))
            completions = [tiny.rollout(True, ids) for ids in completion_ids[start : start + 4]]
            verdicts = [Verdict.binary(bool(value)) for value in REWARDS[prompts[start]]]
            groups.append(Group(Problem("0", "", None), prompt, completions, verdicts))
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
    learner.optimizer.register_step_pre_hook(lambda *_: gradients.append(tiny.gradient(policy.model)))
    learner.update(tiny.scored(groups, settings, LIMIT), 1)

    theirs, found = gradients
    assert len({len(c.tokens) for group in groups for c in group.rollouts}) > 3
    # Both active groups have a standard deviation of 0.5, to which TRL adds 1e-4 and we add 1e-6.
    assert (found * 0.500001 / 0.5001 - theirs).norm() < 2e-5 * theirs.norm()
