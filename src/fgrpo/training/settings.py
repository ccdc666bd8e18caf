"""Every setting of a run. The keys are flat: a recipe key, a flag and a keyword argument share one name."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fgrpo.config import Settings
from fgrpo.data.settings import ColumnSettings
from fgrpo.model.settings import PolicySettings, PromptSettings, RuntimeSettings
from fgrpo.objective.settings import CORRECTNESS_ONLY, ObjectiveSettings, matched_rate
from fgrpo.rollout.settings import EngineSettings, SamplingSettings, ServerSettings, ToolSettings
from fgrpo.verifiers.settings import RewardSettings, VerifierSettings


def is_due(step: int, every: int, last: int) -> bool:
    """Return whether periodic work happens at this step. It always does at the last, even if `every` is 0."""
    return step == last or (every > 0 and step % every == 0)


class RunSettings(Settings):
    """Run"""

    data: str = Field(min_length=1)
    """The training problems: a file, a hub dataset NAME[:CONFIG][@SPLIT], or a task such as countdown:4."""
    out: str = Field(min_length=1)
    """The output folder."""
    steps: int = Field(100, ge=0)
    """The number of training steps. Each samples a batch and learns from it."""
    prompts_per_step: int = Field(8, ge=1)
    """Problems per batch."""
    group_size: int = Field(8, ge=2)
    """Rollouts per problem."""
    updates_per_step: int = Field(1, ge=1)
    """Mini-batch updates per batch. Clipping has an effect only from the second update on."""
    dynamic_sampling: bool = False
    """DAPO's dynamic sampling: replace groups that are all right or all wrong."""
    dynamic_sampling_rounds: int = Field(10, ge=1)
    """The maximum number of batches that dynamic sampling draws for one step."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Leave out problems whose prompts have more tokens than this, with a warning."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed for the data order, the rollouts and any new weights."""

    @property
    def max_rounds(self) -> int:
        """The number of batches that one step may draw."""
        return self.dynamic_sampling_rounds if self.dynamic_sampling else 1


class OptimizerSettings(Settings):
    """Optimizer"""

    lr: float = Field(1e-6, ge=0)
    """AdamW's learning rate. LoRA usually needs ten times that of full fine-tuning."""
    lr_matching_gamma: float = Field(0.0, ge=0)
    """A control run: scale lr down as much as this gamma shrinks advantages. gamma then defaults to 0."""
    lr_warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate rises to lr; it then stays there."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient's norm is clipped to this value."""

    @property
    def peak_lr(self) -> float:
        return self.lr * matched_rate(self.lr_matching_gamma) if self.lr_matching_gamma else self.lr


class OffPolicySettings(Settings):
    """Training on vLLM's rollouts"""

    max_staleness: int = Field(0, ge=0)
    """How many steps sampling may run ahead of training. With 0, every rollout has the newest weights."""
    vllm_importance_sampling_correction: bool = True
    """Weight each token's loss by the trainer's probability over the server's, up to the cap."""
    vllm_importance_sampling_cap: float = Field(2.0, ge=1)
    """The largest importance weight."""


class SFTSettings(Settings):
    """Supervised warm-up"""

    sft_steps: int = Field(0, ge=0)
    """Steps of supervised fine-tuning before RL, on the training problems' solutions."""
    sft_batch_size: int = Field(32, ge=1)
    """Problems per supervised step."""
    sft_lr: float = Field(1e-3, gt=0)
    """The supervised learning rate. The default suits a new model; a pretrained one needs 1e-5 to 3e-4."""
    solution_column: str | None = None
    """The column with the solutions. By default it is detected, and without one the answers are used."""


class MonitorSettings(Settings):
    """Evaluation, logs and checkpoints"""

    eval_data: str | None = None
    """The held-out problems. A generated task gives its test split, unless the source names another."""
    holdout: int = Field(0, ge=0)
    """Hold this many problems of data out for evaluation, instead of using eval_data."""
    eval_every: int = Field(50, ge=0)
    """Steps between evaluations. With 0, the run is evaluated only at its start and end."""
    eval_at_start: bool = True
    """Evaluate before the first step too."""
    eval_samples: int = Field(8, ge=1)
    """Samples per held-out problem, which is also the largest k. Exact scoring takes no samples."""
    eval_limit: int | None = Field(None, ge=1)
    """Evaluate only the first N held-out problems."""
    rare_trajectories: str | None = None
    """A folder from `fgrpo forgetting`, whose rare trajectories' NLL rise is measured at each evaluation."""
    save_every: int = Field(50, ge=0)
    """Steps between checkpoints; the last step has one too. With 0, only an interruption saves one."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    keep_best: str | None = Field(None, pattern=r"^pass@[1-9]\d*$")
    """Also keep, in best/, the evaluated step with the highest held-out score, such as pass@8."""
    early_stopping_patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row that do not improve on keep_best's score."""
    log_groups: int = Field(1, ge=0)
    """How many groups per step have their rollouts written to rollouts.jsonl."""
    log_completions: bool = False
    """Show a few of each step's completions in the terminal, and send them to the trackers."""
    num_completions_to_print: int = Field(2, ge=0)
    """How many completions the terminal shows at each step, with log_completions."""
    log_to: list[Literal["tensorboard", "wandb", "trackio"]] = Field(default_factory=list)
    """Trackers to log to, besides the run's own files."""
    idle_steps: int = Field(10, ge=1)
    """Warn after this many steps in a row with no active group, or at the end of a shorter run with none."""

    @property
    def best_k(self) -> int | None:
        return int(self.keep_best.removeprefix("pass@")) if self.keep_best else None


TRAIN_SECTIONS = (
    RunSettings,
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
)


class TrainSettings(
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
    RunSettings,
):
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
    def _consistent(self) -> Self:
        if self.engine != "vllm" and (self.endpoint or self.max_staleness):
            raise ValueError(f"{'endpoint' if self.endpoint else 'max_staleness'} needs --engine vllm.")
        if self.updates_per_step > self.prompts_per_step:
            raise ValueError(
                "updates_per_step cannot exceed prompts_per_step: a mini-batch holds whole groups."
            )
        if self.temperature == 0:
            raise ValueError(
                "temperature must be above 0 in training, or a group's rollouts are all the same."
            )
        rule = self.parts.advantage
        if rule == "pass_at_k" and self.pass_k >= self.group_size:
            raise ValueError(f"pass_k must be below group_size, which is {self.group_size}.")
        for key in ("overlong_buffer", "rewards"):
            if rule in CORRECTNESS_ONLY and getattr(self, key):
                raise ValueError(f"{key} would do nothing: {rule} uses only correctness.")
        if self.dph_coef and self.multi_turn:
            raise ValueError("dph_coef cannot be used with tools or an environment.")
        if self.early_stopping_patience and not (self.keep_best and self.eval_every):
            raise ValueError(
                "early_stopping_patience needs keep_best, such as pass@8, and eval_every above 0."
            )
        if self.holdout and self.eval_data:
            raise ValueError("Set holdout or eval_data, not both.")
        return self
