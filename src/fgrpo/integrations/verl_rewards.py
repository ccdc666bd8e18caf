"""A reward manager for verl that gives our verifiers a completion's tokens and finish reason."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.dapo import DAPORewardManager
from verl.utils.fs import copy_to_local
from verl.utils.model import get_generation_config

from fgrpo.data.stop_tokens import find_stop_tokens

__all__ = ["RewardManager"]


class RewardManager(DAPORewardManager):
    """Passes the rollout on in `extra_info`. DAPO's overlong penalty stays off unless configured."""

    @cached_property
    def _stop_tokens(self) -> list[int]:
        return stop_tokens(self.tokenizer, self.config.actor_rollout_ref.model)

    async def run_single(self, data: Any) -> dict[str, Any]:
        data = data[-1:]
        prompt, response, mask = (data.batch[name][0] for name in ("prompts", "responses", "attention_mask"))
        tokens = response[: int(mask[-len(response) :].sum())].tolist()
        # verl's own loop lets a base model run past its end of turn. With tools, later turns belong to it.
        if data.non_tensor_batch.get("__num_turns__", [2])[0] <= 2:
            end = next((n for n, token in enumerate(tokens, 1) if token in self._stop_tokens), None)
            tokens = tokens[:end]
        stopped = bool(tokens) and tokens[-1] in self._stop_tokens
        finished = stopped or len(tokens) < self.config.actor_rollout_ref.rollout.response_length
        known = {
            # verl would drop special tokens, and in some tokenizers </think> is one.
            "text": self.tokenizer.decode(tokens[:-1] if stopped else tokens),
            "finished": finished,
            "tokens": tokens,
            "prompt_end": self.tokenizer.decode(prompt[-8:]),
            "step": int(data.non_tensor_batch.get("global_steps", [0])[0]),
        }
        # A copy, since the rollouts of a prompt share its extra_info.
        (extra,) = data.non_tensor_batch.get("extra_info", [{}])
        data.non_tensor_batch["extra_info"] = np.array([{**(extra or {}), "fgrpo_rollout": known}])
        return await super().run_single(data)


def stop_tokens(tokenizer: Any, model: Any) -> list[int]:
    """Return the tokens that end a completion. `model` is verl's `actor_rollout_ref.model`."""
    if model.custom_chat_template:  # verl does not give it to a reward manager's tokenizer
        tokenizer = deepcopy(tokenizer)
        tokenizer.chat_template = model.custom_chat_template
    folder = copy_to_local(model.hf_config_path or model.path)
    return find_stop_tokens(tokenizer, get_generation_config(folder, model.trust_remote_code))
