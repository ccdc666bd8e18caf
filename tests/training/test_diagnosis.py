"""A collapse and an exploited verifier, in real runs of a tiny model and in simulated healthy ones."""

from contextlib import nullcontext

import pytest
import tiny
from digits import success_rate
from false_alarms import alarms

import fgrpo
from fgrpo.analysis.diagnosis import find_collapse
from fgrpo.cli.main import main
from fgrpo.reporting import publish


@pytest.fixture(scope="module")
def sums_model(tmp_path_factory):
    """A model that has nearly learned the sums, and its recipe."""
    folder = tmp_path_factory.mktemp("sums")
    rows = [{"question": f"{a}+{b}=", "answer": a + b} for a in range(10) for b in range(10)]
    job = {
        "data": tiny.write_rows(folder / "sums.jsonl", rows),
        "verifier": "exact_match",
        "max_new_tokens": 8,
    }
    base = tiny.save(folder / "base", tiny.model(initializer_range=0.1))
    return job | {
        "model": fgrpo.train(**job, model=base, out=folder / "sft", steps=0, sft_steps=130, sft_lr=1e-2).model
    }


def test_too_high_a_rate_stops_the_run_and_the_page_says_why(sums_model, tmp_path, capsys):
    flags = [f"--{key}={value}".replace("max_new_", "max-new-") for key, value in sums_model.items()]
    with pytest.raises(SystemExit) as stop:
        main(["train", *flags, "--lr", "1", "--steps", "30", "--out", str(tmp_path)])
    said = " ".join(capsys.readouterr().err.split())
    metrics = fgrpo.load(tmp_path).metrics
    assert (stop.value.code, len(metrics) <= 5) == (1, True)
    assert f"At step 2 the success rate fell from {metrics[0]['success_rate']:.0%}" in said
    assert "too high a learning rate" in said
    assert not {"model", "checkpoints"} & {path.name for path in tmp_path.iterdir()}
    page = (tmp_path / "report.html").read_text()
    assert page.index("Training has collapsed") < page.index("<h2")
    (row,) = fgrpo.report(tmp_path).summary["tables"]["training"]
    assert row["success at start (%)"] == pytest.approx(100 * metrics[0]["success_rate"])


def test_a_collapse_is_seen_although_the_only_good_step_had_hard_problems():
    """The figures are from SmolLM2-135M-Instruct at a rate of 1e-2."""
    good = {"success_rate": 0.28, "truncated": 0, "entropy": 0.17, "length_mean": 10}
    bad = {"success_rate": 0, "truncated": 1, "entropy": 3.3, "length_mean": 24}
    rows = [{"step": step, "rollouts": 32} | row for step, row in enumerate([good, bad, bad, bad], 1)]
    assert find_collapse(rows, {"group_size": 8, "lr": 1e-2}).step == 2


class Breaks:
    def on_step_begin(self, args, state, control, optimizer, **_):
        if state.global_step == 5:
            optimizer.param_groups[0]["lr"] = 2.0


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_run_that_ends_as_it_begins_to_collapse_keeps_the_good_checkpoint(
    interrupted, sums_model, tmp_path
):
    class Interrupts:
        def on_step_end(self, args, state, control, **_):
            if interrupted and state.global_step == 7:
                raise KeyboardInterrupt

    job = sums_model | {"out": tmp_path, "steps": 7, "save_every": 1, "keep_checkpoints": 1}
    with pytest.raises(KeyboardInterrupt) if interrupted else nullcontext():
        fgrpo.train(**job, callbacks=[Breaks, Interrupts])
    assert success_rate(min(tmp_path.glob("checkpoints/step-*"))) > 0.9


def test_the_last_good_checkpoint_outlives_later_ones(sums_model, tmp_path, caplog):
    job = sums_model | {
        "out": tmp_path,
        "steps": 30,
        "save_every": 1,
        "keep_checkpoints": 1,
        "callbacks": Breaks,
    }
    with pytest.raises(fgrpo.FgrpoError, match=r"(?s)At step 7 .* last good checkpoint is \S+step-000005\."):
        fgrpo.train(**job)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000005"]
    assert success_rate(tmp_path / "checkpoints/step-000005") > 0.9
    run = fgrpo.train(**job, resume=True, stop_on_collapse=False)
    assert (len(run.metrics), caplog.text.count("Training has collapsed")) == (30, 1)
    assert "raise max_new_tokens" not in caplog.text
    assert "At step 7" in (run.model / "README.md").read_text()


@pytest.mark.slow
def test_a_leaky_verifier_is_flagged_and_a_sound_one_is_not(sums_model, tmp_path, caplog):
    def leaky(completion, answer):
        return answer[-1] in completion

    job = sums_model | {
        "steps": 40,
        "lr": 3e-3,
        "max_new_tokens": 24,
        "temperature": 2.0,
        "algorithm": "grpo",
    }
    sound = fgrpo.train(**job | {"lr": 3e-4}, out=tmp_path / "sound")
    assert "WARNING" not in caplog.text
    assert not fgrpo.report(sound).summary["runs"]["sound"]["warnings"]
    stops = tiny.model(initializer_range=0.05)
    stops.lm_head.weight.data[tiny.EOS] = 0.1
    stops.model.embed_tokens.weight.data += 0.04
    leaked = fgrpo.train(
        **job | {"model": tiny.save(tmp_path / "stops", stops), "temperature": 1, "verifier": leaky},
        out=tmp_path / "leaky",
    )
    assert "exploiting the verifier" in caplog.text
    assert "use harder problems" not in caplog.text
    report = fgrpo.report(leaked)
    page = report.page.read_text()
    assert page.index("exploiting the verifier") < page.index("<h2")
    assert "that are cut off rose from" in report.text


def test_one_answer_for_every_problem_is_flagged(model_folder, sums, tmp_path, caplog):
    job = {
        "model": model_folder,
        "data": sums,
        "out": tmp_path / "run",
        "max_new_tokens": 1,
        "lr": 1e-2,
        "steps": 16,
    }
    fgrpo.train(**job, verifier=lambda completion: completion == "a")
    assert "one and the same answer" in caplog.text


@pytest.mark.parametrize("prompts", [1, 4, 32])
def test_healthy_runs_raise_no_alarm(prompts):
    assert alarms(prompts, runs=5, steps=100) == {"collapse": 0, "exploit": 0}


def test_the_page_is_written_while_the_run_goes_on(model_folder, sums, tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "_SECONDS_BETWEEN_PAGES", 0)
    pages, live = {}, publish.LiveReport(tmp_path / "run", every=2)

    def read(logs):
        pages[logs["step"]] = live.page.read_text() if live.page.exists() else ""

    job = {"model": model_folder, "data": sums, "out": tmp_path / "run", "max_new_tokens": 1, "holdout": 2}
    fgrpo.train(**job, verifier="exact_match", steps=2, eval_every=2, callbacks=[live, read])
    assert "step 0" in pages[0]
    assert ("step 2, " in pages[1], "step 2, " in pages[2]) == (False, True)
