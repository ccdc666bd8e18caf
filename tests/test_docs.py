"""The commands, recipes and snippets that the docs show keep working. They are the public interface."""

import ast
import re
import shlex
from pathlib import Path

import pandas
import pytest
import tiny
import yaml
from datasets import Dataset

import fgrpo
from fgrpo.cli.main import COMMANDS, app, main
from fgrpo.study.settings import read_study
from fgrpo.training.recipe import resolve_settings

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REWARD = "def score(completion):\n    return completion[:1] in ('0', '1', '2', '3', '4')\n"


def blocks(language, *pages):
    text = "".join(PAGES[page] for page in pages or PAGES)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(*pages):
    """Each `fgrpo` command's arguments. A quoted one may span lines."""
    text = "\n".join(blocks("sh", *pages)).replace("\\\n", "")
    found = re.findall(r"(?:^|-m )fgrpo ((?:'[^']*'|[^'\n])+)", text, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


@pytest.fixture
def project(tmp_path, monkeypatch, sums, other_sums):
    """A folder with the files that the docs speak of, and a tiny model under each name of a real one."""
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", "Qwen/Qwen2.5-0.5B-Instruct"):
        tiny.save(Path(name), tiny.model(max_position_embeddings=1024, eos_token_id=[0, 13, 14]))
    for name, source in {"train": sums, "problems": sums, "test": other_sums}.items():
        Path(f"{name}.jsonl").write_text(source.read_text())
    Path("reward.py").write_text(REWARD)
    Path("recipe.yaml").write_text(
        "model: MODEL\ndata: train.jsonl\nout: runs/r\nholdout: 2\nverifier: reward.py:score"
    )


@pytest.mark.parametrize("arguments", commands(), ids=" ".join)
def test_a_command_is_understood(arguments):
    command, *_ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    assert command is COMMANDS[arguments[0]]
    for recipe in [word for word in arguments if word.startswith("recipes/")]:
        assert (ROOT / recipe).is_file()


def test_every_flag_in_the_prose_exists():
    names = set()
    for name in COMMANDS:
        names |= {flag for argument in app[name].assemble_argument_collection() for flag in argument.names}
    others = {
        "--gpu-memory-utilization",
        "--max-model-len",
        "--enable-lora",
        "--no-enable-chunked-prefill",
        "--hf-token",
    }
    others |= {"--beta", "--gsm8k", "--help", "--log", "--signal"}  # of other programs, and our benchmarks
    assert set(re.findall(r"`(--[a-z][a-z\d-]*)", "".join(PAGES.values()))) - names - others == set()


def test_the_readmes_three_commands_run_to_their_reports(project):
    smaller = {"train": "--steps 2", "eval": "", "recover": "--k 2 --weights 0.5 --temperatures 1"}
    for arguments in commands("README")[:3]:
        arguments = [{"vllm": "local", "256": "2"}.get(word, word) for word in arguments]
        main([*arguments, *smaller[arguments[0]].split(), "--verifier-workers", "0"])
        page = Path(arguments[arguments.index("--out") + 1], "report.html").read_text()
        assert ("success rate" if arguments[0] == "train" else "pass@1") in page.lower()


def test_the_recipes_and_studies_are_valid(project):
    Path("rewards.py").touch()
    for text in blocks("yaml"):
        Path("shown.yaml").write_text(text if "out:" in text else f"extends: recipe.yaml\n{text}")
        is_study = "arms" in yaml.safe_load(text)
        assert read_study(Path("shown.yaml"), {}) if is_study else resolve_settings("shown.yaml", {}, False)


@pytest.mark.parametrize("snippet", blocks("python"), ids=lambda text: text.splitlines()[-1][:40])
def test_a_snippet_runs(snippet, project, monkeypatch):
    train = fgrpo.train
    monkeypatch.setattr(
        fgrpo, "train", lambda *recipe, **given: train(*recipe, **given, steps=1), raising=False
    )
    names = {"fgrpo": fgrpo, "pandas": pandas, "check": lambda completion: "1" in completion}
    names |= {
        "model": tiny.model(max_position_embeddings=1024, eos_token_id=[0, 13, 14]),
        "tokenizer": tiny.tokenizer(),
    }
    names |= {"train": [{"prompt": "1+1=", "answer": "2"}], "test": [{"prompt": "1+2=", "answer": "3"}]}
    if "FGRPO" in snippet:
        from fgrpo.integrations import trl

        config, trainer = trl.FGRPOConfig.__init__, trl.FGRPOTrainer
        small = tiny.TRL | {"max_completion_length": 2}
        monkeypatch.setattr(trl.FGRPOConfig, "__init__", lambda self, **given: config(self, **given | small))
        monkeypatch.setattr(
            trl, "FGRPOTrainer", lambda *a, **k: trainer(*a, **k, processing_class=tiny.tokenizer())
        )
        names |= {"FGRPOConfig": trl.FGRPOConfig, "dataset": Dataset.from_list(names["train"])}
    if "pipeline" in snippet:
        tiny.save(folder := Path("runs/multiplication/model"), names["model"])
        tiny.tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(folder)
    exec(compile(snippet, "docs", "exec"), names)
    defined = [node.name for node in ast.parse(snippet).body if isinstance(node, ast.FunctionDef)]
    for name in {"exact", "trl_style", "compute_score"} & {*defined}:
        summary = fgrpo.score(
            [{"prompt": "q", "answer": "7", "responses": ["7", "8"]}], verifier=names[name], out=name
        )
        assert summary["benchmarks"]["generations"]["pass_at_k"]["1"] == 0.5


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
