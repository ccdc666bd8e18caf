"""Build a run's parts from its settings. Each part receives only the settings that it uses."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from fgrpo.config import PythonObject
from fgrpo.data.problem import ProblemSet, distinct
from fgrpo.data.sources import source_name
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
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.rollout.tools.toolbox import Toolbox
from fgrpo.rollout.tools.turns import Turns, with_observation
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.solutions import scores_exactly
from fgrpo.training.checkpoint import Checkpointer, Checkpoints
from fgrpo.training.data import (
    Curriculum,
    Data,
    ShuffledEpochs,
    completion_limit,
    drop_long_prompts,
    longest_rollout,
    usable,
)
from fgrpo.training.dph import DPH
from fgrpo.training.folder import RunFolder
from fgrpo.training.heldout import HeldOutEvaluator, conditions
from fgrpo.training.learner import AdvantageEstimator, Learner, SamplerCorrection
from fgrpo.training.loop import Trainer
from fgrpo.training.memory import MemoryEstimate, check_memory
from fgrpo.training.monitor import BestCheckpoint, Monitor
from fgrpo.training.optimizer import Optimizer
from fgrpo.training.settings import (
    MonitorSettings,
    OptimizerSettings,
    RunSettings,
    SFTSettings,
    TrainSettings,
)
from fgrpo.training.sft import Demonstrations, SFTTrainer
from fgrpo.training.trackers import open_trackers
from fgrpo.verifiers.shaping import ShapedVerifier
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
    ) -> None:
        """Load the model, and leave out the problems that cannot be graded or are too long."""
        self.folder, self.distributed, self._settings = folder, distributed, settings
        self.trust_remote_code = settings.trust_remote_code
        self._sft_done = distributed.broadcast(folder.sft_model.exists())
        self._max_new_tokens = completion_limit(data.train, settings.max_new_tokens, settings.overlong_buffer)
        self._default_limit = (
            None if settings.max_new_tokens or data.train.longest_completion else self._max_new_tokens
        )
        self._data = usable(data, verifier)

        self._memory: MemoryEstimate | None = None
        self._verifier, self._toolbox = verifier, toolbox
        self.borrows_adapter = False  # the caller goes on using its PeftModel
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
        lengths = [
            longest_rollout(s, render, self._max_new_tokens, policy.context_length) for s in self._data.sets
        ]
        self._rare = None
        if settings.rare_trajectories:
            trajectories = RareSet.read(Path(settings.rare_trajectories))
            trajectories.check_tokenizer(policy)
            self._rare = trajectories.rarest()
            lengths.append(self._rare.longest)
        self._longest = with_observation(max(lengths), toolbox, policy.context_length)
        if settings.engine == "vllm" and data.train.generated:
            # Only a sample of the prompts was measured, and a server refuses what exceeds its limit.
            roomy = 2 * self._longest - self._max_new_tokens
            self._longest = min(roomy, policy.context_length or roomy)
        self._turns = None
        if toolbox:
            toolbox.check(problem for problems in self._data.sets for problem in problems.problems_to_check)
            # A held-out evaluation makes no more environments than a step needs.
            at_once = math.ceil(settings.prompts_per_step / distributed.world_size) * settings.group_size
            self._turns = Turns(
                toolbox, render, policy.stop_tokens, self._max_new_tokens, self._longest, at_once
            )
        longest, self._demonstrations = self._longest, None
        if settings.sft_steps and not self._sft_done:
            self._demonstrations = Demonstrations(
                self._data.train,
                settings.solution_column,
                settings.verifier,
                policy,
                render,
                None if toolbox else verifier,
            )
            longest = max(longest, self._demonstrations.longest)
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
        run, problems = settings.section(RunSettings), self._data.train.problems
        curriculum: Curriculum = ShuffledEpochs(problems, (settings.seed, SeedPurpose.DATA_ORDER))
        terms = []
        if settings.dph_coef and settings.steps:
            terms.append(
                dph := DPH(curriculum, problems, settings, self.policy, self.distributed, folder.anchors)
            )
            curriculum = dph
        learner = create_learner(self.policy, settings, self._max_new_tokens, self.distributed, terms)
        checkpoints = Checkpoints(
            folder.checkpoints, self.policy, learner.optimizer, self.distributed, settings.keep_checkpoints
        )
        checkpointer = Checkpointer(
            folder, checkpoints, curriculum, steps=settings.steps, save_every=settings.save_every
        )
        estimator = AdvantageEstimator(learner.objective, rule, self._max_new_tokens)
        held = (self._memory.state, self._memory.update) if self._memory else ()
        trained, lengths = (
            Trained(self.policy, self.distributed, *held),
            Lengths(self._max_new_tokens, self._longest),
        )
        with (
            open_sampler(settings, trained, lengths, folder.path) as sampler,
            self._shaped_verifier() as shaped,
        ):
            if max_gap := getattr(sampler, "max_logprob_gap", None):  # a server's
                cap = settings.vllm_importance_sampling_cap
                learner.correction = SamplerCorrection(
                    max_gap, cap if settings.vllm_importance_sampling_correction else None
                )
            collector = RolloutCollector(self._render, sampler, self._verifier, self.distributed, self._turns)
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
                settings.max_staleness,
            )

    def _shaped_verifier(self) -> AbstractContextManager[Verifier | ShapedVerifier]:
        """Beside a verifier that the user has named, an environment's reward is one more shaping term."""
        settings, rewards = self._settings, [*self._settings.rewards]
        if settings.verifier and self._toolbox and (own := self._toolbox.reward):
            rewards.append(PythonObject(f"{own}=1", own.value))
        return ShapedVerifier(self._verifier, rewards, settings) if rewards else nullcontext(self._verifier)

    def _monitor(
        self, collector: RolloutCollector, gamma_at: Callable[[int], float], callbacks: Callbacks
    ) -> Monitor:
        settings, folder, held_out = self._settings, self.folder, self._data.held_out
        best = None
        if settings.best_k:
            save = partial(save_policy, self.policy)
            best = BestCheckpoint(folder, settings.best_k, settings.early_stopping_patience, save)
        return Monitor(
            settings.section(MonitorSettings),
            folder,
            settings.steps,
            gamma_at,
            self._held_out_evaluator(held_out, collector) if held_out else None,
            partial(self._rare.mean_rise, self.policy, settings.micro_batch_tokens) if self._rare else None,
            partial(open_trackers, settings.log_to, settings.model_dump(), folder.path),
            self.distributed,
            callbacks,
            best,
            self._default_limit,
        )

    def _starting_policy(self) -> Policy:
        settings, runtime = self._settings, self._settings.section(RuntimeSettings)
        source = str(self.folder.sft_model) if self._sft_done else settings.model
        if not (untrained := task_model(source)):
            files = read_model_files(source, runtime.trust_remote_code, runtime.load_in_4bit)
            self._memory = check_memory(settings, files, self._max_new_tokens)
            self.borrows_adapter = files.loaded is not None and bool(files.lora)
            return load_policy(runtime, files, settings.section(PolicySettings), settings.seed)
        if settings.lora_rank or settings.load_in_4bit:
            raise InputError(f"{source} is a new model with random weights, so LoRA has nothing to adapt.")
        task, name = untrained
        context = max(len(problems.problems[0].prompt) for problems in self._data.sets) + self._max_new_tokens
        return policy_from_model(runtime, *task.create_model(name, context, settings.seed))

    def _is_exact(self, held_out: ProblemSet) -> bool:
        verifier, tokenizer = self._settings.verifier, self.policy.tokenizer
        return not self._toolbox and scores_exactly(held_out.problems_to_check, verifier, tokenizer)

    def _check_keep_best(self, k: int) -> None:
        if not self._data.held_out:
            raise InputError("keep_best needs held-out problems. Set holdout or eval_data.")
        if self._is_exact(self._data.held_out):
            if k > EXACT_UP_TO:
                raise InputError(f"keep_best is pass@{k}, but exact scores go up to k = {EXACT_UP_TO}.")
        elif k > self._settings.eval_samples:
            raise InputError(f"keep_best is pass@{k}, so eval_samples must be at least {k}.")

    def _held_out_evaluator(self, held_out: ProblemSet, collector: RolloutCollector) -> HeldOutEvaluator:
        settings, problems = self._settings, distinct([*held_out.problems, *held_out.left_out])
        scorer = None
        if self._is_exact(held_out):
            limits = self._max_new_tokens, settings.micro_batch_tokens
            scorer = ExactScorer(self.policy, problems, self._render, settings.verifier, *limits)
        return HeldOutEvaluator(
            self.folder,
            source_name(held_out.source),
            problems,
            collector,
            settings.eval_samples,
            settings.eval_max_successes,
            settings.seed,
            settings.data,
            scorer,
            {**conditions(settings), "max_new_tokens": self._max_new_tokens},
            settings.best_k,
            bool(self._default_limit),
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
    )


def _describe(policy: Policy, data: Data, no_sharing: str | None, distributed: Distributed) -> None:
    held_out = f", {len(data.held_out.problems):,} held out" if data.held_out else ""
    log.info("%s problems%s: %s.", f"{len(data.train.problems):,}", held_out, data.train.layout)
    weights = sum(weight.numel() for weight in policy.trainable().values())
    sharing = f"without prefix sharing, because {no_sharing}" if no_sharing else "with prefix sharing"
    ranks = distributed.world_size
    device = f"{ranks} {policy.device.type} processes" if ranks > 1 else policy.device
    precision = str(policy.dtype).removeprefix("torch.")
    log.info("Training %s parameters on %s in %s, %s.", f"{weights:,}", device, precision, sharing)
