from dataclasses import fields

import pytest

from fgrpo.cli.main import main
from fgrpo.synonyms import _THEIRS, our_name
from fgrpo.training.settings import TrainSettings


@pytest.mark.parametrize(
    ("command", "ours"),
    [
        ("train --beta 0.1", "--kl-coef"),
        ("train r.yaml --num_generations=8", "--group-size"),
        ("train --lr 1e-5 --num-train-epochs 2 --lr-scheduler-type cosine", "--epochs --lr-scheduler"),
        (
            "train r.yaml actor_rollout_ref.rollout.n=8 +data.max_response_length=9",
            "--group-size --max-new-tokens",
        ),
        ("eval --num-generations 8", "--samples"),
    ],
)
def test_another_trainers_flag_gets_ours(command, ours, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    named = [line.rpartition("Use ")[2].rstrip(".") for line in capsys.readouterr().err.splitlines()]
    assert (stop.value.code, named) == (2, ours.split())


def test_the_names_exist_on_both_sides():
    theirs = {field.name for field in fields(pytest.importorskip("trl").GRPOConfig)}
    assert set(_THEIRS) - set(TrainSettings.model_fields) == {"resume"}
    assert len([name for name in theirs if our_name(name)]) >= 30
