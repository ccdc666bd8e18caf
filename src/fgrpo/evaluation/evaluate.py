"""Make or continue the evaluation of one model at one temperature, in its folder."""

import gc
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from fgrpo.config import PythonObject
from fgrpo.data.problem import Problem
from fgrpo.data.stored import READ_AS, stored_fault
from fgrpo.errors import InputError
from fgrpo.evaluation import resume, sampling, store
from fgrpo.evaluation.health import LimitHealth, checked
from fgrpo.evaluation.problems import Benchmarks, Problems, thinking_prompts
from fgrpo.evaluation.resume import regrade, stale_verdicts
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.sources import SourceSettings
from fgrpo.evaluation.summary import write_summary
from fgrpo.model.conversation import conversation, untokenized_prompt
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.engine import Lengths, Saved, open_sampler, swap_adapter, weights_identity
from fgrpo.rollout.graders import open_graders
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS, ToolSettings
from fgrpo.rollout.tools.toolbox import Toolbox
from fgrpo.rollout.tools.turns import Turns, with_observation
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.runtime.machine import release_gpu_memory
from fgrpo.runtime.progress import progress
from fgrpo.storage.files import scan_rows
from fgrpo.storage.folders import write_config
from fgrpo.tasks.registry import create_verifier
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import GRADER_VERSION
from fgrpo.verifiers.verifier import Verifier, refuse_ungradable

log = logging.getLogger(__name__)

Rows = list[dict[str, Any]]
_REQUEST_SIZE = 64  # samples that are stored together, and environments at once, if no batch size is set


class Further(NamedTuple):
    """More samples for some of an evaluation's problems. Its own scores do not use them."""

    problems: Collection[tuple[str, str]]  # by benchmark and id
    samples: int


class _Loaded(NamedTuple):
    weights: Any
    model: str
    max_model_len: int
    sampler: Any


class Evaluator:
    """Keeps a model loaded, or its vLLM server running, and the verifier, from one evaluation to the next."""

    def __init__(
        self,
        temperatures: Sequence[float] = (),
        callbacks: Callbacks | None = None,
        distributed: Distributed = SINGLE_PROCESS,
        planned: int = 0,
        later: Sequence[Problem] = (),
    ) -> None:
        """`temperatures` are those that will be asked for, which exact scoring computes in one pass.

        `planned` is the sum of problems times `samples` over all evaluations, from which the time left comes.
        A server is given room for the `later` problems too, so that it need not be started again for them.
        """
        self._temperatures, self._distributed = temperatures, distributed
        self.callbacks = callbacks or Callbacks()
        self._model_stack, self._grader_stack, self._stack = ExitStack(), ExitStack(), ExitStack()
        self._loaded: _Loaded | None = None
        self._grading: tuple[Any, Verifier, Toolbox | None] | None = None
        self._faults: dict[str, tuple[Sequence[Problem], list[str | None]]] = {}
        self._exact: tuple[str, Benchmarks, dict[float, Rows]] = ("", {}, {})
        self._announced = False
        self._later, self._longest_later = later, 0
        self._planned, self._drawn = planned, 0
        self._settled: dict[str, float] = {}  # by folder, the planned samples that are drawn or not needed

    def __enter__(self) -> Self:
        shown = self._distributed.is_main and self._planned > 0
        self._advance = self._stack.enter_context(progress("sampling", 0, self._planned, shown, percent=True))
        self._stack.enter_context(self._grader_stack)
        self._stack.callback(self.unload)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def unload(self) -> None:
        held, self._loaded = self._loaded is not None, None
        self._model_stack.close()
        if held:
            gc.collect()  # a policy refers to itself, and its memory is needed for the next one
            release_gpu_memory()

    def settle(self, out: Path | str, samples: float, timed: bool = True) -> None:
        """Count so many of an evaluation's planned samples as done."""
        before = self._settled.get(str(out), 0)
        self._settled[str(out)] = max(before, samples)
        self._advance(f"{self._drawn:,} samples drawn" * bool(self._drawn), max(0, samples - before), timed)

    def run(
        self,
        settings: EvalSettings,
        problems: Problems,
        check_limit: bool = False,
        further: Further | None = None,
        warn: bool = True,
        **changes: Any,
    ) -> store.Evaluation:
        """Make or continue an evaluation, and write its summary. `changes` replace some of the settings.

        `settings` must have a token limit. With `check_limit`, one that cuts off many samples is refused.
        """
        settings, distributed = settings.model_copy(update=changes), self._distributed
        if distributed.is_main:
            with resume.open_evaluation(settings, problems.benchmarks) as (folder, config, stored):
                if settings.exact:
                    evaluation = self._score_exactly(folder, settings, config, stored, problems.benchmarks)
                else:
                    unfinished = resume.while_extending(config, stored)
                    if stored:
                        _regrade(folder, settings, unfinished, stored, problems.benchmarks)
                    evaluation = self._sample(folder, settings, unfinished, problems, check_limit, further)
                    if unfinished != config and not self.callbacks.should_stop:
                        write_config(folder, store.KIND, config)
                        evaluation = store.read_evaluation(folder)
                write_summary(evaluation, warn)
            self.settle(settings.out, problems.size * settings.samples)
            return distributed.broadcast(evaluation)
        # The other ranks sample and grade what the main process requests, and never touch the folder.
        if not settings.exact:
            settings = settings.model_copy(update=distributed.broadcast({}))
            for _ in self._draw(settings, *self._graders(settings), []):
                pass
        return distributed.broadcast(store.Evaluation(Path(), {}, {}))

    def _graders(self, settings: EvalSettings) -> tuple[Verifier, Toolbox | None]:
        sections = VerifierSettings, ToolSettings, SourceSettings
        key = [vars(settings.section(section)) for section in sections], settings.seed
        if not self._grading or self._grading[0] != key:
            self._grading, self._faults = None, {}
            self._grader_stack.close()
            self._grading = key, *self._grader_stack.enter_context(open_graders(settings, settings.seed))
        return self._grading[1:]

    def _checked_faults(self, name: str, problems: Sequence[Problem], verifier: Verifier) -> list[str | None]:
        if name not in self._faults or self._faults[name][0] is not problems:
            self._faults[name] = problems, verifier.faults([problem.attempt() for problem in problems])
        refuse_ungradable(name, faults := self._faults[name][1])
        return faults

    def _announce(self, verifier: str) -> None:
        if not self._announced:
            log.info("Verifier: %s", verifier)
        self._announced = True

    def _sampler(self, settings: EvalSettings, model: Saved | None, lengths: Lengths) -> Any:
        weights = model and (weights_identity(settings, model.files), settings.engine)
        held = self._loaded
        if not (model and held and held.weights == weights and held.max_model_len >= lengths.max_model_len):
            held = None  # or its memory could not be freed
            self.unload()
            opened = open_sampler(settings, model, lengths, Path(settings.out).expanduser())
            held = _Loaded(
                weights, settings.model, lengths.max_model_len, self._model_stack.enter_context(opened)
            )
        elif held.model != settings.model:
            swap_adapter(settings, held.sampler, model.files)
        self._loaded, sampler = held._replace(model=settings.model), held.sampler
        sampler.temperature, sampler.max_new_tokens = settings.temperature, lengths.max_new_tokens
        return sampler

    def _score_exactly(
        self,
        folder: Path,
        settings: EvalSettings,
        config: Mapping[str, Any],
        stored: Mapping[str, Any] | None,
        benchmarks: Benchmarks,
    ) -> store.Evaluation:
        from fgrpo.evaluation.exact import exact_rows  # which loads torch

        problems = [problem for listed in benchmarks.values() for problem in listed]
        self._announce(settings.verifier or ", ".join(dict.fromkeys(str(p.verifier) for p in problems)))
        faults = [stored_fault(row) for _, row in scan_rows(folder / store.PROBLEMS)]
        if stored and stored["grader_version"] == GRADER_VERSION and faults == [p.fault for p in problems]:
            return store.read_evaluation(folder)
        model, scored, rows = self._exact
        if model != settings.model or scored is not benchmarks or settings.temperature not in rows:
            temperatures = sorted({settings.temperature, *filter(None, self._temperatures)})
            load = partial(self._sampler, settings.model_copy(update={"engine": "local"}))
            rows = exact_rows(settings, benchmarks, lambda *given: load(*given).policy, temperatures)
            self._exact = settings.model, benchmarks, rows
        return sampling.record(folder, config, rows[settings.temperature])

    def _sample(
        self,
        folder: Path,
        settings: EvalSettings,
        config: Mapping[str, Any],
        problems: Problems,
        check_limit: bool,
        further: Further | None,
    ) -> store.Evaluation:
        stored = resume.stored_verdicts(folder)
        rows, requests, failures, allowed = [], [], [], 0
        self._distributed.broadcast(settings.model_dump(include={"max_new_tokens", "extract_gold"}))
        verifier, toolbox = self._graders(settings)
        for name, listed in problems.benchmarks.items():
            for problem, fault in zip(listed, self._checked_faults(name, listed, verifier), strict=True):
                rows.append(store.problem_row(name, problem, conversation(problem, settings)))
                have, samples = stored[name, problem.id], config["samples"]
                if further and (name, problem.id) in further.problems:
                    samples = max(samples, further.samples)
                request = sampling.sample_request(
                    name, problem, samples, settings.seed, settings.max_successes, have
                )
                if not fault:
                    requests.append(request)
                    allowed += samples
                elif have:  # earlier graders took it, and its samples must not count
                    rows[-1][READ_AS]["fault"] = fault
                elif not problem.fault:
                    failures.append(store.failure_row(name, problem, request.indices, fault))
        if toolbox:
            toolbox.check(request.problem for request in requests)
        self._announce(verifier.describe([request.problem.attempt() for request in requests]))
        requests, limit = [request for request in requests if request.indices], None
        if check_limit and not (folder / store.SUMMARY).exists():
            certain = min(config["samples"], settings.max_successes or config["samples"])
            limit = LimitHealth(config["max_new_tokens"], requests, certain)
            requests = limit.ordered(requests)
        done = sum(map(len, stored.values()))
        with closing(self._draw(settings, verifier, toolbox, requests)) as drawn:
            watch = self._watcher(settings.out, requests, done, allowed)
            return sampling.record(folder, config, rows, checked(drawn, done > 0, limit), failures, watch)

    def _watcher(
        self, out: str, requests: Sequence[GroupRequest], done: int, allowed: int
    ) -> Callable[[Sequence[Group], store.SampleCounter], bool]:
        """Return what shows each stored batch as progress and to the callbacks, and says whether to stop."""
        most = done + sum(len(request.indices) for request in requests)
        # Until a problem has verdicts, it is expected to need as many samples as those that have some.
        left: dict[tuple[str, str], int] = {}
        stops_early, first, to_come = any(request.max_successes for request in requests), done, 0

        def watch(batch: Sequence[Group], counter: store.SampleCounter) -> bool:
            nonlocal done, to_come
            for group in batch:
                to_come += group.likely_left - left.get(key := (group.source, group.problem.id), 0)
                left[key], done = group.likely_left, done + len(group.indices)
            total = first + (done - first + to_come) * len(requests) / len(left) if stops_early else most
            loading = not self._drawn
            self._drawn += sum(len(group.indices) for group in batch)
            self.settle(out, allowed * done / total, timed=not loading)
            if self.callbacks:
                self.callbacks.log(logs := counter.progress() | {"total": most}, logs["samples"])
            if self.callbacks.should_stop:
                log.warning("A callback stopped the evaluation. The same call continues it.")
            return self.callbacks.should_stop

        return watch

    def _draw(
        self,
        settings: EvalSettings,
        verifier: Verifier,
        toolbox: Toolbox | None,
        requests: Sequence[GroupRequest],
    ) -> Any:
        draw = partial(
            self._from_server if settings.text_only else self._from_model, settings, verifier, toolbox
        )
        # One vLLM server samples everything, so the other ranks have no work.
        distributed = SINGLE_PROCESS if settings.engine == "vllm" else self._distributed
        return sampling.sharded(draw, requests, settings.sampling_batch_size or _REQUEST_SIZE, distributed)

    def _from_server(
        self,
        settings: EvalSettings,
        verifier: Verifier,
        toolbox: Toolbox | None,
        requests: Sequence[GroupRequest],
    ) -> sampling.Batches:
        if toolbox or isinstance(settings.model, PythonObject):
            raise InputError(
                "Tools, an environment or a loaded model need token ids from the server: add --engine vllm."
            )
        if requests:
            sampler = self._sampler(settings, None, Lengths(settings.max_new_tokens or DEFAULT_NEW_TOKENS, 0))
            render = partial(untokenized_prompt, settings=settings.section(PromptSettings))
            yield from sampling.stream(RolloutCollector(render, sampler, verifier), requests)

    def _from_model(
        self,
        settings: EvalSettings,
        verifier: Verifier,
        toolbox: Toolbox | None,
        requests: Sequence[GroupRequest],
    ) -> sampling.Batches:
        if not requests:  # the model is then not even loaded
            return
        from fgrpo.model.loading import read_model_files  # sampling from a server never loads torch
        from fgrpo.model.policy import find_context_length
        from fgrpo.model.prompts import PromptRenderer

        files = read_model_files(settings.model, settings.trust_remote_code, settings.load_in_4bit)
        render = PromptRenderer(
            files.tokenizer, settings.section(PromptSettings), toolbox.schemas if toolbox else ()
        )
        limit, size = (
            settings.max_new_tokens or DEFAULT_NEW_TOKENS,
            settings.sampling_batch_size or _REQUEST_SIZE,
        )
        context = find_context_length(files.config.get_text_config())
        fitting, too_long, longest, total = [], [], list[int](), 0
        for request in requests:
            prompt = render(request.problem)
            if context and (length := len(prompt.tokens)) + request.problem.limit(limit) > context:
                error = f"a prompt of {length} tokens and max_new_tokens exceed a context of {context}"
                too_long.append(
                    Group(request.problem, prompt, [], [], request.indices, request.source, error)
                )
            else:
                fitting.append(request)
                longest = max(longest, prompt.tokens, key=len)
                total = max(total, len(prompt.tokens) + request.problem.limit(limit))
        if not fitting:
            yield too_long
            return
        if self._later:
            self._longest_later = max(len(render(p).tokens) + p.limit(limit) for p in self._later)
            self._later = ()
        lengths = Lengths(
            max(request.problem.limit(limit) for request in fitting),
            with_observation(max(total, self._longest_later), toolbox, context),
        )
        turns = None
        if toolbox:
            turns = Turns(toolbox, render, files.stop_tokens(), limit, lengths.max_model_len, size)
        sampler = self._sampler(settings, Saved(files, longest), lengths)
        collector = RolloutCollector(render, sampler, verifier, turns=turns, max_new_tokens=limit)
        yield too_long
        yield from sampling.stream(collector, sampling.split_requests(fitting, size))


def _regrade(
    folder: Path,
    settings: EvalSettings,
    config: Mapping[str, Any],
    stored: Mapping[str, Any],
    benchmarks: Benchmarks,
) -> None:
    if not (stale := stale_verdicts(stored, config, folder)):
        return
    listed = [(name, problem) for name, problems in benchmarks.items() for problem in problems]
    # A server's samples have the opening of their reasoning in their own text.
    opens = thinking_prompts(settings.model, settings.section(PromptSettings), settings.trust_remote_code)
    with create_verifier(settings) as verifier:
        regrade(folder, listed, verifier, stale, thinking=None if settings.text_only else opens)
    write_config(folder, store.KIND, config)
