import json
import math
import shutil

import pytest
import tiny
import torch
import yaml
from filelock import FileLock
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import fgrpo
from fgrpo.storage.files import read_rows
from fgrpo.training import setup
from fgrpo.training.curriculum import Mixture


def starts_low(completion):
    return completion[:1] in ("0", "1", "2", "3", "4")


@pytest.fixture
def train(model_folder, sums, tmp_path):
    usual = {"model": model_folder, "data": sums, "verifier": starts_low, "lr": 1e-2, "steps": 3}
    sizes = {"prompts_per_step": 4, "group_size": 6, "max_new_tokens": 5}
    return lambda out="run", **changes: fgrpo.train(**{**usual, **sizes, "out": tmp_path / out, **changes})


def weights(folder):
    return load_file(folder / "model.safetensors")


def untimed(rows):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "cispo"])
def test_learns_and_leaves_a_model_that_loads(train, algorithm):
    run = train(
        algorithm=algorithm, steps=15, updates_per_step=2, holdout=2, eval_samples=32, eval_every=10, lr=3e-3
    )
    assert [row["step"] for row in run.evals] == [0, 10, 15]
    assert run.evals[0]["pass_at_k"]["1"] < 0.4 < 0.7 < run.evals[-1]["pass_at_k"]["1"]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run.model),
        AutoTokenizer.from_pretrained(run.model),
    )
    probs = model(**tokenizer("1+1=", return_tensors="pt")).logits[0, -1].softmax(-1)
    assert probs[tokenizer.convert_tokens_to_ids(list("01234"))].sum() > 0.7


def test_metrics_agree_with_the_logged_rollouts(train):
    run = train(log_groups=4, gamma="1:2,3:0", lr_warmup_steps=2)
    rollouts = read_rows(run.out / "rollouts.jsonl")
    assert [(row["step"], row["gamma"], row["lr"]) for row in run.metrics] == [
        (1, 2, 5e-3),
        (2, 1, 1e-2),
        (3, 0, 1e-2),
    ]
    for row in run.metrics:
        own = [rollout for rollout in rollouts if rollout["step"] == row["step"]]
        rates = [sum(starts_low(r["completion"]) for r in own[i : i + 6]) / 6 for i in range(0, 24, 6)]
        assert row["success_rate"] == pytest.approx(sum(rates) / 4)
        assert row["active_groups"] == sum(0 < rate < 1 for rate in rates) / 4
        assert row["focal_weight"] == pytest.approx(sum((1 - rate) ** row["gamma"] for rate in rates) / 4)
        assert row["truncated"] == pytest.approx(sum(not r["finished"] for r in own) / 24)
        assert 0 < row["entropy"] < math.log(len(tiny.VOCABULARY))


def test_config_records_the_run_and_repeats_it(train, tmp_path):
    run = train(algorithm="dapo", system_prompt="007")
    config = yaml.safe_load((run.out / "config.yaml").read_text())
    assert (config["format_version"], config["objective"]["ratio_max"]) == (2, 1.28)
    assert config["versions"]["torch"] == torch.__version__
    again = fgrpo.train(run.out / "config.yaml", out=tmp_path / "again", verifier=starts_low)
    assert untimed(again.metrics) == untimed(run.metrics)
    assert untimed(train("other", algorithm="dapo", system_prompt="007", seed=1).metrics) != untimed(
        run.metrics
    )


# Six problems at four a step: step 3 ends an epoch, and steps 2 and 4 stop inside one.
@pytest.mark.parametrize(
    ("stop", "more"),
    [(2, {"kl_coef": 0.1}), (3, {}), (4, {"dynamic_sampling": True}), (2, {"lora_rank": 2, "kl_coef": 0.1})],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_run(train, tmp_path, other_sums, stop, more):
    settings = {"steps": 6, "save_every": 1, "keep_checkpoints": 9, "updates_per_step": 2, **more}
    whole = train("whole", eval_data=other_sums, eval_every=2, **settings)
    broken = shutil.copytree(whole.out, tmp_path / "broken")
    for folder in [broken / "model", *sorted((broken / "checkpoints").iterdir())[stop:]]:
        shutil.rmtree(folder)
    (broken / "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in whole.metrics[:stop]) + '{"st'
    )

    resumed = fgrpo.train(out=broken, resume=True, verifier=starts_low)
    assert (untimed(resumed.metrics), resumed.evals) == (untimed(whole.metrics), whole.evals)
    assert read_rows(broken / "rollouts.jsonl") == read_rows(whole.out / "rollouts.jsonl")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), atol=0, rtol=0)


def test_a_finished_run_extends_and_keeps_the_newest_checkpoints(train):
    train(steps=2, save_every=1)
    extended = train(steps=5, save_every=2, resume=True)
    assert untimed(extended.metrics) == untimed(train("whole", steps=5).metrics)
    assert sorted(path.name for path in (extended.out / "checkpoints").iterdir()) == [
        "step-000004",
        "step-000005",
    ]


def test_a_run_is_never_overwritten_or_changed_unasked(train, sums):
    run = train()
    files = {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    with pytest.raises(fgrpo.InputError, match="already holds a run"):
        train()
    with pytest.raises(fgrpo.InputError, match=r"gamma was 0\.5 and is now 1\.0"):
        train(resume=True, gamma=1)
    with pytest.raises(fgrpo.InputError, match="already at step 3"):
        train(resume=True, steps=2)
    with pytest.raises(fgrpo.InputError, match="Pass it again"):
        fgrpo.train(out=run.out, resume=True)
    with FileLock(run.out / ".lock"), pytest.raises(fgrpo.InputError, match="Another process"):
        train(resume=True)
    sums.write_text(sums.read_text().replace("1+1", "1+2"))
    with pytest.raises(fgrpo.InputError, match="have changed"):
        train(resume=True, steps=9)
    assert all(path.read_bytes() == content for path, content in files.items())


def test_changed_held_out_problems_are_noticed(train, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": "7"}])
    train(eval_data=held_out)
    tiny.write_rows(held_out, [{"prompt": "8"}])
    with pytest.raises(fgrpo.InputError, match="have changed"):
        train(eval_data=held_out, resume=True, steps=4)


def test_a_start_that_failed_does_not_block_its_fix(train):
    with pytest.raises(fgrpo.InputError, match="success_threshold"):
        train(verifier=lambda completion: 0.5)
    assert len(train(verifier=lambda completion: 0.5, success_threshold=1).metrics) == 3


def test_a_finished_run_without_checkpoints_is_not_restarted(train):
    run = train(save_every=0)
    with pytest.raises(fgrpo.InputError, match="no checkpoint"):
        train(save_every=0, resume=True, steps=9)
    assert read_rows(run.out / "metrics.jsonl") == run.metrics


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_leaves_an_adapter_and_the_same_model_merged(train, tmp_path, kind):
    base = tiny.save(tmp_path / "base", tiny.model(kind))
    run = train(model=base, lora_rank=2)
    tokens = torch.tensor([[4, 5, 6]])
    adapted = PeftModel.from_pretrained(tiny.model(kind), run.out / "adapter")(tokens).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(run.model)(tokens).logits, adapted, atol=1e-4, rtol=0
    )
    assert not torch.allclose(adapted, tiny.model(kind)(tokens).logits, atol=1e-2)


def test_from_an_existing_adapter_kl_starts_at_zero_and_the_adapter_moves(train):
    first = train("first", lora_rank=2).out / "adapter"
    run = train(model=first, kl_coef=0.1)
    assert run.metrics[0]["kl"] == 0 < run.metrics[-1]["kl"]
    before, after = (
        load_file(folder / "adapter_model.safetensors") for folder in (first, run.out / "adapter")
    )
    assert all(not torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"share_prefix": False}], ids=str)
def test_bfloat16_keeps_float32_master_weights(train, tmp_path, more):
    base = tiny.save(tmp_path / "base", tiny.model().bfloat16())
    run = train(model=base, dtype="bfloat16", lr=1e-6, activation_checkpointing=True, kl_coef=0.1, **more)
    name = "model.layers.0.mlp.up_proj.weight"
    trained = run.model if "lora_rank" in more else run.out / "checkpoints/step-000003"
    before, after = weights(base)[name], weights(trained)[name]
    assert after.dtype == torch.float32
    assert (after != before.float()).float().mean() > 0.9  # steps that bfloat16 would have rounded away


def test_generation_settings_that_transformers_would_not_save_are_kept(train, tmp_path):
    base = tiny.save(tmp_path / "base")
    (base / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.1, "eos_token_id": [0, 2]}')
    saved = json.loads((train(model=base).model / "generation_config.json").read_text())
    assert (saved["top_k"], saved["eos_token_id"]) == (1, [0, 2])


def test_dynamic_sampling_refills_then_gives_up_with_a_warning(train, caplog):
    def on_some_prompts(completion, prompt):
        return prompt.startswith("0") and len(completion) % 2

    (row,) = train("refills", verifier=on_some_prompts, dynamic_sampling=True, steps=1).metrics
    assert row["rollouts"] > 24
    assert row["active_groups"] * row["rollouts"] / 6 >= 4
    assert "dynamic sampling" not in caplog.text
    (row,) = train(
        verifier=lambda completion: 0, dynamic_sampling=True, dynamic_sampling_rounds=3, steps=1
    ).metrics
    assert (row["rollouts"], row["loss"]) == (72, 0)
    assert "found 0 mixed groups of the 4 wanted in 3 rounds" in caplog.text


@pytest.mark.parametrize(
    ("reward", "more", "advice"),
    [
        (1, {}, "harder problems"),
        (0, {"max_new_tokens": 2}, "raise max_new_tokens"),
        (0, {"max_new_tokens": 200, "temperature": 3}, "Check in rollouts.jsonl"),
        (None, {}, "check the verifier"),
    ],
)
def test_an_idle_run_says_why(train, caplog, reward, more, advice):
    rewards = iter([reward or 0])  # a verifier that never gives a verdict would stop the run
    train(verifier=lambda completion: next(rewards, reward), idle_steps=2, **more)
    assert caplog.text.count("No group has been active for 2 steps") == 1
    assert advice in caplog.text


def test_a_run_that_ends_before_idle_steps_still_says_that_it_learned_nothing(train, caplog):
    train(verifier=lambda completion: 0, steps=3)
    assert caplog.text.count("No group has been active") == 1
    assert "active for 3 steps" in caplog.text


def test_a_verifier_that_keeps_failing_stops_the_run(train, caplog):
    with pytest.raises(fgrpo.InputError, match="every rollout of 3 steps: ZeroDivisionError"):
        train(verifier=lambda completion: 1 / 0, steps=9)
    assert caplog.text.count("ZeroDivisionError") == 1


def test_users_hear_that_all_correct_groups_lose_their_length_signal(train, caplog):
    train(verifier=lambda completion: {"reward": 1 - len(completion) / 99, "correct": True}, steps=2)
    assert caplog.text.count("has focal weight 0") == 1


def test_faulty_problems_are_found_at_load(train, tmp_path, caplog):
    rows = [
        ("ok", "1+1=", "2"),
        ("long", "1+" * 200, "2"),
        ("odd", "2+2=", r"\frac{4}{"),
        ("blank", "3+3=", ""),
    ]
    data = tiny.write_rows(
        tmp_path / "faulty.jsonl", [{"id": i, "problem": p, "answer": a} for i, p, a in rows]
    )
    settings = {"data": data, "verifier": "math", "verifier_workers": 0}
    with pytest.raises(fgrpo.InputError, match="problem long has a prompt of 400 tokens"):
        train(**settings)
    assert not (tmp_path / "run").exists()
    run = train(**settings, max_prompt_tokens=100)
    assert {row["problem_id"] for row in read_rows(run.out / "rollouts.jsonl")} == {"ok"}
    assert "(ids odd, blank). The first reason: its answer is missing or unreadable" in caplog.text
    assert "(ids long). The first reason: its prompt is over 100 tokens" in caplog.text


def test_held_out_problems_are_never_trained_on(train, sums):
    sums.write_text(sums.read_text() * 3)
    seen = {"train": set(), "held out": set()}

    def recording(prompts, completions):
        seen["held out" if len(prompts) == 7 else "train"].update(prompts)
        return [0] * len(prompts)

    train(verifier=recording, holdout=2, eval_samples=7)
    assert (len(seen["train"]), len(seen["held out"]), seen["train"] & seen["held out"]) == (4, 2, set())


def test_tensorboard(train, other_sums):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(log_to="tensorboard", eval_data=other_sums)
    events = EventAccumulator(str(run.out / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("train/success_rate")]
    assert logged == [(row["step"], pytest.approx(row["success_rate"])) for row in run.metrics]
    assert [event.step for event in events.Scalars("eval/pass_at_8")] == [0, 3]


def test_a_curriculum_observes_the_groups_and_its_state_survives_a_resume(train, monkeypatch):
    class SkipsAhead(Mixture):
        """Its draws depend on earlier results, through state that only a checkpoint can restore."""

        solved = 0

        def draw(self, count):
            return [
                self._sources["sums"].problems[(int(p.id) + self.solved) % 6] for p in super().draw(count)
            ]

        def observe(self, groups):
            self.solved += sum(group.successes for group in groups)
            versions.append({rollout.policy_version for group in groups for rollout in group.rollouts})

        def state_dict(self):
            return {**super().state_dict(), "solved": self.solved}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.solved = state["solved"]

    shuffled, versions = train("shuffled", steps=4), []
    monkeypatch.setattr(setup, "Mixture", SkipsAhead)
    whole = train("whole", steps=4)
    train(steps=2)
    assert untimed(train(steps=4, resume=True).metrics) == untimed(whole.metrics) != untimed(shuffled.metrics)
    assert versions == [{0}, {1}, {2}, {3}] * 2


def test_a_verifier_without_verdicts_stops_the_run(model_folder, sums, tmp_path):
    job = {"model": model_folder, "data": sums, "max_new_tokens": 2, "verifier": lambda completion: None}
    for steps in (1, 50):
        with pytest.raises(fgrpo.InputError, match="returned None for every rollout"):
            fgrpo.train(**job, steps=steps, out=tmp_path / str(steps))
        assert len(read_rows(tmp_path / f"{steps}/metrics.jsonl")) < 3
