"""What a script or a notebook passes in place of files, and what an evaluation takes from a run."""

import logging

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback

import fgrpo
from fgrpo.cli.main import main
from fgrpo.data.files import object_rows

ROWS = [
    {"question": f"{a}+{b}=", "answer": f"So #### {a + b}", "letter": "0123"[a], "key": [b]}
    for a in range(3)
    for b in (0, 1)
]
SIZES = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "lr": 1e-2}
FEW = {"samples": 4, "max_new_tokens": 6}


def has_letter(completion, letter):
    return letter in completion


def weights(run):
    return torch.cat([weight.flatten() for weight in load_file(run.model / "model.safetensors").values()])


@pytest.fixture
def train(model_folder, tmp_path):
    usual = {"model": model_folder, "data": ROWS, "verifier": has_letter, **SIZES}
    return lambda out="run", **changes: fgrpo.train(**{**usual, "out": tmp_path / out, **changes})


@pytest.mark.parametrize("kind", [list, pd.DataFrame, Dataset.from_list])
def test_data_in_memory_trains_as_its_file_does(train, tmp_path, kind):
    from_file = train("file", data=tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    assert torch.equal(weights(train(data=kind(ROWS))), weights(from_file))


def test_a_data_frame_keeps_the_spelling_of_its_numbers():
    frame = pd.DataFrame({"a": [1, None], "b": np.float32([3.1, 2]), "c": [np.array([1]), None]})
    assert repr([row for _, row in object_rows(frame)]) == repr(
        [{"a": 1, "b": 3.1, "c": [1]}, {"a": None, "b": 2.0, "c": None}]
    )


def test_a_loaded_model_is_trained_in_place_and_still_generates(train, tmp_path):
    model = tiny.model().train()
    loaded = {"model": model, "tokenizer": tiny.tokenizer()}
    run = train(**loaded)
    assert torch.equal(weights(run), weights(train("from-folder")))
    assert torch.equal(model.lm_head.weight, load_file(run.model / "model.safetensors")["lm_head.weight"])
    for name, source in [("loaded", loaded), ("stored", {"model": run.model})]:
        fgrpo.evaluate(data=ROWS, verifier=has_letter, out=tmp_path / name, **source, **FEW)
    assert fgrpo.load(tmp_path / "loaded").samples == fgrpo.load(tmp_path / "stored").samples
    assert model.training
    assert model.generate(torch.tensor([[3, 4]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    assert len(train(**loaded, resume=True, steps=3).metrics) == 3
    with pytest.raises(fgrpo.InputError, match="Pass it again"):
        fgrpo.train(out=run.out, resume=True, steps=4)


def test_a_peft_model_keeps_its_adapter(train):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    run, tokens = train(model=model, tokenizer=tiny.tokenizer()), torch.tensor([[3, 4, 5]])
    merged = type(tiny.model()).from_pretrained(run.model)
    assert torch.allclose(model(tokens).logits, merged(tokens).logits, atol=1e-4)
    assert not torch.allclose(model(tokens).logits, tiny.model()(tokens).logits, atol=1e-4)
    with model.disable_adapter():
        assert torch.allclose(model(tokens).logits, tiny.model()(tokens).logits, atol=1e-6)


class StopAtTwo(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


@pytest.mark.parametrize("stop", [StopAtTwo(), lambda logs: logs["step"] == 2])
def test_a_callback_logs_or_stops_and_the_run_resumes(train, stop):
    logs, longer = [], {"steps": 4, "holdout": 2, "eval_samples": 2}
    run = train(callbacks=[logs.append, stop], **longer)
    assert [(row["step"], "eval_pass_at_1" in row) for row in logs] == [
        (0, True),
        (1, False),
        (2, False),
        (2, True),
    ]
    assert torch.equal(weights(train(resume=True, **longer)), weights(train("whole", **longer)))
    assert len(run.metrics) == 2


def test_a_callback_stops_an_evaluation(model_folder, tmp_path):
    given = {"model": model_folder, "data": ROWS, "out": tmp_path / "eval", "sampling_batch_size": 4, **FEW}
    counts = [
        fgrpo.evaluate(**given, callbacks=c)["benchmarks"]["data"]["problems"] for c in (lambda _: True, ())
    ]
    assert counts[0] < counts[1] == 6


def test_score_report_and_load(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    frame = pd.DataFrame({"prompt": ["a", "b"], "word": ["x", "y"], "completions": [["x", "?"], ["?", "?"]]})
    summary = fgrpo.score(
        frame, verifier=lambda completion, word: completion == word, out=tmp_path / "scored"
    )
    assert summary["benchmarks"]["generations"]["pass_at_k"] == {"1": 0.25, "2": 0.5}
    assert "None" not in caplog.text
    results = fgrpo.load(tmp_path / "scored")
    assert (results.kind, results.summary, len(results.samples)) == ("evaluation", summary, 4)
    assert "25.0" in fgrpo.report(results).page.read_text()


@pytest.mark.slow
def test_a_sweep_takes_objects(tmp_path):
    summary = fgrpo.sweep(
        **{
            "model": tiny.model(),
            "tokenizer": tiny.tokenizer(),
            "data": ROWS,
            "out": tmp_path / "study",
            **SIZES,
        },
        **{
            "holdout": 2,
            "seeds": [0],
            "workers": 1,
            "verifier": lambda completion, letter: letter in completion,
        },
        arms={"plain": {"gamma": 0}, "short": {"rewards": [lambda completion: -len(completion)]}},
    )
    assert list(summary["arms"]) == ["base", "plain", "short"]
    assert "reward/<lambda>" in fgrpo.load(tmp_path / "study/runs/short/seed-0").metrics[0]


def test_a_runs_held_out_problems_can_be_graded_again(train, tmp_path):
    def reward(completion, letter, key, answer):
        return letter in completion and key in ([0], [1]) and answer.startswith("So ####")

    run = train(verifier=reward, holdout=4, prompt_template="{letter}:{prompt}")
    held_out, stored = run.out / "heldout" / "latest", fgrpo.load(run)
    assert {row["letter"] for row in stored.problems} <= set("012")
    fgrpo.score(
        held_out / "samples.jsonl", data=held_out / "problems.jsonl", verifier=reward, out=tmp_path / "again"
    )
    verdicts = [row["correct"] for row in fgrpo.load(tmp_path / "again").samples]
    assert verdicts == [row["correct"] for row in stored.samples]
    assert any(verdicts)
    fgrpo.evaluate(model=run, data=held_out / "problems.jsonl", verifier=reward, out=tmp_path / "eval", **FEW)
    assert [row["messages"] for row in fgrpo.load(tmp_path / "eval").problems] == [
        row["messages"] for row in stored.problems
    ]


def test_an_evaluation_inherits_from_its_run_and_follows_an_edited_reward(train, sums, tmp_path, capsys):
    (tmp_path / "wanted.py").write_text("LETTER = '1'\n")
    (tmp_path / "reward.py").write_text(
        "from wanted import LETTER\ndef f(completion):\n    return LETTER in completion\n"
    )
    own = {"verifier": f"{tmp_path}/reward.py:f", "system_prompt": "say", "prompt_template": "{prompt}?"}
    run = train(data=sums, steps=0, **own)

    def evaluate(out, *flags):
        main(
            [
                "eval",
                *map(
                    str, ["--model", run.out, "--data", sums, "--out", tmp_path / out, "--max-new-tokens", 6]
                ),
                *flags,
            ]
        )
        return fgrpo.load(tmp_path / out), capsys.readouterr().err

    results, said = evaluate("eval")
    assert own.items() <= results.config.items()
    assert f"Inherited from {run.out}" in said
    assert evaluate("plain", "--no-inherit", "--verifier-workers", "0")[0].config["system_prompt"] is None
    assert evaluate("plain")[0].config["system_prompt"] is None
    before = [row["completion"] for row in results.samples]
    (tmp_path / "wanted.py").write_text("LETTER = 'ab'[0]\n")
    results, said = evaluate("eval")
    assert "graded again" in said
    assert [(row["completion"], row["correct"]) for row in results.samples] == [(c, "a" in c) for c in before]


def test_trls_output_folder_is_its_newest_checkpoint(sums, tmp_path):
    (tmp_path / "trl" / "checkpoint-9").mkdir(parents=True)
    tiny.save(tmp_path / "trl" / "checkpoint-2", tiny.model(num_hidden_layers=1))
    newest = tiny.save(tmp_path / "trl" / "checkpoint-10")
    for name, model in [("a", tmp_path / "trl"), ("b", newest)]:
        fgrpo.evaluate(model=model, data=sums, out=tmp_path / name, verifier_workers=0, **FEW)
    assert fgrpo.load(tmp_path / "a").samples == fgrpo.load(tmp_path / "b").samples
