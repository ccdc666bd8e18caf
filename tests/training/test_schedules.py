import pytest
import torch
from transformers import TrainerCallback, get_scheduler

import fgrpo


@pytest.fixture
def rates(model_folder, sums, tmp_path):
    job = {"model": model_folder, "data": sums, "out": tmp_path / "run", "lr": 1e-3, "max_new_tokens": 1}
    job |= {"verifier": lambda completion: completion < "5", "prompts_per_step": 1}
    return lambda **changes: [row["lr"] for row in fgrpo.train(**job, **changes).metrics]


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_the_rates_are_those_of_transformers_also_after_a_resume(rates, name, warmup):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 1e-3), []
    total = 8 + bool(warmup)  # its warm-up begins with a step at a rate of 0
    schedule = get_scheduler(name.replace("constant", "constant_with_warmup"), optimizer, warmup, total)
    for _ in range(total):
        expected += filter(None, schedule.get_last_lr())
        optimizer.step()
        schedule.step()
    job = {"steps": 8, "lr_scheduler": name, "lr_warmup_steps": warmup}
    rates(**job, callbacks=lambda logs: logs["step"] == 4)
    assert rates(**job, resume=True) == pytest.approx(expected)


def test_a_callbacks_rate_holds_also_after_a_resume(rates):
    class Freezes(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            if state.global_step == 2:  # to the value that it has already
                optimizer.param_groups[0]["lr"] = 2e-3 / 4

    assert rates(steps=3, lr_warmup_steps=4, callbacks=Freezes) == [2.5e-4, 5e-4, 5e-4]
    assert rates(steps=4, resume=True)[3] == 5e-4
