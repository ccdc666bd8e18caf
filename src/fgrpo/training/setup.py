"""Build a run's parts from its settings. Each part receives only the settings that it uses."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fgrpo.data.problem import distinct
from fgrpo.errors import InputError
from fgrpo.evaluation.exact import ExactScorer
from fgrpo.evaluation.forgetting import RareSet
from fgrpo.evaluation.store import EXACT_UP_TO
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.loading import (
    load_policy,
    policy_from_model,
    read_model_files,
)
from fgrpo.model.policy import Policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.saving import save_policy
from fgrpo.model.settings import PolicySettings, PromptSettings, RuntimeSettings
from fgrpo.objective.advantage import Rule
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.objective.terms import LossTerm, SimKO
from fgrpo.rollout.collector import RolloutCollector
from fgrpo.rollout.engine import Lengths, Trained, open_sampler
from fgrpo.rollout.graders import shaped_verifier
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.rollout.tools.toolbox import Toolbox
from fgrpo.rollout.tools.turns import Turns, with_observation
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.solutions import scores_exactly
from fgrpo.training.checkpoint import Checkpointer, Checkpoints
from fgrpo.training.curriculum import Curriculum, Mixture
from fgrpo.training.data import (
    Data,
    completion_limits,
    drop_long_prompts,
    longest_rollout,
    usable,
)
from fgrpo.training.dph import DPH
from fgrpo.training.folder import RunFolder
from fgrpo.training.health import Health
from fgrpo.training.heldout import HeldOutEvaluator, conditions
from fgrpo.training.learner import AdvantageEstimator, Learner, SamplerCorrection
from fgrpo.training.loop import Trainer
from fgrpo.training.memory import MemoryEstimate, check_memory
from fgrpo.training.monitor import BestCheckpoint, Monitor
from fgrpo.training.optimizer import Optimizer
from fgrpo.training.replay import Replay
from fgrpo.training.settings import (
    MonitorSettings,
    OptimizerSettings,
    RunSettings,
    SFTSettings,
    TrainSettings,
)
from fgrpo.training.sft import Demonstrations, SFTTrainer
from fgrpo.training.trackers import open_trackers
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)


class RunSetup:
    def __init__(
        self,
        settings: TrainSettings,
        folder: RunFolder,
        data: Data,
        verifier: Verifier,
        distributed: Distributed,
        toolbox: Toolbox | None = None,
        temperatures: Sequence[float] = (),
    ) -> None:
        """Load the model, and leave out the problems that cannot be graded or are too long."""
        self.folder, self.distributed, self._settings = folder, distributed, settings
        self.trust_remote_code = settings.trust_remote_code
        self._sft_done = distributed.broadcast(folder.sft_model.exists())
        self._limits = limits = completion_limits(data, settings)
        self._default_limit = None if settings.max_new_tokens or data.longest_completion else limits.default
        self._data = usable(data, verifier)

        self._memory: MemoryEstimate | None = None
        self._verifier, self._toolbox, self._temperatures = verifier, toolbox, temperatures
        self.borrows_adapter = False  # the caller goes on using its PeftModel
        self.base_dtype = None  # the precision of the starting model's files
        self.policy = policy = self._starting_policy()
        if self._memory:  # the sizes that it chose for this device
            sizes = {key: getattr(self._memory, key) for key in ("micro_batch_tokens", "sampling_batch_size")}
            self._settings = settings = settings.model_copy(update=sizes)
        self._render = render = PromptRenderer(
            policy.tokenizer, settings.section(PromptSettings), toolbox.schemas if toolbox else ()
        )
        if settings.best_k:
            self._check_keep_best(settings.best_k)
        if limit := settings.max_prompt_tokens:
            self._data = self._data.map(lambda problems: drop_long_prompts(problems, render, limit))
        lengths = [longest_rollout(s, render, limits.default, policy.context_length) for s in self._data.sets]
        self._rare = None
        if settings.rare_trajectories:
            trajectories = RareSet.read(Path(settings.rare_trajectories))
            trajectories.check_tokenizer(policy)
            self._rare = trajectories.rarest()
            lengths.append(self._rare.longest)
        self._longest = with_observation(max(lengths), toolbox, policy.context_length)
        if settings.engine == "vllm" and any(problems.generated for problems in data.train.values()):
            # Only a sample of the prompts was measured, and a server refuses what exceeds its limit.
            roomy = 2 * self._longest - min(s.problems[0].limit(limits.default) for s in data.sets)
            self._longest = min(roomy, policy.context_length or roomy)
        self._turns = None
        if toolbox:
            toolbox.check(problem for problems in self._data.sets for problem in problems.problems_to_check)
            # A held-out evaluation makes no more environments than a step needs.
            at_once = math.ceil(settings.prompts_per_step / distributed.world_size) * settings.group_size
            self._turns = Turns(toolbox, render, policy.stop_tokens, limits.default, self._longest, at_once)
        longest, self._demonstrations = self._longest, None
        if settings.sft_steps and not self._sft_done:
            self._demonstrations = Demonstrations(
                self._data.first,
                settings.solution_column,
                settings.for_source(next(iter(data.train))).verifier,
                policy,
                render,
                None if toolbox else verifier,
            )
            longest = max(longest, self._demonstrations.longest)
        order = settings.seed, SeedPurpose.DATA_ORDER
        self.mixture = Mixture(self._data.train, order, settings.data_weights, settings.skip_solved)
        no_sharing = detect_capabilities(policy, longest, settings.share_prefix)
        _describe(policy, self._data, no_sharing, distributed)

    def sft_trainer(self) -> SFTTrainer | None:
        """Return the supervised warm-up, unless there is none or it has already finished."""
        settings = self._settings
        if not self._demonstrations:
            return None
        self._demonstrations.check()
        return SFTTrainer(
            settings.section(SFTSettings),
            self._demonstrations,
            self.policy,
            Optimizer(self.policy, settings.section(OptimizerSettings), self.distributed),
            settings.seed,
            settings.save_every,
            settings.micro_batch_tokens,
            settings.activation_checkpointing,
            self.distributed,
        )

    @contextmanager
    def trainer(self, rule: Rule, callbacks: Callbacks | None = None) -> Iterator[Trainer]:
        """Yield the RL trainer, restored from the run's newest checkpoint if there is one."""
        settings, folder = self._settings, self.folder
        run, problems = settings.section(RunSettings), self._data.first.problems
        curriculum: Curriculum = self.mixture
        terms: list[LossTerm] = []
        if settings.dph_coef and settings.steps:
            terms.append(
                dph := DPH(curriculum, problems, settings, self.policy, self.distributed, folder.anchors)
            )
            curriculum = dph
        if settings.replay_coef:
            terms.append(Replay(settings, self.policy, self.distributed, folder.replay))
        learner = create_learner(self.policy, settings, self._limits.longest, self.distributed, terms)
        checkpoints = Checkpoints(
            folder.checkpoints, self.policy, learner.optimizer, self.distributed, settings.keep_checkpoints
        )
        checkpointer = Checkpointer(
            folder, checkpoints, curriculum, steps=settings.steps, save_every=settings.save_every
        )
        estimator = AdvantageEstimator(learner.objective, rule, self._limits.default)
        held = (self._memory.state, self._memory.update) if self._memory else ()
        trained, lengths = (
            Trained(self.policy, self.distributed, *held),
            Lengths(self._limits.longest, self._longest),
        )
        with (
            open_sampler(settings, trained, lengths, folder.path) as sampler,
            shaped_verifier(settings, self._verifier, self._toolbox) as shaped,
        ):
            if max_gap := getattr(sampler, "max_logprob_gap", None):  # a server's
                cap = settings.vllm_importance_sampling_cap
                learner.correction = SamplerCorrection(
                    max_gap, cap if settings.vllm_importance_sampling_correction else None
                )
            collector = RolloutCollector(
                self._render, sampler, self._verifier, self.distributed, self._turns, self._limits.default
            )
            monitor = self._monitor(collector, learner.objective.gamma_at, callbacks or Callbacks())
            monitor.callbacks.objects.update(
                model=self.policy.adapter or self.policy.model,
                processing_class=self.policy.tokenizer,
                optimizer=learner.optimizer.adamw,
            )
            collector = replace(collector, verifier=shaped)  # held-out evaluation needs only correctness
            yield Trainer(
                run,
                curriculum,
                collector,
                estimator,
                learner,
                monitor,
                checkpointer,
                settings.data_source,
                settings.max_staleness,
            )

    def _monitor(
        self, collector: RolloutCollector, gamma_at: Callable[[int], float], callbacks: Callbacks
    ) -> Monitor:
        settings, folder = self._settings, self.folder
        best = None
        if settings.best_k:
            save = partial(save_policy, self.policy)
            best = BestCheckpoint(folder, settings.best_k, settings.early_stopping_patience, save)
        return Monitor(
            settings.section(MonitorSettings),
            folder,
            settings.steps,
            gamma_at,
            self._held_out_evaluator(collector) if self._data.held_out else None,
            partial(self._rare.mean_rise, self.policy, settings.micro_batch_tokens) if self._rare else None,
            partial(open_trackers, settings.log_to, settings.model_dump(), folder.path),
            self.distributed,
            callbacks,
            best,
            Health(settings.model_dump(), self._default_limit),
        )

    def _starting_policy(self) -> Policy:
        settings, runtime = self._settings, self._settings.section(RuntimeSettings)
        source = str(self.folder.sft_model) if self._sft_done else settings.model
        if not (untrained := task_model(source)):
            files = read_model_files(source, runtime.trust_remote_code, runtime.load_in_4bit)
            self._memory = check_memory(settings, files, self._limits.longest)
            self.base_dtype = files.config.dtype if files.loaded is None else None
            self.borrows_adapter = files.loaded is not None and bool(files.lora)
            return load_policy(runtime, files, settings.section(PolicySettings), settings.seed)
        if settings.lora_rank or settings.load_in_4bit:
            raise InputError(f"{source} is a new model with random weights, so LoRA has nothing to adapt.")
        task, name = untrained
        context = max(len(problems.problems[0].prompt) for problems in self._data.sets) + self._limits.longest
        return policy_from_model(runtime, *task.create_model(name, context, settings.seed))

    def _is_exact(self) -> bool:
        verifier, tokenizer = self._settings.verifier, self.policy.tokenizer
        return not self._toolbox and scores_exactly(self._data.held_out_problems, verifier, tokenizer)

    def _check_keep_best(self, k: int) -> None:
        if not self._data.held_out:
            raise InputError("keep_best needs held-out problems. Set holdout or eval_data.")
        if self._is_exact():
            if k > EXACT_UP_TO:
                raise InputError(f"keep_best is pass@{k}, but exact scores go up to k = {EXACT_UP_TO}.")
        elif k > self._settings.eval_samples:
            raise InputError(f"keep_best is pass@{k}, so eval_samples must be at least {k}.")

    def _held_out_evaluator(self, collector: RolloutCollector) -> HeldOutEvaluator:
        settings, limit = self._settings, self._limits.default
        benchmarks = {name: distinct([*s.problems, *s.left_out]) for name, s in self._data.held_out.items()}
        scorer = None
        if self._is_exact():
            problems = [problem for listed in benchmarks.values() for problem in listed]
            limits = limit, settings.micro_batch_tokens
            scorer = ExactScorer(self.policy, problems, self._render, settings.verifier, *limits)
        return HeldOutEvaluator(
            self.folder,
            benchmarks,
            collector,
            settings.eval_samples,
            settings.eval_max_successes,
            settings.seed,
            settings.data_source,
            scorer,
            {**conditions(settings), "max_new_tokens": limit},
            settings.best_k,
            bool(self._default_limit),
            self._temperatures,
        )


def create_learner(
    policy: Policy,
    settings: TrainSettings,
    max_new_tokens: int,
    distributed: Distributed = SINGLE_PROCESS,
    terms: Sequence[LossTerm] = (),
) -> Learner:
    return Learner(
        policy,
        settings.section(ObjectiveSettings),
        settings.section(OptimizerSettings),
        max_new_tokens,
        settings.temperature,
        settings.updates_per_step,
        settings.micro_batch_tokens,
        settings.activation_checkpointing,
        distributed,
        [*terms, SimKO(settings)] if settings.parts.simko else terms,
        steps=settings.steps,
    )


def _describe(policy: Policy, data: Data, no_sharing: str | None, distributed: Distributed) -> None:
    held_out = f", {len(data.held_out_problems):,} held out" if data.held_out else ""
    if len(data.train) == 1:
        log.info("%s problems%s: %s.", f"{len(data.first.problems):,}", held_out, data.first.layout)
    for name, problems in data.train.items() if len(data.train) > 1 else ():
        log.info("%s has %s problems: %s.", name, f"{len(problems.problems):,}", problems.layout)
    weights = sum(weight.numel() for weight in policy.trainable().values())
    sharing = f"without prefix sharing, because {no_sharing}" if no_sharing else "with prefix sharing"
    ranks = distributed.world_size
    device = f"{ranks} {policy.device.type} processes" if ranks > 1 else policy.device
    precision = str(policy.dtype).removeprefix("torch.")
    log.info("Training %s parameters on %s in %s, %s.", f"{weights:,}", device, precision, sharing)
