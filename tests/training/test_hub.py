"""The saved model, its card, and their upload to a stand-in for the Hub on loopback."""

import base64
import json

import pytest
import tiny
import torch
from huggingface_hub import ModelCard, constants
from local_server import serving
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fgrpo


class Hub:
    def __init__(self):
        self.private, self.files, self.refuses = {"me/public": False}, {}, ()

    def __call__(self, method, path, body):
        path = path.partition("?")[0]
        name = "/".join(path.split("/")[3:5])
        if any(part in path for part in self.refuses):
            return 403, {"error": "forbidden"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            self.private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"{constants.ENDPOINT}/{name}"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if "/commit/" in path:
            rows = [row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"]
            self.files[name] = {row["path"]: base64.b64decode(row["content"]) for row in rows}
            return 200, {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"}
        return 200, [] if "/tree/" in path else {"id": name, "private": self.private.get(name)}


@pytest.fixture
def hub(monkeypatch):
    with serving(stand_in := Hub()) as url:
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.HfApi._validate_yaml", lambda *_, **__: None)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        yield stand_in


@pytest.fixture
def train(model_folder, sums, tmp_path):
    job = {"model": model_folder, "data": sums, "out": tmp_path / "mine", "steps": 2, "max_new_tokens": 2}
    job |= {"verifier": lambda completion: completion < "5", "holdout": 2, "lr": 1e-3}
    return lambda **changes: fgrpo.train(**job | changes)


def test_the_model_and_its_card_are_uploaded_privately(train, hub, tmp_path):
    run = train(push_to_hub=True, algorithm="recommended", lora_rank=2)
    files = hub.files["me/mine"]
    assert hub.private["me/mine"]
    assert files == {path.name: path.read_bytes() for path in run.model.iterdir() if path.name in files}
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md"} <= set(files)
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    card, scores = ModelCard(files["README.md"].decode()), run.evals[-1]["pass_at_k"]
    assert "fgrpo" in card.data.tags
    assert f"| 2 | 2 | {100 * scores['1']:.1f} | {100 * scores['8']:.1f} |" in card.text
    assert all(text in card.text for text in ("recommended setting", "near 0.1", "near 1.5"))


def test_a_repository_that_will_not_do_is_refused_before_training(train, hub, tmp_path):
    with pytest.raises(fgrpo.InputError, match="me/public is public"):
        train(push_to_hub=True, hub_model_id="me/public")
    hub.refuses = ["auth-check"]
    with pytest.raises(fgrpo.InputError, match="hf auth login"):
        train(push_to_hub=True)
    assert not (tmp_path / "mine").exists()


def test_a_failed_upload_is_tried_again_by_resuming(train, hub):
    hub.refuses = ["/commit/"]
    with pytest.raises(fgrpo.FgrpoError, match="its upload failed"):
        train(push_to_hub=True)
    hub.refuses = []
    train(resume=True)
    assert "model.safetensors" in hub.files["me/mine"]


@pytest.mark.parametrize(
    ("changes", "saved"),
    [({}, torch.bfloat16), ({"dtype": "float32"}, torch.float32), ({"lora_rank": 2}, torch.float32)],
)
def test_a_model_has_its_bases_precision_if_its_scores_were_computed_so(train, tmp_path, changes, saved):
    base = tiny.save(tmp_path / "base", tiny.model().bfloat16())
    run = train(**{"model": base, "dtype": "bfloat16", **changes})
    weights = load_file(run.model / "model.safetensors")
    assert (
        {w.dtype for w in weights.values()}
        == {AutoModelForCausalLM.from_pretrained(run.model).dtype}
        == {saved}
    )
    if not changes:
        whole = load_file(run.out / "checkpoints/step-000002/model.safetensors")
        assert all(
            whole[n].dtype == torch.float32 and whole[n].bfloat16().equal(w) for n, w in weights.items()
        )
