"""An agent loop that stops at the end of turn, and a checkpoint callback that saves a LoRA adapter."""

import logging
from pathlib import Path
from typing import Any

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from fgrpo.integrations.verl_rewards import stop_tokens
from fgrpo.storage.verl import MODEL, write_adapter

__all__ = ["AgentLoop", "SaveAdapter"]

log = logging.getLogger(__name__)
_stop_tokens: dict[str, list[int]] = {}  # by model, since verl makes a loop for each rollout


@register("fgrpo")
class AgentLoop(SingleTurnAgentLoop):
    """verl stops only at the EOS token, which a base model's chat template may never use."""

    async def run(self, sampling_params: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        model = self.config.actor_rollout_ref.model
        if model.path not in _stop_tokens:
            _stop_tokens[model.path] = stop_tokens(self.tokenizer, model)
        stops = {"stop_token_ids": list(_stop_tokens[model.path])}
        return await super().run(sampling_params | stops, *args, **kwargs)


class SaveAdapter(CheckpointCallback):
    """Replaces the weights of verl's `hf_model`, which under LoRA load as random ones, with the adapter."""

    def on_save(self, trainer: Any, global_step: int, checkpoint_dir: str, **_: Any) -> None:
        actor = Path(checkpoint_dir, "actor")
        if not (weights := list((actor / MODEL).glob("model*.safetensors*"))):
            log.warning("No adapter was saved, since this node sees no hf_model in %s.", actor)
            return
        base = Path(path := self.config.actor_rollout_ref.model.path)
        write_adapter(actor, str(base.absolute()) if base.is_dir() else path)
        for file in weights:  # verl resumes from its shards
            file.unlink()
