"""Choose the fastest way to run a model that still gives the model's own logits.

A list of supported architectures would go stale, so each fast path is tested on a few tokens.
"""

import re
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fgrpo.errors import describe_error, explain_out_of_memory
from fgrpo.model import attention
from fgrpo.model.attention import Pack, PromptGroup
from fgrpo.model.decoding import CachedDecoder, Decoder, SharedDecoder
from fgrpo.model.logprobs import plain_forward
from fgrpo.model.policy import Policy
from fgrpo.model.rope import fix_longrope_factors

# The mean absolute error, relative to the logits' standard deviation. Rounding errors stay far below it.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
_STEPS = 3
_DEVICE_ERROR = re.compile(
    r"AcceleratorError|OutOfMemory|CUDA error|CUBLAS_|CUDNN_|on the same device|allocate memory"
)


@torch.no_grad()
@explain_out_of_memory("testing the model", "Lower max_new_tokens, or use a smaller model.")
def detect_capabilities(policy: Policy, longest: int, share: bool = True) -> str | None:
    """Enable the fast paths that work up to `longest` tokens. If prefix sharing does not, return why."""
    fix_longrope_factors(policy.model, policy.config, longest)
    probe = _Probe(policy)
    policy.separate_head = probe.head_is_separate()
    obstacle = _known_obstacle(policy, longest) if share else "share_prefix is off"
    if obstacle is None:
        original = policy.config._attn_implementation
        attention.register()
        policy.config._attn_implementation = attention.IMPLEMENTATION
        obstacle = probe.mismatch(probe.packed) or probe.mismatch(
            lambda: probe.decoded(SharedDecoder(policy, 3, _STEPS))
        )
        if obstacle:
            policy.config._attn_implementation = original
    policy.shares_prefix = obstacle is None
    policy.caches = policy.shares_prefix or not probe.mismatch(lambda: probe.decoded(CachedDecoder(policy)))
    return obstacle


def _known_obstacle(policy: Policy, longest: int) -> str | None:
    """Return a reason against prefix sharing that a test on a few tokens could miss."""
    config = policy.config
    if not policy.separate_head:
        return "it transforms its logits after the output layer"
    if not policy.model._supports_attention_backend:
        return "its attention cannot be replaced"
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if not kinds <= {"full_attention", "sliding_attention"}:
        return "it has layers other than full attention"
    window = getattr(config, "sliding_window", None)
    if "sliding_attention" in kinds and window and window < longest:
        return f"its attention window of {window} tokens is shorter than a rollout"
    return None


class _Probe:
    """Compares a fast path with the unmodified model, on three completions of two prompts."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        generator = torch.Generator().manual_seed(0)
        vocabulary = min(policy.config.vocab_size, len(policy.tokenizer))
        self._prompts = [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in (5, 2)]
        self._completions = torch.randint(vocabulary, (3, _STEPS), generator=generator)
        self._rows = [
            self._prompts[owner] + completion[:-1]
            for owner, completion in zip((0, 0, 1), self._completions.tolist(), strict=True)
        ]
        self._expected = torch.stack(
            [plain_forward(policy, [r], logits=True)[0, -_STEPS:] for r in self._rows]
        )

    def head_is_separate(self) -> bool:
        """Return whether the output layer gives the final logits, so they can be computed in chunks."""
        policy = self._policy
        # The test would miss a soft cap, which barely changes small logits.
        if getattr(policy.config, "final_logit_softcapping", None):
            return False
        return not self.mismatch(
            lambda: torch.stack(
                [policy.head(plain_forward(policy, [r], False))[0, -_STEPS:] for r in self._rows]
            )
        )

    def packed(self) -> Tensor:
        completions = self._completions.tolist()
        batch = [
            PromptGroup(self._prompts[0], completions[:2]),
            PromptGroup(self._prompts[1], completions[2:]),
        ]
        pack = Pack(batch, self._policy.device)
        hidden = self._policy.hidden_states(pack.tokens, pack.positions, pack)
        return self._policy.head(hidden[self._policy.tensor(pack.predictors)]).unflatten(0, (3, _STEPS))

    def decoded(self, decoder: Decoder) -> Tensor:
        decoder.add(self._prompts)
        owners = np.array([0, 0, 1])
        logits = [decoder.logits[self._policy.tensor(owners)]]
        decoder.select(owners)
        for tokens in self._completions.T[:-1]:
            decoder.advance(tokens.numpy())
            logits.append(decoder.logits)
        return torch.stack(logits, 1)

    def mismatch(self, fast_path: Callable[[], Tensor]) -> str | None:
        expected = self._expected.float()
        try:
            error = (fast_path().float() - expected).abs().mean() / expected.std()
        except Exception as failure:  # an architecture may reject a fast path with any error
            if _DEVICE_ERROR.search(f"{type(failure).__name__}: {failure}"):
                raise
            return describe_error(failure)
        return None if error <= _TOLERANCE[self._policy.model.dtype] else "sharing would change its logits"
