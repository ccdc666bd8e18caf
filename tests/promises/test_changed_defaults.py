"""Work stored before `extract_gold` existed keeps the gold answers and held-out split that it began with."""

import json
import re
from pathlib import Path

import pytest
import tiny

import fgrpo
from fgrpo.cli.main import main
from fgrpo.storage.files import read_rows


def as_first_release(folder):
    """Its configs have no `extract_gold`, and no split in a generated `eval_data`."""
    for config in Path(folder).rglob("config.yaml"):
        config.write_text(
            re.sub(r"extract_gold: .*\n|(?<=maze:5)@train(?=\nholdout)", "", config.read_text())
        )


@pytest.fixture
def job(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(Path("a.jsonl"), [{"prompt": f"{n}=", "answer": "so #### 4"} for n in range(3)])
    Path("v.py").write_text("def four(completion, answer):\n    return answer == '4'")
    return {"model": str(model_folder), "data": "a.jsonl", "verifier": "v.py:four", "max_new_tokens": 2}


def test_a_run_keeps_the_extracted_gold(job):
    assert fgrpo.train(**job, steps=1, out="new").metrics[0]["success_rate"] == 0
    fgrpo.train(**job, steps=1, out="old", extract_gold=True)
    as_first_release("old")
    assert fgrpo.train("old/config.yaml", out="repeat").metrics[0]["success_rate"] == 1
    for steps in (2, 3):
        assert fgrpo.train(**job, steps=steps, out="old", resume=True).metrics[-1]["success_rate"] == 1


def test_an_evaluation_keeps_the_extracted_gold(job):
    fgrpo.evaluate(**job, samples=1, out="old", extract_gold=True)
    as_first_release("old")
    with pytest.raises(fgrpo.InputError, match="extract_gold was True"):
        fgrpo.evaluate(**job, samples=2, out="old", extract_gold=False)
    for samples in (2, 3):
        assert fgrpo.evaluate(**job, samples=samples, out="old")["benchmarks"]["a"]["pass_at_k"]["1"] == 1


def test_a_studys_new_seeds_keep_the_extracted_gold(job):
    study = {**job, "out": "old", "steps": 1, "holdout": 1, "verifier_workers": 0, "arms": {"a": {}}}
    Path("s.yaml").write_text(json.dumps(study))
    main(["sweep", "s.yaml", "--seeds", "0", "--extract-gold"])
    as_first_release("old")
    main(["sweep", "s.yaml", "--seeds", "0", "1"])
    assert json.loads(Path("old/summary.json").read_text())["arms"]["a"]["by_seed"]["pass@1"] == [1, 1]


def test_a_run_keeps_evaluating_on_the_split_that_it_began_with(tmp_path):
    job = {"model": "maze:small", "data": "maze:7", "eval_limit": 2, "out": tmp_path / "old"}
    fgrpo.train(**job, eval_data="maze:5@train", steps=1)
    as_first_release(tmp_path)
    assert "eval_data: maze:5\n" in (tmp_path / "old/config.yaml").read_text()
    for steps in (2, 3):
        fgrpo.train(**job, eval_data="maze:5", steps=steps, resume=True)
        assert read_rows(tmp_path / "old/heldout/latest/problems.jsonl")[0]["problem_id"] == "train-0"


def test_a_model_folder_named_like_a_suite_is_stored_as_before(job):
    tiny.save(Path("math"))
    fgrpo.evaluate(**{**job, "model": "math"}, samples=1, out="e")
    assert "\nmodel: math\n" in Path("e/config.yaml").read_text()
