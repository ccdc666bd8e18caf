"""Every setting of a run. The keys are flat: a recipe key, a flag and a keyword argument share one name."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fgrpo.objective.settings import ObjectiveSettings, matched_rate
from fgrpo.policy.settings import PolicySettings, PromptSettings, RuntimeSettings
from fgrpo.sampling.settings import SamplingSettings
from fgrpo.settings import Settings
from fgrpo.tasks.settings import ColumnSettings
from fgrpo.verifiers.settings import VerifierSettings


class RunSettings(Settings):
    """Run"""

    data: str = Field(min_length=1)
    """The training problems: a file, a hub dataset NAME[:CONFIG][@SPLIT], reasoning-gym:TASK or maze:SIZE."""
    out: str = Field(min_length=1)
    """The output folder."""
    steps: int = Field(100, ge=0)
    """Batches to sample and learn from."""
    prompts_per_step: int = Field(8, ge=1)
    """Problems in a batch."""
    group_size: int = Field(8, ge=2)
    """Rollouts of each problem."""
    updates_per_step: int = Field(1, ge=1)
    """Mini-batch updates on each batch. Clipping acts only from the second on."""
    dynamic_sampling: bool = False
    """DAPO's dynamic sampling: replace groups that are all right or all wrong."""
    dynamic_sampling_rounds: int = Field(10, ge=1)
    """The most batches that dynamic sampling draws for one step."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Leave out problems with longer prompts, and say how many."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the data order, the samples and any new weights."""

    @property
    def most_rounds(self) -> int:
        """Batches that one step may draw."""
        return self.dynamic_sampling_rounds if self.dynamic_sampling else 1


class OptimizerSettings(Settings):
    """Optimizer"""

    lr: float = Field(1e-6, ge=0)
    """AdamW's learning rate. LoRA usually needs ten times that of full fine-tuning."""
    lr_matching_gamma: float = Field(0.0, ge=0)
    """A control: lower lr as much as the weight at this gamma shrinks advantages. gamma defaults to 0."""
    lr_warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate rises to lr; it then stays there."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""

    @property
    def peak_lr(self) -> float:
        return self.lr * matched_rate(self.lr_matching_gamma) if self.lr_matching_gamma else self.lr


class WarmUpSettings(Settings):
    """Supervised warm-up (mazes)"""

    sft_steps: int = Field(0, ge=0)
    """Steps of supervised training on solved mazes, before RL."""
    sft_batch_size: int = Field(32, ge=1)
    """Mazes in a supervised step."""
    sft_lr: float = Field(1e-3, gt=0)
    """The supervised learning rate."""


class MonitorSettings(Settings):
    """Evaluation, logs and checkpoints"""

    eval_data: str | None = None
    """Held-out problems; for a maze, its test split unless set."""
    holdout: int = Field(0, ge=0)
    """Take this many problems out of data to evaluate on, in place of eval_data."""
    eval_every: int = Field(50, ge=0)
    """Steps between evaluations, besides those before the first step and after the last; 0 for only those."""
    eval_at_start: bool = True
    """Evaluate before the first step too."""
    eval_samples: int = Field(8, ge=1)
    """Samples of each held-out problem, and so the largest k. A maze model is scored exactly, without any."""
    eval_limit: int | None = Field(None, ge=1)
    """Evaluate on only the first so many held-out problems."""
    rare_trajectories: str | None = None
    """A folder from `fgrpo forgetting`, whose rare trajectories' NLL rise is measured at each evaluation."""
    save_every: int = Field(50, ge=0)
    """Steps between checkpoints, besides one after the last step; 0 for one only when interrupted."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints stay."""
    log_groups: int = Field(1, ge=0)
    """Groups of each step whose rollouts go to rollouts.jsonl."""
    log_to: list[Literal["tensorboard", "wandb", "trackio"]] = Field(default_factory=list)
    """Trackers to log to, besides the run's own files."""
    idle_steps: int = Field(10, ge=1)
    """Warn after this many steps in a row with no active group."""


ROOMS = (
    RunSettings,
    PolicySettings,
    RuntimeSettings,
    ObjectiveSettings,
    OptimizerSettings,
    SamplingSettings,
    PromptSettings,
    ColumnSettings,
    VerifierSettings,
    MonitorSettings,
    WarmUpSettings,
)


class TrainSettings(
    WarmUpSettings,
    MonitorSettings,
    VerifierSettings,
    ColumnSettings,
    PromptSettings,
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
        if rule in ("maxrl", "pass_at_k") and self.overlong_buffer:
            raise ValueError(f"overlong_buffer would do nothing: {rule} looks only at what is correct.")
        if self.holdout and self.eval_data:
            raise ValueError("Set holdout or eval_data, not both.")
        return self
