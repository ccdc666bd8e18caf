"""Every setting of a run. The keys are flat: a recipe key, a flag and a keyword argument share one name."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fgrpo.config import Affects, Holds, Settings, as_list
from fgrpo.data.settings import ColumnSettings
from fgrpo.evaluation.sources import SourceSettings
from fgrpo.model.settings import PolicySettings, PromptSettings, RuntimeSettings
from fgrpo.objective.settings import CORRECTNESS_ONLY, FOCAL, ObjectiveSettings, matched_rate
from fgrpo.rollout.settings import (
    DEFAULT_NEW_TOKENS,
    EngineSettings,
    SamplingSettings,
    ServerSettings,
    ToolSettings,
)
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.sources import name_of, task_limit
from fgrpo.verifiers.settings import RewardSettings, VerifierSettings

LORA_RATES = {"lr": 1e-5, "sft_lr": 2e-4}
# Their papers make several updates per batch, without which the ratio is 1 and nothing is ever clipped.
_OFF_POLICY = ("dapo", "cispo", "gspo")
_WITH_DAPOS_SAMPLING = ("dapo", "cispo")  # dynamic sampling and overlong shaping
_OVERLONG_SHARE = 5  # DAPO's buffer is 4,096 of 20,480 tokens


def is_due(step: int, every: int, last: int) -> bool:
    """Return whether periodic work happens at this step. It always does at the last, even if `every` is 0."""
    return step == last or (every > 0 and step % every == 0)


class RunSettings(Settings):
    """Run"""

    data: Annotated[str | list[str], Affects.PROBLEMS, Holds.SOURCE] = Field(min_length=1)
    """The training problems: files, hub datasets NAME[:CONFIG][@SPLIT], or tasks such as countdown:4."""
    out: Annotated[str, Affects.OUTPUT] = Field(min_length=1)
    """The output folder."""
    steps: Annotated[int, Affects.OUTPUT] = Field(100, ge=0)
    """The number of training steps. Each samples a batch and learns from it."""
    epochs: Annotated[float | None, Affects.OUTPUT] = Field(None, gt=0)
    """Sets steps, so that they cover the training problems this many times."""
    prompts_per_step: Annotated[int, Affects.LEARNING] = Field(8, ge=1)
    """Problems per batch."""
    group_size: Annotated[int, Affects.LEARNING] = Field(8, ge=2)
    """Rollouts per problem."""
    negligible_weight: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0, le=1)
    """Groups below this share of the batch's largest weight are trained on at random, without bias."""
    updates_per_step: Annotated[int, Affects.LEARNING] = Field(1, ge=1)
    """Mini-batch updates per batch. Clipping acts from the second on, so DAPO, CISPO and GSPO take 4."""
    dynamic_sampling: Annotated[bool, Affects.LEARNING] = False
    """Replace groups that are all right or all wrong. It is on in DAPO and CISPO."""
    dynamic_sampling_rounds: Annotated[int, Affects.LEARNING] = Field(10, ge=1)
    """The maximum number of batches that dynamic sampling draws for one step."""
    max_prompt_tokens: Annotated[int | None, Affects.PROBLEMS] = Field(None, ge=1)
    """Leave out problems whose prompts have more tokens than this, with a warning."""
    seed: Annotated[int, Affects.START] = Field(0, ge=0, lt=2**32)
    """The random seed for the data order, the rollouts and any new weights."""
    inherit: Annotated[bool, Affects.OUTPUT] = True
    """If the model is a run, use its verifier, prompts, tools and token limit wherever you set none."""

    @property
    def batch_rollouts(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def max_rounds(self) -> int:
        """The number of batches that one step may draw."""
        return self.dynamic_sampling_rounds if self.dynamic_sampling else 1


class CurriculumSettings(Settings):
    """Drawing problems"""

    data_weights: Annotated[list[Annotated[float, Field(gt=0)]], Affects.PROBLEMS] = Field(
        default_factory=list
    )
    """Each source's share of the problems that are drawn, as in 3 1. By default that follows their sizes."""
    skip_solved: Annotated[int, Affects.LEARNING] = Field(0, ge=0)
    """A problem sits out an epoch for each group in a row that was all correct, up to this many epochs."""
    success_rates: Annotated[str | None, Affects.PROBLEMS, Holds.FILE] = None
    """An evaluation of the training problems. Only those within the next two bounds are trained on."""
    min_success_rate: Annotated[float, Affects.PROBLEMS] = Field(0.0, ge=0, le=1)
    """Leave out the problems whose success rate in success_rates is below this."""
    max_success_rate: Annotated[float, Affects.PROBLEMS] = Field(1.0, ge=0, le=1)
    """Leave out the problems whose success rate in success_rates is above this."""


class OptimizerSettings(Settings):
    """Optimizer"""

    lr: Annotated[float, Affects.LEARNING] = Field(1e-6, ge=0)
    """AdamW's learning rate. With LoRA the default is 1e-5."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit"], Affects.LEARNING | Affects.START] = "adamw"
    """adamw_8bit keeps AdamW's state in 8 bits, through bitsandbytes."""
    lr_matching_gamma: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0)
    """A control run: scale lr down as much as this gamma shrinks advantages. gamma then defaults to 0."""
    lr_warmup_steps: Annotated[int, Affects.LEARNING] = Field(0, ge=0)
    """Steps over which the learning rate rises to lr."""
    lr_scheduler: Annotated[Literal["constant", "linear", "cosine"], Affects.LEARNING] = "constant"
    """After the warm-up, the learning rate stays at lr, or falls towards 0 at the last step."""
    weight_decay: Annotated[float, Affects.LEARNING | Affects.START] = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Affects.LEARNING | Affects.START] = Field(1.0, gt=0)
    """The gradient's norm is clipped to this value."""

    @property
    def peak_lr(self) -> float:
        return self.lr * matched_rate(self.lr_matching_gamma) if self.lr_matching_gamma else self.lr


class OffPolicySettings(Settings):
    """Training on vLLM's rollouts"""

    max_staleness: Annotated[int, Affects.LEARNING | Affects.SPEED] = Field(0, ge=0)
    """How many steps sampling may run ahead of training. With 0, every rollout has the newest weights."""
    vllm_importance_sampling_correction: Annotated[bool, Affects.LEARNING | Affects.SPEED] = True
    """Weight each token's loss by the trainer's probability over the server's, up to the cap."""
    vllm_importance_sampling_cap: Annotated[float, Affects.LEARNING | Affects.SPEED] = Field(2.0, ge=1)
    """The largest importance weight."""


class SFTSettings(Settings):
    """Supervised warm-up"""

    sft_steps: Annotated[int, Affects.START] = Field(0, ge=0)
    """Steps of supervised fine-tuning before RL, on the training problems' solutions."""
    sft_batch_size: Annotated[int, Affects.START] = Field(32, ge=1)
    """Problems per supervised step."""
    sft_lr: Annotated[float, Affects.START] = Field(2e-5, gt=0)
    """The supervised learning rate. The default is 2e-4 with LoRA, and 1e-3 for a task's new model."""
    solution_column: Annotated[str | None, Affects.START] = None
    """The column with the solutions. By default it is detected, and without one the answers are used."""


class MonitorSettings(Settings):
    """Evaluation, logs and checkpoints"""

    eval_data: Annotated[str | list[str] | None, Affects.PROBLEMS, Holds.SOURCE] = None
    """The held-out problems, from one source or several. A generated task gives its test split."""
    holdout: Annotated[int | None, Affects.PROBLEMS] = Field(None, ge=0)
    """Problems to hold out of each source. Without eval_data, a source of 200 gives a tenth, up to 100."""
    eval_every: Annotated[int, Affects.OUTPUT] = Field(50, ge=0)
    """Steps between evaluations. With 0, the run is evaluated only at its start and end."""
    eval_at_start: Annotated[bool, Affects.OUTPUT] = True
    """Evaluate before the first step too."""
    eval_samples: Annotated[int, Affects.SAMPLING | Affects.OUTPUT] = Field(8, ge=1)
    """Samples per held-out problem, which is also the largest k. Exact scoring takes no samples."""
    eval_max_successes: Annotated[int | None, Affects.SAMPLING | Affects.OUTPUT] = Field(None, ge=2)
    """Stop sampling a held-out problem at this many correct samples. pass@k stays unbiased."""
    eval_limit: Annotated[int | None, Affects.PROBLEMS] = Field(None, ge=1)
    """Evaluate only the first N held-out problems."""
    rare_trajectories: Annotated[str | None, Affects.PROBLEMS, Holds.FILE] = None
    """A folder from `fgrpo forgetting`, whose rare trajectories' NLL rise is measured at each evaluation."""
    save_every: Annotated[int, Affects.OUTPUT] = Field(50, ge=0)
    """Steps between checkpoints; the last step has one too. With 0, only an interruption saves one."""
    keep_checkpoints: Annotated[int, Affects.OUTPUT] = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    keep_best: Annotated[str | None, Affects.LEARNING] = Field(None, pattern=r"^pass@[1-9]\d*$")
    """Also keep, in best/, the evaluated step with the highest held-out score, such as pass@8."""
    early_stopping_patience: Annotated[int | None, Affects.LEARNING | Affects.OUTPUT] = Field(None, ge=1)
    """Stop after this many evaluations in a row that do not improve on keep_best's score."""
    log_groups: Annotated[int, Affects.OUTPUT] = Field(1, ge=0)
    """How many groups per step have their rollouts written to rollouts.jsonl."""
    log_completions: Annotated[bool, Affects.OUTPUT] = False
    """Show a few of each step's completions in the terminal, and send them to the trackers."""
    num_completions_to_print: Annotated[int, Affects.OUTPUT] = Field(2, ge=0)
    """How many completions the terminal shows at each step, with log_completions."""
    log_to: Annotated[list[Literal["tensorboard", "wandb", "trackio"]], Affects.OUTPUT] = Field(
        default_factory=list
    )
    """Trackers to log to, besides the run's own files."""
    idle_steps: Annotated[int, Affects.OUTPUT] = Field(10, ge=1)
    """Warn after this many steps in a row with no active group, or at the end of a shorter run with none."""
    stop_on_collapse: Annotated[bool, Affects.OUTPUT] = True
    """Stop if the success rate falls below a quarter of what it was, and keep the last good checkpoint."""

    @property
    def best_k(self) -> int | None:
        return int(self.keep_best.removeprefix("pass@")) if self.keep_best else None


class HubSettings(Settings):
    """Hugging Face Hub"""

    push_to_hub: Annotated[bool, Affects.OUTPUT] = False
    """Upload the trained model and its model card when the run ends."""
    hub_model_id: Annotated[str | None, Affects.OUTPUT] = None
    """The repository, as OWNER/NAME. The default is the output folder's name, in your account."""
    hub_private_repo: Annotated[bool, Affects.OUTPUT] = True
    """Upload only to a private repository."""


TRAIN_SECTIONS = (
    RunSettings,
    SourceSettings,
    CurriculumSettings,
    PolicySettings,
    RuntimeSettings,
    ObjectiveSettings,
    OptimizerSettings,
    SamplingSettings,
    EngineSettings,
    ServerSettings,
    OffPolicySettings,
    PromptSettings,
    ColumnSettings,
    VerifierSettings,
    RewardSettings,
    ToolSettings,
    MonitorSettings,
    SFTSettings,
    HubSettings,
)


class TrainSettings(
    HubSettings,
    SFTSettings,
    MonitorSettings,
    ToolSettings,
    RewardSettings,
    VerifierSettings,
    ColumnSettings,
    PromptSettings,
    OffPolicySettings,
    ServerSettings,
    EngineSettings,
    SamplingSettings,
    OptimizerSettings,
    ObjectiveSettings,
    RuntimeSettings,
    PolicySettings,
    CurriculumSettings,
    SourceSettings,
    RunSettings,
):
    @field_validator("data", "eval_data", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if not all(isinstance(source, str) for source in as_list(value)):
            raise ValueError("must name one source or several. A source's own settings go under `sources`")
        return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value

    @property
    def mixed(self) -> bool:
        """Whether problems carry their source's name."""
        return bool(self.sources) or isinstance(self.data, list) or isinstance(self.eval_data, list)

    @property
    def data_source(self) -> str:
        """What a verifier in verl's signature is told of a problem that carries no source's name."""
        return as_list(self.data)[0]

    @property
    def all_rewards(self) -> list[str]:
        return [term for terms in self.every("rewards") for term in terms]

    @field_validator("log_to", "lora_targets", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [name.strip() for item in value for name in str(item).split(",")]
        return value

    @model_validator(mode="before")
    @classmethod
    def _endpoint_implies_vllm(cls, values: Any) -> Any:
        return {"engine": "vllm", **values} if isinstance(values, dict) and values.get("endpoint") else values

    @model_validator(mode="after")
    def _defaults_of_the_run(self) -> Self:
        if self.lr_matching_gamma and self.algorithm in FOCAL:
            self._default(gamma=0.0)
        if self.lora_rank:
            self._default(**LORA_RATES)
        elif task_model(self.model):
            self._default(sft_lr=1e-3)
        if self.plain_algorithm in _OFF_POLICY:
            # verl needs mini-batches of equal size. One prompt per step is refused below.
            equal = [count for count in (4, 3, 2) if self.prompts_per_step % count == 0]
            self._default(updates_per_step=(equal or [4])[0])
        if self.plain_algorithm in _WITH_DAPOS_SAMPLING:
            self._default(dynamic_sampling=True)
            if (
                self.parts.advantage not in CORRECTNESS_ONLY
                and "overlong_buffer" not in self.model_fields_set
            ):
                limit = min(
                    self.for_source(name_of(source)).max_new_tokens
                    or task_limit(source)
                    or DEFAULT_NEW_TOKENS
                    for source in as_list(self.data)
                )
                self._default(overlong_buffer=limit // _OVERLONG_SHARE)
        return self

    def _departures(self) -> list[str]:
        with_dapos = self.plain_algorithm in _WITH_DAPOS_SAMPLING
        sentences = {
            "Dynamic sampling is off.": with_dapos and not self.dynamic_sampling,
            "Overlong shaping is off.": with_dapos and not self.overlong_buffer,
            "With one update per step, nothing is clipped.": (
                self.plain_algorithm in _OFF_POLICY and self.updates_per_step == 1
            ),
        }
        return super()._departures() + [sentence for sentence, holds in sentences.items() if holds]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.engine != "vllm" and (self.endpoint or self.max_staleness):
            raise ValueError(f"{'endpoint' if self.endpoint else 'max_staleness'} needs --engine vllm.")
        if self.updates_per_step > self.prompts_per_step:
            raise ValueError(
                f"updates_per_step, which is {self.updates_per_step} for this run, cannot exceed "
                "prompts_per_step: a mini-batch holds whole groups."
            )
        if self.temperature == 0:
            raise ValueError(
                "temperature must be above 0 in training, or a group's rollouts are all the same."
            )
        rule = self.parts.advantage
        if rule == "pass_at_k" and self.pass_k >= self.group_size:
            raise ValueError(f"pass_k must be below group_size, which is {self.group_size}.")
        for key in ("dph_coef", "replay_coef"):
            if getattr(self, key) and self.multi_turn:
                raise ValueError(f"{key} cannot be used with tools or an environment.")
        if self.early_stopping_patience and not (self.keep_best and self.eval_every):
            raise ValueError(
                "early_stopping_patience needs keep_best, such as pass@8, and eval_every above 0."
            )
        if self.holdout and self.eval_data:
            raise ValueError("Set holdout or eval_data, not both.")
        return self

    @model_validator(mode="after")
    def _consistent_sources(self) -> Self:
        trained, held_out = (list(map(name_of, as_list(given))) for given in (self.data, self.eval_data))
        for key, names in (("data", trained), ("eval_data", held_out)):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(
                    f"Two sources of {key} are called {repeated[0]!r}. Rename one, as in NAME=SOURCE."
                )
        if unknown := [name for name in self.sources if name not in trained + held_out]:
            known = ", ".join(dict.fromkeys(trained + held_out))
            raise ValueError(f"sources has settings for {unknown[0]!r}, but the sources are called {known}.")
        if self.data_weights and len(self.data_weights) != len(trained):
            raise ValueError(
                f"data_weights needs a number for each source of data, and there are {len(trained)}."
            )
        for key in ("sft_steps", "dph_coef"):
            if getattr(self, key) and len(trained) > 1:
                raise ValueError(f"{key} takes one source of data. Join the files, or use a run for each.")
        if bool(self.success_rates) != (self.min_success_rate > 0 or self.max_success_rate < 1):
            raise ValueError("success_rates goes with min_success_rate, max_success_rate or both.")
        return self
