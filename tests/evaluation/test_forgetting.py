import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import fgrpo
from fgrpo.evaluation.forgetting import forgetting
from fgrpo.storage.files import read_rows


def starts_low(completion):
    return completion[:1] in ("0", "1", "2", "3", "4")


@pytest.fixture
def job(model_folder, sums):
    return {
        "model": model_folder,
        "data": sums,
        "verifier": starts_low,
        "max_new_tokens": 5,
        "system_prompt": "abc",
    }


@pytest.fixture
def base(job, tmp_path):
    fgrpo.evaluate(**job, samples=100, out=tmp_path / "base")
    return tmp_path / "base"


@torch.no_grad()
def nll(model, sample):
    prompt = f"abc\n\n{int(sample['problem_id']) // 2}+{int(sample['problem_id']) % 2}="
    return -tiny.naive_logprobs(model, tiny.tokenizer().encode(prompt), sample["tokens"]).mean().item()


def test_the_rise_is_that_of_the_rarest_correct_samples_and_the_trainer_tracks_it(job, base, tmp_path):
    rare = tmp_path / "rare"
    forgetting(base, out=rare, rare_share=0.1, per_quantile=5)
    run = fgrpo.train(**job, out=tmp_path / "run", steps=4, lr=1e-2, eval_every=2, rare_trajectories=rare)
    summary = forgetting(base, out=rare, rare_share=0.1, per_quantile=5, model=[run.model, job["model"]])

    start, trained = tiny.model(), AutoModelForCausalLM.from_pretrained(run.model)
    correct = sorted(
        (s for s in read_rows(base / "samples.jsonl") if s["correct"]), key=lambda s: -nll(start, s)
    )
    rarest = correct[: -(-len(correct) // 10)]
    expected = sum(nll(trained, sample) - nll(start, sample) for sample in rarest) / len(rarest)
    after, unchanged = summary["models"].values()
    assert [quantile["trajectories"] for quantile in summary["quantiles"]] == [len(rarest), 5, 5, 5]
    assert after["nll_rise"] == pytest.approx(expected, abs=1e-4)
    assert abs(expected) > 0.01
    assert [quantile["nll_rise"] for quantile in unchanged["quantiles"]] == pytest.approx([0] * 4, abs=1e-5)
    live = read_rows(run.out / "forgetting.jsonl")
    assert [row["step"] for row in live] == [0, 2, 4]
    assert (live[0]["nll_rise"], live[-1]["nll_rise"]) == pytest.approx((0, expected), abs=1e-4)


def test_samples_without_tokens_as_a_server_leaves_them(base, tmp_path):
    rows = [row for row in read_rows(base / "samples.jsonl") if "<" not in row["completion"]]
    tiny.write_rows(base / "samples.jsonl", rows)
    served = shutil.copytree(base, tmp_path / "served")
    tiny.write_rows(
        served / "samples.jsonl", [{k: v for k, v in row.items() if k != "tokens"} for row in rows]
    )
    assert forgetting(served, out=tmp_path / "a") == forgetting(base, out=tmp_path / "b")
    assert read_rows(tmp_path / "a/trajectories.jsonl") == read_rows(tmp_path / "b/trajectories.jsonl")


def test_refusals(job, base, tmp_path):
    other = tiny.save(tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"0": spec["model"]["vocab"]["1"], "1": spec["model"]["vocab"]["0"]}
    (other / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(fgrpo.InputError, match="different tokenizer"):
        forgetting(base, out=tmp_path / "rare", model=other)
    fgrpo.evaluate(**job, samples=101, out=base)
    with pytest.raises(fgrpo.InputError, match="chosen from other samples"):
        forgetting(base, out=tmp_path / "rare")
    fgrpo.evaluate(**{**job, "verifier": lambda completion: 0}, samples=1, out=tmp_path / "hopeless")
    with pytest.raises(fgrpo.InputError, match="no correct sample"):
        forgetting(tmp_path / "hopeless", out=tmp_path / "none")
