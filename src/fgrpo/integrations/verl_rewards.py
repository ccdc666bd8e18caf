"""A reward manager for verl that gives our verifiers a completion's tokens and finish reason."""

from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.dapo import DAPORewardManager

__all__ = ["RewardManager"]


class RewardManager(DAPORewardManager):
    """Passes the rollout on in `extra_info`. DAPO's overlong penalty stays off unless configured."""

    async def run_single(self, data: Any) -> dict[str, Any]:
        data = data[-1:]
        prompt, response, mask = (data.batch[name][0] for name in ("prompts", "responses", "attention_mask"))
        tokens = response[: int(mask[-len(response) :].sum())].tolist()
        limit = self.config.actor_rollout_ref.rollout.response_length
        finished = len(tokens) < limit or tokens[-1] == self.tokenizer.eos_token_id
        known = {
            # verl would drop special tokens, and in some tokenizers </think> is one.
            "text": self.tokenizer.decode(tokens[:-1] if finished else tokens),
            "finished": finished,
            "tokens": tokens,
            "prompt_end": self.tokenizer.decode(prompt[-8:]),
        }
        # A copy, since the rollouts of a prompt share its extra_info.
        (extra,) = data.non_tensor_batch.get("extra_info", [{}])
        data.non_tensor_batch["extra_info"] = np.array([{**(extra or {}), "fgrpo_rollout": known}])
        return await super().run_single(data)
