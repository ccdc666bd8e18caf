"""TRL's real rollout loop scores the groups. hosts/test_trl_training.py trains with it."""

import asyncio
import inspect
import multiprocessing
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from datasets import Dataset
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup, TrainingSequence

from fgrpo import InputError
from fgrpo.integrations.trl import VerifierReward
from fgrpo.integrations.trl_async import AsyncFGRPOConfig, AsyncFGRPOTrainer

REPLIES = ["2", "13", "4", "5"]


def right(completions, **_):
    return [float(reply[0]["content"] == "2") for reply in completions]


def brief(completions, **_):
    return [0.3 / len(reply[0]["content"]) for reply in completions]


def scored(rewards, plain=False, version=1, ends=(tiny.EOS,) * 4, **settings):
    config = (AsyncGRPOConfig if plain else AsyncFGRPOConfig)("unused", **tiny.TRL, **settings)
    kind = AsyncRolloutLoop if plain else AsyncFGRPOTrainer.loop_cls
    config, rewards = pickle.loads(pickle.dumps((config, rewards)))  # as for the rollout process
    channels = dict.fromkeys(list(inspect.signature(AsyncRolloutLoop).parameters)[6:13], SimpleNamespace())
    data = Dataset.from_dict({"prompt": ["1+1="]})
    loop = kind(config, "model", data, rewards, tiny.tokenizer(), [tiny.EOS], **channels)
    group = RolloutGroup(
        prompts=[[{"role": "user", "content": "1+1="}]] * 4,
        reward_kwargs={"answer": ["2"] * 4},
        completions=[[{"role": "assistant", "content": text}] for text in REPLIES],
        completions_ids=[[5, end] for end in ends],
        completions_sequences=[
            [TrainingSequence([3, 5, 0], [0, 1, 1], [0, -n, -0.5], [[]] * 3, [{}] * 3, n)] for n in range(4)
        ],
        tool_call_counts=[0] * 4,
        tool_failure_counts=[0] * 4,
        model_version=version,
        group_id=0,
        row_index=0,
        env_rewards=[None] * 4,
        rollout_rewards=[None] * 4,
    )
    samples = asyncio.run(loop._score_group(group))
    loop._loop.close()
    return np.array([sample.advantage for sample in samples]), loop._rates


def test_trls_advantages_are_weighted():
    host, _ = scored([brief, right], plain=True)
    ours, rates = scored([brief, right], focal_gamma=2, focal_reward="right")
    rewards = np.array([1.3, 0.15, 0.3, 0.3])
    assert host == pytest.approx((rewards - rewards.mean()) / rewards.std(), abs=1e-3)
    assert ours == pytest.approx(host * 0.75**2)
    assert rates["focal/success_rate"] == [0.25, 1]
    assert (scored([brief, right], focal_gamma=0)[0] == host).all()
    with pytest.raises(InputError, match="among 'brief', 'right'"):
        scored([brief, right])


def test_rules_and_schedules():
    assert scored([right], focal_advantage="maxrl")[0] == pytest.approx([3, -1, -1, -1], rel=1e-4)
    assert scored([right], focal_advantage=f"{__file__}:own_rule")[0] == pytest.approx(
        [-0.25, -0.75, -1.25, -1.75]
    )
    _, rates = scored([right], version=3, weight_sync_steps=2, focal_gamma_schedule="0:0,10:1")
    assert rates["focal/gamma"] == [0.5, 1]
    # MaxRL's (reward - 1/4) / (1/4), times (1 - 1/4)^4.
    wanted = np.array([3, -1, -1, -1]) * 0.75**4
    assert scored([right], focal_advantage="recommended")[0] == pytest.approx(wanted, rel=1e-4)


def own_rule(logprobs, lengths):
    return logprobs / lengths


@pytest.mark.slow
def test_our_verifiers_work_in_the_rollout_process():
    reward = VerifierReward("math", verifier_workers=0)
    assert scored([reward], focal_gamma=1)[1]["focal/weight"] == [0.75, 1]
    assert scored([reward], ends=[5, 0, 0, 0])[1]["focal/success_rate"] == [0, 1]  # it was cut off
    with multiprocessing.get_context("spawn").Pool(1) as daemon:
        assert daemon.apply(VerifierReward("math"), (["q"] * 2, ["2", "3"]), {"answer": ["2"] * 2}) == [1, 0]


def test_the_trainer_runs_our_loop_and_refuses_what_trl_cannot_express():
    # TRL starts whatever class this attribute names. A rename there would silently train plain GRPO.
    assert AsyncGRPOTrainer.loop_cls is AsyncRolloutLoop
    assert "loop_cls" in inspect.getsource(AsyncGRPOTrainer.__init__)
    assert AsyncFGRPOTrainer.loop_cls is not AsyncRolloutLoop
    with pytest.raises(InputError, match="AsyncFGRPOConfig"):
        AsyncFGRPOTrainer("model", right, AsyncGRPOConfig("unused", **tiny.TRL))
    for rule in ("w_reinforce", "smoothed", "simko"):
        with pytest.raises(InputError, match=f"cannot be {rule}"):
            AsyncFGRPOConfig("unused", **tiny.TRL, focal_advantage=rule)
