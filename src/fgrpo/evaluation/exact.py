"""Exact success probabilities, for problems whose correct completions can be listed."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.evaluation.problems import Benchmarks
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import problem_row
from fgrpo.model.attention import PromptGroup
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import read_model_files
from fgrpo.model.logprobs import tempered_sequence_logprobs
from fgrpo.model.policy import Policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.engine import Lengths, Saved
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS
from fgrpo.tasks.solutions import listed_solutions, scores_exactly
from fgrpo.verifiers.verifier import refuse_ungradable

MAX_TOKENIZATIONS = 16  # of one text; their number grows exponentially with its length

Tokens = tuple[int, ...]
Rows = list[dict[str, Any]]


class Tokenizations:
    def __init__(self, tokenizer: Any, stop_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.incomplete: set[str] = set()  # the texts that may have more tokenizations than were returned
        # Each token is decoded after another, because SentencePiece drops a space at the very start.
        tokens = sorted(set(tokenizer.get_vocab().values()) - set(stop_tokens))
        before = self._decode(stop_tokens[:1])
        texts = tokenizer.batch_decode(
            [[stop_tokens[0], token] for token in tokens], clean_up_tokenization_spaces=False
        )
        self._pieces: dict[str, list[int]] = defaultdict(list)
        for token, text in zip(tokens, texts, strict=True):
            self._pieces[text.removeprefix(before)].append(token)
        self._longest = max(map(len, self._pieces))

    def __call__(self, text: str) -> list[Tokens]:
        """Return the tokenizer's own sequence first, and then the shortest others."""
        own = tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        candidates = dict.fromkeys([own, *self._shortest(text), *self._shortest(f" {text}")])
        found = [tokens for tokens in candidates if self._decode(tokens) == text]
        # A token that holds part of a character has no text of its own, so the search cannot find it.
        if len(found) > MAX_TOKENIZATIONS or not text.isascii():
            self.incomplete.add(text)
        return found[:MAX_TOKENIZATIONS]

    def _shortest(self, text: str) -> list[Tokens]:
        endings: dict[int, list[Tokens]] = {len(text): [()]}
        for start in reversed(range(len(text))):
            found = [
                (token, *ending)
                for end in range(start + 1, min(start + self._longest, len(text)) + 1)
                for token in self._pieces.get(text[start:end], ())
                for ending in endings[end]
            ]
            endings[start] = sorted(found, key=len)[: MAX_TOKENIZATIONS + 1]
        return endings[0]

    def _decode(self, tokens: Tokens | list[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


class ExactScorer:
    """Sums the probability of every spelling, tokenization and stop token of each problem's solutions."""

    def __init__(
        self,
        policy: Policy,
        problems: Sequence[Problem],
        render: Callable[[Problem], Prompt],
        verifier: str | None,
        max_new_tokens: int,
        micro_batch_tokens: int | None,
    ) -> None:
        self._policy, self._budget = policy, micro_batch_tokens
        tokenize = Tokenizations(policy.tokenizer, policy.stop_tokens)

        def sequences(texts: Sequence[str]) -> list[list[int]]:
            # A sequence over the token limit can never be sampled, and may not even fit the model's context.
            fitting = [tokens for text in texts for tokens in tokenize(text) if len(tokens) < max_new_tokens]
            return [[*tokens, stop] for tokens in fitting for stop in policy.stop_tokens]

        listed = [[] if problem.fault else listed_solutions(problem, verifier) for problem in problems]
        self._solutions = [[*filter(None, map(sequences, solutions))] for solutions in listed]
        self._batch = [
            PromptGroup(render(problem).tokens, [*chain.from_iterable(solutions)])
            for problem, solutions in zip(problems, self._solutions, strict=True)
        ]
        self._left_out = [bool(problem.fault) for problem in problems]
        self._bounds = [any(tokenize.incomplete.intersection(texts) for texts in found) for found in listed]

    def score(self, temperatures: Sequence[float]) -> list[Rows]:
        """For each temperature and problem, return the `solutions` and their total as `success`."""
        found = tempered_sequence_logprobs(self._policy, self._batch, self._budget, temperatures)
        return [self._rows(logprobs.tolist()) for logprobs in found]

    def _rows(self, logprobs: Sequence[float]) -> Rows:
        remaining, rows = iter(logprobs), []
        for solutions, left_out, bound in zip(self._solutions, self._left_out, self._bounds, strict=True):
            scored = [
                {
                    "tokens": len(ways[0]),
                    "logprob": float(np.logaddexp.reduce([*islice(remaining, len(ways))])),
                }
                for ways in solutions
            ]
            success = min(1.0, math.fsum(math.exp(solution["logprob"]) for solution in scored))
            row = {"solutions": scored, "success": success} | ({"lower_bound": True} if bound else {})
            rows.append({} if left_out else row)
        return rows


def exact_obstacle(settings: EvalSettings, benchmarks: Benchmarks, tokenizer: Any) -> str | None:
    """Return the reason why an evaluation cannot be exact, or None if it can."""
    if (
        settings.multi_turn
        or settings.top_k
        or settings.top_p < 1
        or settings.stop
        or not settings.temperature
    ):
        return "it takes no tools, top_k, top_p or stop, and needs a temperature above 0"
    for name, listed in benchmarks.items():
        problems = [problem for problem in listed if not problem.fault]
        if not scores_exactly(problems, settings.verifier, tokenizer):
            return (
                f"the correct completions of {name} cannot be listed for this model. If its answer column "
                "lists them all, pass --verifier exact_match"
            )
        if blank := [problem.id for problem in problems if not listed_solutions(problem, settings.verifier)]:
            return f"problem {blank[0]} of {name} has no answer"
    return None


def exact_rows(
    settings: EvalSettings,
    benchmarks: Benchmarks,
    load: Callable[[Saved, Lengths], Policy],
    temperatures: Sequence[float],
) -> dict[float, Rows]:
    """Return the rows of problems.jsonl at each temperature, with each problem's probability of `success`."""
    if settings.text_only:
        raise InputError("Exact scores need the model itself, which a server does not give.")
    files = read_model_files(settings.model, settings.trust_remote_code, settings.load_in_4bit)
    if obstacle := exact_obstacle(settings, benchmarks, files.tokenizer):
        raise InputError(f"The evaluation cannot be exact: {obstacle}.")
    for name, found in benchmarks.items():
        refuse_ungradable(name, [problem.fault for problem in found])
    render = PromptRenderer(files.tokenizer, settings.section(PromptSettings))
    listed = [(name, problem, render(problem)) for name, found in benchmarks.items() for problem in found]
    limit = settings.max_new_tokens or DEFAULT_NEW_TOKENS
    length = limit + max(len(prompt.tokens) for _, problem, prompt in listed if not problem.fault)
    policy = load(Saved(files), Lengths(limit, length))
    if policy.context_length and length > policy.context_length:
        raise InputError(
            f"A prompt and max_new_tokens exceed the model's context of {policy.context_length}."
        )
    problems = [problem for _, problem, _ in listed]
    scorer = ExactScorer(policy, problems, render, settings.verifier, limit, settings.micro_batch_tokens)
    rows = [problem_row(name, problem, prompt.messages) for name, problem, prompt in listed]
    return {
        temperature: [row | own for row, own in zip(rows, scores, strict=True)]
        for temperature, scores in zip(temperatures, scorer.score(temperatures), strict=True)
    }
