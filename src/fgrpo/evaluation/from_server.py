"""An evaluation's samples, from a server, with several requests under way."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from fgrpo.errors import FgrpoError, InputError
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.work import Delivery, Order
from fgrpo.policy.conversation import conversation
from fgrpo.sampling.completion import Completion
from fgrpo.sampling.endpoint import Endpoint, RequestFailed, request_fields

log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20  # before the server is taken to be down
_SUSPICIOUS = 8  # repeats of a text, with never a different one


def deliveries(
    settings: EvalSettings, orders: Sequence[Order], max_new_tokens: int
) -> Iterator[list[Delivery]]:
    """A list for each response."""
    if settings.chat_template:
        raise InputError("chat_template cannot reach a server. Start the server with that template.")
    fields = request_fields(settings, settings.temperature, max_new_tokens, settings.thinking)
    waiting = deque(order.missing for order in orders if order.missing.indices)
    results: queue.SimpleQueue[tuple[Order, list[Completion] | Exception]] = queue.SimpleQueue()
    under_way = failures = 0
    watch = _Repeats(settings.temperature > 0)

    def request(order: Order) -> None:
        # A seed of its own, or a seeded server would answer every request for a problem alike. Below 2^31
        # with room to spare, since servers add each choice's index to it.
        seed = int(np.random.default_rng([*order.stream(settings.seed), order.indices[0]]).integers(2**30))
        try:
            results.put(
                (order, endpoint.sample(conversation(order.problem, settings), len(order.indices), seed))
            )
        except Exception as error:  # raised again in the main thread
            results.put((order, error))

    with closing(Endpoint(settings, settings.model, fields, chat=settings.chat is not False)) as endpoint:
        while waiting or under_way:
            while waiting and under_way < settings.concurrency:
                order, size = waiting.popleft(), endpoint.most_samples
                if order.indices[size:]:
                    waiting.appendleft(replace(order, indices=order.indices[size:]))
                # A daemon, unlike a pool's thread, does not hold Ctrl-C up until its response comes.
                threading.Thread(
                    target=request, args=(replace(order, indices=order.indices[:size]),), daemon=True
                ).start()
                under_way += 1
            order, result = results.get()
            under_way -= 1
            if isinstance(result, RequestFailed):
                failures += not result.lasting
                yield [Delivery(order, [], error=str(result))]
                if failures == _FAILURES_IN_A_ROW:
                    raise FgrpoError(
                        f"{failures} requests in a row failed. The same command continues from here. "
                        f"The last: {result}"
                    )
            elif isinstance(result, Exception):
                raise result
            else:
                failures = 0
                if rest := order.indices[len(result) :]:
                    waiting.appendleft(replace(order, indices=rest))
                watch.observe(order, result)
                asked = conversation(order.problem, settings)[-1]["content"]
                yield [Delivery(replace(order, indices=order.indices[: len(result)]), result, asked)]
    watch.conclude()


class _Repeats:
    """Notices a server that decodes greedily whatever it is asked, which would make pass@k equal pass@1."""

    def __init__(self, sampling: bool) -> None:
        self._texts: dict[str, int] | None = {} if sampling else None
        self._repeats = 0

    def observe(self, order: Order, completions: Sequence[Completion]) -> None:
        for completion in completions:
            if self._texts is None:
                return
            self._repeats += order.problem.key in self._texts
            if self._texts.setdefault(order.problem.key, hash(completion.text)) != hash(completion.text):
                self._texts = None

    def conclude(self) -> None:
        if self._texts is not None and self._repeats >= _SUSPICIOUS:
            log.warning(
                "Each problem's samples are all the same text. The server seems to ignore the temperature."
            )
