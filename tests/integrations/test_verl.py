"""Against the real verl, in the environment that `make test-hosts` makes for it."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from isolation import isolated, only_loopback

import fgrpo
from fgrpo.integrations.verl_export.export import export_to_verl
from fgrpo.objective.loss import loss_weights, policy_loss
from fgrpo.objective.terms import LossInputs
from fgrpo.training.recipe import resolve_settings

pytestmark = pytest.mark.verl
ROOT = Path(__file__).parents[2]
LLM_RECIPES = [
    path
    for path in sorted(ROOT.glob("recipes/**/*.yaml"))
    # verl imports vLLM to validate a LoRA config, and its test environment has none.
    # The export refuses the calculator's tools.
    if not any(word in path.name for word in ("maze", "lora", "calculator")) and path.parent.name != "studies"
]
# Shuffled groups of unlike size, as verl's balancing and filters leave them.
UIDS = list("abcabcabcaad")
REWARDS = [1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 1, 1]
RATES = {"a": 2 / 5, "b": 2 / 3, "c": 0, "d": 1}
TEMPLATE = """{% for m in messages %}{{ m['content'] + "\\n" }}{% endfor %}{# it's $x \\" #}\n<think>\\"""


def verl_advantages(rewards, estimator="fgrpo", masked="", **settings):
    """Nothing here imports our plug-in: verl has to find it."""
    from omegaconf import OmegaConf
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import compute_advantage

    mask = torch.tensor([[uid not in masked] * 2 + [0] for uid in UIDS])
    scores = torch.tensor([[0.0, reward, 0] for reward in rewards])
    data = DataProto.from_dict(
        {"token_level_rewards": scores, "response_mask": mask}, {"uid": np.array(UIDS, object)}
    )
    scaled = settings.get("norm_adv_by_std_in_grpo", True)
    result = compute_advantage(
        data, estimator, norm_adv_by_std_in_grpo=scaled, config=OmegaConf.create(settings)
    )
    return result.batch["advantages"]


def expected(rewards, gamma, **settings):
    weights = torch.tensor([(1 - RATES[uid]) ** gamma for uid in UIDS])
    return verl_advantages(rewards, "grpo", **settings) * weights[:, None]


@pytest.mark.parametrize("scaled", [True, False])
def test_it_is_verls_advantage_times_the_weight(scaled, caplog):
    settings = {"norm_adv_by_std_in_grpo": scaled}
    torch.testing.assert_close(
        verl_advantages(REWARDS, focal_gamma=2, **settings), expected(REWARDS, 2, **settings)
    )
    torch.testing.assert_close(verl_advantages(REWARDS, **settings), expected(REWARDS, 0.5, **settings))
    assert "focal/success_rate:0.4167" in caplog.text


def test_other_rewards_need_a_threshold_unless_gamma_is_0():
    shaped = [reward * 0.7 + 0.01 * n for n, reward in enumerate(REWARDS)]
    assert verl_advantages(shaped, focal_gamma=0).equal(verl_advantages(shaped, "grpo"))
    torch.testing.assert_close(verl_advantages(shaped, focal_threshold=0.7), expected(shaped, 0.5))
    with pytest.raises(fgrpo.InputError, match=r"\+algorithm.focal_threshold"):
        verl_advantages(shaped)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"focal_advantage": "maxrl"}, lambda r, mu: (r - mu) / (mu + 1e-6)),
        ({"focal_advantage": "w_reinforce", "focal_gamma": 1}, lambda r, mu: (1.1 * r - 1) * (1 - mu)),
        (
            {"focal_advantage": "pass_at_k", "focal_advantage_kwargs": {"pass_k": 1}},
            lambda r, mu: (r - mu) / ((mu * (1 - mu)) ** 0.5 + 1e-6),
        ),
    ],
)
def test_a_rule_replaces_verls_advantages(settings, formula):
    values = torch.tensor([formula(reward, RATES[uid]) for reward, uid in zip(REWARDS, UIDS, strict=True)])
    torch.testing.assert_close(
        verl_advantages(REWARDS, **settings), values[:, None] * torch.tensor([1, 1, 0])
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"focal_advantage": "smoothed"}, "smoothed: that rule reads logprobs"),
        ({"focal_advantage": "simko"}, "cannot be simko"),
        ({"focal_gamma_schedule": "0:1,9:0"}, "cannot follow focal_gamma_schedule"),
    ],
)
def test_what_verl_cannot_express_is_refused(settings, message):
    with pytest.raises(fgrpo.InputError, match=message):
        verl_advantages(REWARDS, **settings)


def test_the_recommended_setting_is_our_trainers_when_named_and_when_exported(tmp_path, problems):
    _, config = composed(tmp_path, model="a/b", data=problems, algorithm="recommended", max_prompt_tokens=9)
    rows = [n for n, uid in enumerate(UIDS) if uid == "a"]
    ours = tiny.recommended_advantages(torch.tensor([[float(REWARDS[n]) for n in rows]]))
    for settings in ({"focal_advantage": "recommended"}, config.algorithm):
        assert verl_advantages(REWARDS, **settings)[rows, 0].tolist() == pytest.approx(ours, abs=1e-5)


def test_verls_padding_is_no_third_reward():
    signed = [2 * reward - 1 for reward in REWARDS[:-1]] + [0]
    torch.testing.assert_close(verl_advantages(signed, masked="d"), expected(signed, 0.5, masked="d"))


def test_a_ray_actor_finds_the_estimator_and_the_verifier(monkeypatch):
    if not only_loopback():
        test = f"{__file__}::test_a_ray_actor_finds_the_estimator_and_the_verifier"
        assert subprocess.run(isolated([sys.executable, "-m", "pytest", "-m", "verl", test])).returncode == 0
        return
    import ray

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")

    @ray.remote
    class Actor:
        def work(self):
            from verl.utils.import_utils import load_extern_object

            found = verl_advantages(REWARDS, focal_gamma=1)
            score = load_extern_object("pkg://fgrpo.integrations.verl", "compute_score")
            return found, score("math", r"\boxed{\sqrt{4}}", "2")["acc"], "fgrpo.training" in sys.modules

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    try:
        found, right, our_trainer = ray.get(Actor.remote().work.remote(), timeout=180)
    finally:
        ray.shutdown()
    torch.testing.assert_close(found, expected(REWARDS, 1))
    assert (right, our_trainer) == (1, False)


def test_the_verifier_serves_verls_threads():
    from fgrpo.integrations.verl import compute_score

    replies = [r"\boxed{\frac{1}{2}}", r"\boxed{3}", "The answer is 0.5."] * 3
    with ThreadPoolExecutor(4) as threads:
        scores = threads.map(lambda reply: compute_score("any", reply, "1/2", {})["score"], replies)
    assert list(scores) == [1, 0, 1] * 3


def test_a_failure_scores_as_the_worst_reward(tmp_path):
    from fgrpo.integrations.verl import compute_score

    (tmp_path / "sign.py").write_text("def sign(completion):\n    return 2 * int(completion) - 1")
    settings = {"verifier": f"{tmp_path}/sign.py:sign", "verifier_workers": 0}
    assert [compute_score("any", reply, "", **settings)["score"] for reply in "10?"] == [1, -1, -1]


@pytest.fixture
def problems(tmp_path):
    return tiny.write_rows(
        tmp_path / "p.jsonl", [{"problem": f"{n}+1=", "answer": n + 1} for n in range(300)]
    )


def composed(folder, recipe=None, **values):
    """Run the script as far as Python, and give its arguments to verl's own config and checks."""
    import hydra
    from omegaconf import OmegaConf
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    settings = resolve_settings(
        recipe, {"out": folder / "Ann's export", "verifier_workers": 0, **values}, False
    )
    script = export_to_verl(settings)
    (python := folder / "python3").write_text('#!/bin/sh\n[ $# = 2 ] || printf "%s\\0" "$@"')
    python.chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "NNODES": "2"}
    words = subprocess.run(
        [script], env=environment, capture_output=True, text=True, check=True
    ).stdout.split("\0")
    assert words[:2] == ["-m", "verl.trainer.main_ppo"]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", words[2:-1])
    validate_config(config, need_reference_policy(config), need_critic(config))
    OmegaConf.resolve(config)
    return settings, config


@pytest.mark.parametrize("recipe", LLM_RECIPES, ids=lambda path: path.stem)
def test_each_recipe_composes(tmp_path, problems, recipe):
    settings, config = composed(tmp_path, recipe, data=problems, eval_data=None, max_prompt_tokens=1024)
    assert (config.algorithm.adv_estimator, config.algorithm.focal_gamma) == ("fgrpo", settings.gamma)
    assert config.actor_rollout_ref.model.path == settings.model
    assert config.actor_rollout_ref.rollout.n == settings.group_size
    assert config.actor_rollout_ref.actor.optim.lr == settings.lr
    assert (
        config.data.train_batch_size // config.actor_rollout_ref.actor.ppo_mini_batch_size
        == settings.updates_per_step
    )
    assert Path(config.data.train_files).is_file()


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "cispo", "gspo"])
def test_verls_loss_under_the_export_is_ours(tmp_path, problems, algorithm, aggregation):
    from verl.trainer.ppo.core_algos import get_policy_loss_fn
    from verl.utils.config import omega_conf_to_dataclass

    values = {
        "algorithm": algorithm,
        "aggregation": aggregation,
        "max_new_tokens": 50,
        "max_prompt_tokens": 9,
    }
    settings, config = composed(tmp_path, model="a/b", data=problems, **values)
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    actor.global_batch_info["loss_scale_factor"] = actor.loss_scale_factor  # as verl's own step does
    torch.manual_seed(0)
    old, lengths, advantages = -torch.rand(6, 30), torch.tensor([30, 3, 9, 30, 1, 17]), torch.randn(6, 1)
    new = (old + 1.5 * torch.randn(6, 30)).requires_grad_()  # ratios past the dual clip at 3 and the cap at 6
    mask = torch.arange(30) < lengths[:, None]
    loss = get_policy_loss_fn(actor.policy_loss.loss_mode)
    theirs, _ = loss(old, new, advantages.expand(6, 30), mask, actor.loss_agg_mode, actor)
    shares = loss_weights(lengths, aggregation, 50).repeat_interleave(lengths)
    index = torch.arange(6).repeat_interleave(lengths)
    tokens = LossInputs(new[mask], old[mask], advantages.expand(6, 30)[mask], shares, rollout_index=index)
    ours = policy_loss(tokens, settings).value
    torch.testing.assert_close(torch.autograd.grad(theirs, new), torch.autograd.grad(ours, new))


def test_verl_reads_the_data_and_rewards_it_as_we_would(tmp_path, problems, model_folder):
    from verl import DataProto
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.utils.dataset.rl_dataset import RLHFDataset

    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    values = {
        "chat_template": template,
        "system_prompt": "say",
        "thinking": False,
        "holdout": 10,
        "kl_coef": 0.1,
    }
    values |= {"dynamic_sampling": True, "max_new_tokens": 6, "overlong_buffer": 2, "log_to": "wandb"}
    _, config = composed(tmp_path, model=model_folder, data=problems, **values)
    assert config.actor_rollout_ref.model.custom_chat_template == TEMPLATE
    tokenizer = tiny.tokenizer(chat_template=TEMPLATE)
    dataset = RLHFDataset(config.data.train_files, tokenizer, config.data)
    row = dataset[20]
    assert len(dataset) == 290
    assert [message["role"] for message in row["raw_prompt"]] == ["system", "user"]
    gold = row["reward_model"]["ground_truth"]

    async def reward(text, ending):
        response = torch.tensor([tokenizer.encode(text) + ending])
        tensors = {
            "prompts": torch.tensor([[5]]),
            "responses": response,
            "attention_mask": torch.ones(1, 1 + response.shape[1], dtype=int),
        }
        data = DataProto.from_dict(
            tensors, {key: [row[key]] for key in ("data_source", "reward_model", "extra_info")}
        )
        return float((await load_reward_manager(config, tokenizer).run_single(data))["reward_score"])

    cases = [(gold, [tiny.EOS]), ("999", [tiny.EOS]), (gold.rjust(4), [tiny.EOS]), (gold.rjust(6), [])]
    found = [asyncio.run(reward(*case)) for case in cases]
    assert found == [1, 0, 0.5, -1]  # the last was cut off, so its number does not count
    assert config.algorithm.focal_reward == "acc"


def test_a_base_model_is_graded_up_to_its_end_of_turn(tmp_path, problems, model_folder):
    """This is for verl's own agent loop, which stops only at the EOS token."""
    from verl import DataProto
    from verl.trainer.ppo.reward import load_reward_manager

    (template := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}<bos>{% endfor %}")
    _, config = composed(
        tmp_path, model=model_folder, data=problems, chat_template=template, max_new_tokens=4
    )
    tokenizer = tiny.tokenizer()  # without the template, as verl loads it

    async def reward(text, turns=2):
        response = torch.tensor([tokenizer.encode(text)])
        mask = torch.ones(1, 1 + response.shape[1], dtype=int)
        data = DataProto.from_dict(
            {"prompts": torch.tensor([[5]]), "responses": response, "attention_mask": mask},
            {"data_source": ["sums"], "reward_model": [{"ground_truth": "12"}], "__num_turns__": [turns]},
        )
        return (await load_reward_manager(config, tokenizer).run_single(data))["reward_score"]

    texts = ["12<bos>3", "3<bos>12", "3<bos> <eos>", "  12", " 12<bos>"]
    assert [asyncio.run(reward(text)) for text in texts] == [1, 0, 0, 0, 1]
    assert asyncio.run(reward("12<bos>3", turns=4)) == 0  # with tools, all turns are one completion


def test_the_verifiers_decision_needs_the_queue():
    with pytest.raises(fgrpo.InputError, match="needs verl's default trainer"):
        verl_advantages(REWARDS, focal_reward="acc")


def test_a_rule_of_correctness_finds_each_rows_verdict_in_the_queue(monkeypatch):
    """A format bonus of 1 gives a wrong rollout the reward of a correct one."""
    import transfer_queue

    from fgrpo.integrations.verl import compute_advantage

    rollouts = [(1, 1.0, 2), (0, 1.0, 3), (1, 2.0, 3), (0, 0.0, 1), (1, 1.0, 4), (0, 1.0, 4)]
    correct, rewards, lengths = (torch.tensor(column) for column in zip(*rollouts, strict=True))
    mask = (torch.arange(4) < lengths[:, None]).long()
    scores = rewards[:, None] * (torch.arange(4) == lengths[:, None] - 1)
    order = [5, 1, 3, 0, 4, 2]
    extra = [{"reward_extra_info": {"acc": int(correct[row])}} for row in order]
    fields = {"rm_scores": scores[order], "response_mask": mask[order], "extra_fields": extra}
    tags = {f"a_{row}_0": {"global_steps": 1} for row in order}
    monkeypatch.setattr(transfer_queue, "get_client", lambda: None)
    monkeypatch.setattr(transfer_queue, "kv_list", lambda _: {"train": tags})
    monkeypatch.setattr(transfer_queue, "kv_batch_get", lambda *_, **__: fields)
    config = {"focal_advantage": "maxrl", "focal_reward": "acc"}
    found, _ = compute_advantage(scores, mask, np.array(["a"] * 6, object), config)
    # MaxRL gives 1 and -1, and the bonus is centred on each side. The last two rows are alike.
    assert found[:, 0].tolist() == pytest.approx([2 / 3, -2 / 3, 5 / 3, -5 / 3, 0, 0], abs=1e-4)


def test_the_script_names_what_is_wrong_before_it_starts_verl(tmp_path, problems):
    values = {"out": tmp_path / "out", "model": "a/b", "data": problems, "verifier_workers": 0}
    script = export_to_verl(resolve_settings(None, values, False))
    (tmp_path / "trl.py").touch()  # like TRL 1.20, it has no value head
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "VERL_USE_EXTERNAL_PLUGINS": "none",
    }
    done = subprocess.run(isolated([script]), env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (2, "")
    for advice in (
        "Uninstall trl",
        "verl[vllm]",
        "verl[fsdp]",
        "VERL_USE_EXTERNAL_PLUGINS",
        "was not started",
    ):
        assert advice in done.stderr
