"""What needs no verl. tests/integrations/test_verl.py gives exports to the real one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from pyarrow import parquet

from fgrpo.cli.main import main
from fgrpo.errors import InputError
from fgrpo.integrations.verl_export.export import export_to_verl
from fgrpo.integrations.verl_export.overrides import EXPORTED
from fgrpo.tasks.sources import load_problems
from fgrpo.training.recipe import resolve_settings
from fgrpo.training.settings import TrainSettings

PAPER = Path(__file__).parents[2] / "recipes" / "paper"


@pytest.fixture
def export(tmp_path, sums):
    tiny.tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(tmp_path / "chat")

    def run(flags):
        """`flags` may instead be lines of a recipe."""
        flags, line = ("", flags) if ": " in flags else (flags, "")
        usual = {
            "--model": str(tmp_path / "chat"),
            "--max-prompt-tokens": "99",
            "--prompts-per-step": "4",
            "--data": str(sums),
        }
        defaults = [word for flag, value in usual.items() if flag not in flags for word in (flag, value)]
        recipe = str(tmp_path / "recipe.yaml")
        Path(recipe).write_text(f"extends: {PAPER / 'qwen2.5-7b-cispo.yaml'}\n{line}")
        main(["export", recipe, "--to", "verl", "--out", str(tmp_path / "out"), *defaults, *flags.split()])
        return tmp_path / "out"

    return run


def test_the_files(export, sums):
    out = export("--holdout 2")
    train, held = (parquet.read_table(out / name).to_pylist() for name in ("train.parquet", "val.parquet"))
    assert (len(train), len(held)) == (4, 2)
    golds = {problem.prompt: problem.answer for problem in load_problems(str(sums)).problems}
    for row in train + held:
        question, request = row["prompt"][0]["content"].split("\n")
        assert row["reward_model"]["ground_truth"] == golds.pop(question)
        assert "\\boxed{}" in request
        assert json.loads(row["extra_info"]["fgrpo_problem"])["verifier"] == "math"
    words = (out / "run.sh").read_text().split()
    actor = [
        f"actor_rollout_ref.actor.{end}"
        for end in ("clip_ratio_low=1.0", "clip_ratio_high=5.0", "ppo_mini_batch_size=1")
    ]
    assert {"algorithm.adv_estimator=fgrpo", "+algorithm.focal_gamma=1.0", *actor} <= set(words)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gamma 0:1,9:0", "cannot follow a schedule"),
        ("mask_truncated: true", "mask_truncated: verl has no such setting"),
        ("optimizer: adamw_8bit", "optimizer: verl has no such setting"),
        ("load_in_4bit: true\nlora_rank: 2", "load_in_4bit: verl has no such setting"),
        ("dynamic_sampling_rounds: 3", "dynamic_sampling_rounds: verl has no"),
        ("--updates-per-step 3", "must divide"),
        ("--model maze:small", "only in `fgrpo train`"),
        ("--lora-rank 2 --lora-targets ${x}", "a reference to another setting"),
        ("device: cpu\nchat: false", "always applies a chat template"),
        ("--prompts-per-step 8", "a whole batch"),
        ("--max-prompt-tokens 5", "a prompt over 5 tokens"),
        ("--model MODEL", "has none. Set chat_template"),
    ],
)
def test_refusals_leave_nothing(export, tmp_path, model_folder, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        export(flags.replace("MODEL", str(model_folder)))
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("algorithm", ["fgrpo", "recommended"])
def test_shaping_rewards_leave_correctness_to_the_verifier(algorithm, export, tmp_path):
    (tmp_path / "r.py").write_text("def short(completion):\n    return -len(completion)")
    assert "focal_reward" not in (export("") / "run.sh").read_text()
    script = (export(f"--algorithm {algorithm} --rewards {tmp_path}/r.py:short=0.25") / "run.sh").read_text()
    assert "+algorithm.focal_reward=acc" in script
    assert f'reward_kwargs.rewards=["{tmp_path}/r.py:short=0.25"]' in script


def test_without_verl_the_script_says_how_to_install_it(export, tmp_path):
    (tmp_path / "verl.py").write_text("raise ImportError('broken')")
    environment = tiny.environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        [export("") / "run.sh"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Cannot import verl (ImportError: broken). Install verl[verl-core]" in done.stderr


def test_a_recipe_with_tools_is_refused(tmp_path):
    settings = resolve_settings(PAPER.parent / "calculator.yaml", {"out": tmp_path / "out"}, False)
    with pytest.raises(InputError, match="tools: verl needs its own"):
        export_to_verl(settings)


def test_it_will_not_change_what_verl_would_resume(export, capsys):
    (export("") / "checkpoints").mkdir()
    with pytest.raises(SystemExit, match="2"):
        export("--lr 1")
    assert "would resume" in capsys.readouterr().err


def test_help_lists_only_what_export_accepts(export, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main(["export", "--help"])
    text = capsys.readouterr().out
    listed = {name for name in TrainSettings.model_fields if f"--{name.replace('_', '-')}" in text.split()}
    assert listed == EXPORTED
    assert [
        word for word in ("smoothed", "float32", "STEP:VALUE", "maze:small", "--no-chat ") if word in text
    ] == []
    with pytest.raises(SystemExit, match="2"):
        export("--device cpu")
    assert (export("sft_steps: 0\ndevice: cpu\ndtype: bfloat16") / "run.sh").exists()


def test_the_lists_name_real_settings():
    assert set(TrainSettings.model_fields) >= EXPORTED


def test_the_papers_nine_pairs_and_their_gammas():
    recipes = [resolve_settings(path, {}, False) for path in PAPER.glob("*b-*.yaml")]
    gammas = {(recipe.model.split("/")[1], recipe.plain_algorithm): recipe.gamma for recipe in recipes}
    assert len(gammas) == 9
    assert {(r.updates_per_step, r.dynamic_sampling, r.overlong_buffer) for r in recipes} == {(4, False, 0)}
    assert {pair for pair, gamma in gammas.items() if gamma != 0.5} == {
        ("Qwen2.5-7B", "cispo"),
        ("Llama-3.2-3B-Instruct", "dapo"),
    }
    assert {recipe.max_new_tokens for recipe in recipes if "Qwen3" in recipe.model} == {4096}


def test_a_numbers_spelling_reaches_verl(export, tmp_path):
    golds = ["3.10", "0.12345678901234567890", "1e400", "[1.50, 2]"]
    (tmp_path / "n.jsonl").write_text("".join(f'{{"question": "{g}?", "answer": {g}}}\n' for g in golds))
    rows = parquet.read_table(export(f"--data {tmp_path / 'n.jsonl'}") / "train.parquet").to_pylist()
    stored = [json.loads(row["extra_info"]["fgrpo_problem"], parse_float=str) for row in rows]
    assert [p["raw_answer"] or p["answer"] for p in stored] == [*golds[:3], ["1.50", 2]]


def test_more_tokens_than_the_models_context_are_refused(export, tmp_path, capsys):
    tiny.model().config.save_pretrained(tmp_path / "chat")
    with pytest.raises(SystemExit):
        export("--max-new-tokens 158")
    assert "max_model_len of 257, but the model's context is 256" in " ".join(capsys.readouterr().err.split())
    assert "max_model_len=256" in (export("--max-new-tokens 157") / "run.sh").read_text()


def test_a_batch_must_divide_among_the_gpus(export, tmp_path, capsys):
    with pytest.raises(SystemExit):
        export("--group-size 6 --nnodes 2 --gpus-per-node 2")
    assert "does not divide among 4 GPUs" in " ".join(capsys.readouterr().err.split())
    script = export("--group-size 6") / "run.sh"
    assert "does not divide among 8 GPUs" in " ".join(capsys.readouterr().err.split())

    (tmp_path / "python3").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "python3").chmod(0o755)

    def launch(*overrides, **sizes):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **sizes}
        return subprocess.run([script, *overrides], env=environment, capture_output=True, text=True)

    assert (launch().returncode, launch().stdout) == (2, "")
    assert "trainer.nnodes=1 trainer.n_gpus_per_node=3" in launch(GPUS_PER_NODE="3").stdout
    assert launch("trainer.n_gpus_per_node=2").returncode == 0
