import re
from pathlib import Path

import pytest

from fgrpo import InputError
from fgrpo.study import demo
from fgrpo.tasks.sources import load_problems
from fgrpo.training.recipe import read_recipe, resolve_settings
from fgrpo.training.settings import TrainSettings

ROOT = Path(__file__).parents[2]


def resolve(tmp_path, text):
    (tmp_path / "r.yaml").write_text(f"model: m\ndata: d\nout: o\n{text}")
    return resolve_settings(tmp_path / "r.yaml", {}, resume=False)


def test_yaml_scalars_are_typed_by_their_setting(tmp_path):
    found = resolve(
        tmp_path,
        "lr: 1e-6\nsystem_prompt: no\ngamma: 100:1\nchat: off\nseed: 010\neval-limit:\nlog_to: wandb",
    )
    assert (found.lr, found.system_prompt, found.gamma, found.chat) == (1e-6, "no", 1.0, False)
    assert (found.seed, found.eval_limit, found.log_to) == (10, None, ["wandb"])


def test_a_merge_key_shares_settings_which_a_mapping_may_override(tmp_path):
    text = """
arms:
  a: &a {lr: 1, gamma: 2}
  b: &b {<<: *a, lr: 3}
<<: *b
gamma: 4
system_prompt: <<
"""
    (tmp_path / "r.yaml").write_text(text)
    arms = {"a": {"lr": "1", "gamma": "2"}, "b": {"lr": "3", "gamma": "2"}}
    assert read_recipe(tmp_path / "r.yaml") == {"arms": arms, "lr": "3", "gamma": "4", "system_prompt": "<<"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groupsize: 4", "Unknown setting 'groupsize'. Did you mean 'group_size'"),
        ("learning_rate: 1", "Did you mean 'lr'"),
        ("lr: 1\nlr: 2", "'lr' is set twice"),
        ("lr: [", "line 4"),
        ("lr: !!python/object/apply:float [1]", "Cannot read"),
        ("format_version: 3", "format version 3"),
        ("layout_version: 1", "sets layout_version"),
        ("holdout: 1\neval_data: e", "not both"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve(tmp_path, text)


def test_a_recipe_extends_another_whose_paths_stay_its_own(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "sums.jsonl").touch()
    (tmp_path / "base" / "a.yaml").write_text("model: m\ndata: sums.jsonl\nout: o\nlr: 1\nsteps: 2")
    (tmp_path / "b.yaml").write_text("extends: base/a.yaml\nlr: 3")
    settings = resolve_settings(tmp_path / "b.yaml", {}, resume=False)
    assert (settings.data, settings.lr, settings.steps) == (str(tmp_path / "base" / "sums.jsonl"), 3, 2)
    (tmp_path / "base" / "a.yaml").write_text("extends: ../b.yaml")
    with pytest.raises(InputError, match="extends itself"):
        read_recipe(tmp_path / "b.yaml")


def test_a_missing_setting_names_its_flag():
    with pytest.raises(InputError, match="pass --data"):
        resolve_settings(None, {"model": "m", "out": "o"}, resume=False)


@pytest.mark.parametrize(
    "recipe",
    sorted([*ROOT.glob("recipes/*.yaml"), *ROOT.glob("recipes/paper/*.yaml")]),
    ids=lambda path: path.name,
)
def test_shipped_recipes_are_valid(recipe):
    assert resolve_settings(recipe, {}, resume=False).out == f"runs/{recipe.stem}"


def test_a_shipped_recipe_is_found_from_any_folder_unless_a_file_has_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = read_recipe(ROOT / "recipes/multiplication.yaml")
    assert read_recipe(Path("multiplication")) == read_recipe(Path("recipes/multiplication.yaml")) == shipped
    Path("maze.yaml").write_text("lr: 1")
    assert read_recipe(Path("maze.yaml")) == {"lr": "1"}
    with pytest.raises(InputError, match="Did you mean 'gsm8k'"):
        read_recipe(Path("gsm8.yaml"))


def test_the_maze_recipe_is_the_demos_focal_arm():
    arm = {**demo.SHARED, **demo.SFT, **demo.RL, "gamma": demo.GAMMAS["fgrpo"], "out": "runs/maze"}
    assert resolve_settings(ROOT / "recipes/maze.yaml", {}, resume=False) == TrainSettings(**arm)


def test_the_multiplications_are_right():
    problems = load_problems(read_recipe(ROOT / "recipes/multiplication.yaml")["data"]).problems
    expected = [(f"What is {a} * {b}?", str(a * b)) for a in range(2, 30) for b in range(2, min(a, 9) + 1)]
    assert [(problem.prompt, problem.answer) for problem in problems] == expected


def test_the_docs_list_every_setting_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE))
    assert set(rows) == set(TrainSettings.model_fields)
    stated = {key: value[1] for key, cell in rows.items() if (value := re.fullmatch(r" `(.*)` ", cell))}
    needed = {"model": "m", "data": "d", "out": "o"}
    assert TrainSettings.from_values(stated | needed) == TrainSettings(**needed)
