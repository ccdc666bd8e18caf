"""An evaluation's samples, from a model in this process."""

from collections.abc import Iterator, Sequence

from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.work import Delivery, Order
from fgrpo.policy.paths import choose_path
from fgrpo.policy.prompts import Prompt, Renderer
from fgrpo.policy.storage import load_policy
from fgrpo.sampling.local import LocalSampler, Request

_WAVE = 16  # batches


def deliveries(
    settings: EvalSettings, orders: Sequence[Order], max_new_tokens: int
) -> Iterator[list[Delivery]]:
    """Samples as they become ready."""
    policy = load_policy(settings, settings.model)
    render = Renderer(policy.tokenizer, settings)
    fitting: list[tuple[Order, Prompt]] = []
    refused = []
    for order in orders:
        prompt, context = render(order.problem), policy.context_length
        if context and len(prompt.tokens) + max_new_tokens > context:
            error = (
                f"a prompt of {len(prompt.tokens)} tokens and max_new_tokens exceed a context of {context}"
            )
            refused.append(Delivery(order.missing, [], error=error))
        else:
            fitting.append((order, prompt))
    longest = max((len(prompt.tokens) for _, prompt in fitting), default=0) + max_new_tokens
    choose_path(policy, longest, settings.share_prefix)
    size = settings.sampling_batch_size
    sampler = LocalSampler(
        policy, max_new_tokens, settings.temperature, size, settings.top_k, settings.top_p, settings.stop
    )

    parts = [(part, prompt) for order, prompt in fitting for part in order.parts(size)]
    yield refused
    # What is decoded together decides the rounding. So the work goes in waves, and one that was
    # interrupted is sampled again whole.
    wave: list[tuple[Order, Prompt]] = []
    count = 0
    for number, part in enumerate(parts, 1):
        wave.append(part)
        count += len(part[0].indices)
        if count >= _WAVE * size or number == len(parts):
            if any(order.missing.indices for order, _ in wave):
                yield from _in_order(sampler, wave, settings.seed)
            wave, count = [], 0


def _in_order(
    sampler: LocalSampler, parts: Sequence[tuple[Order, Prompt]], seed: int
) -> Iterator[list[Delivery]]:
    """In the order asked for, whichever ends first."""
    ready, due = {}, 0
    for number, completions in sampler.stream(
        [Request(p.tokens, o.indices, o.stream(seed)) for o, p in parts]
    ):
        order, prompt = parts[number]
        new = [c for index, c in zip(order.indices, completions, strict=True) if index not in order.stored]
        ready[number] = Delivery(order.missing, new, prompt.text)
        batch = []
        while due in ready:
            batch.append(ready.pop(due))
            due += 1
        yield [delivery for delivery in batch if delivery.completions]
