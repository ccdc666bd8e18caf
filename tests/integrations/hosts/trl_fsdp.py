"""Trains `FGRPOTrainer` under FSDP2 on a CPU. torchrun starts it, with a folder that holds `base`."""

import json
import sys
from pathlib import Path

import tiny
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from datasets import Dataset
from digits import first_shown

from fgrpo.integrations.trl import FGRPOConfig, FGRPOTrainer, VerifierReward


def allow_fsdp_on_a_cpu():
    """accelerate turns only accelerators' process groups into FSDP, though torch can shard over gloo."""
    init = AcceleratorState.__init__

    def patched(self, *args, fsdp_plugin=None, **options):
        init(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = patched


class Recording(FGRPOTrainer):
    def _generate_and_score_completions(self, *args, **options):
        batch = super()._generate_and_score_completions(*args, **options)
        firsts = map(first_shown, batch["completion_ids"].tolist())
        self.rollouts.append(list(zip(firsts, batch["advantages"].tolist(), strict=True)))
        return batch


def main(folder):
    allow_fsdp_on_a_cpu()
    values = {"max_steps": 12, "learning_rate": 5e-3, "save_strategy": "steps", "save_steps": 12}
    config = FGRPOConfig(
        str(folder / "out"),
        **tiny.TRL | values,
        per_device_train_batch_size=12,  # so the second group of 8 is half in each process
        num_generations=8,
        max_completion_length=3,
        logging_steps=1,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2},
        gradient_checkpointing=False,
        focal_gamma=1,
    )
    data = Dataset.from_dict({"prompt": [f"{a}+{b}=" for a in range(6) for b in range(6)]})
    reward = VerifierReward(f"{folder}/rewards.py:digit", verifier_workers=0)
    trainer = Recording(str(folder / "base"), reward, config, train_dataset=data)
    trainer.rollouts = []
    trainer.train()
    weights = list(trainer.model.parameters())
    held = sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in weights)
    result = {"rollouts": trainer.rollouts, "share_held": held}
    (folder / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
