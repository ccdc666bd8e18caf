import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fgrpo.config import Affects, Holds, Settings

PLACEHOLDER = "{prompt}"


class RuntimeSettings(Settings):
    """Hardware"""

    device: Annotated[str, Affects.SPEED] = "auto"
    """auto, cpu, cuda or cuda:N."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Affects.SAMPLING | Affects.LEARNING] = "auto"
    """The compute precision; auto is bfloat16 on a GPU that supports it. Trained weights stay float32."""
    load_in_4bit: Annotated[bool, Affects.LEARNING] = False
    """Hold the frozen linear layers in 4 bits (nf4), through bitsandbytes. Training needs lora_rank."""
    matmul_backend: Annotated[Literal["auto", "onednn", "default"], Affects.SPEED] = "auto"
    """The library for float32 products on a CPU: oneDNN, or PyTorch's default. auto is onednn on AMD."""
    share_prefix: Annotated[bool, Affects.SPEED] = True
    """Compute each prompt once per group, where the architecture allows it."""
    micro_batch_tokens: Annotated[int | None, Affects.SPEED] = Field(None, ge=1)
    """Tokens per forward pass, which affects memory use but not results. The default suits the device."""
    trust_remote_code: Annotated[bool, Affects.SPEED] = False
    """Run the model repository's own Python code."""

    @field_validator("device")
    @classmethod
    def _supported(cls, device: str) -> str:
        if device.startswith("mps"):
            raise ValueError(
                "Apple's GPUs are not supported, since sampling needs float64. On a Mac, use cpu"
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return device


class PolicySettings(Settings):
    """Model"""

    model: Annotated[str, Affects.START, Holds.MODEL] = Field(min_length=1)
    """A hub name, a model or adapter folder, or a generated task's untrained model, such as maze:small."""
    lora_rank: Annotated[int, Affects.LEARNING] = Field(0, ge=0)
    """Train a LoRA adapter of this rank; 0 trains every weight."""
    lora_alpha: Annotated[float | None, Affects.LEARNING] = Field(None, gt=0)
    """LoRA's alpha. The default is twice the rank."""
    lora_targets: Annotated[list[str], Affects.LEARNING] = Field(default_factory=list)
    """Names of the modules that LoRA adapts. The default is all linear layers."""
    activation_checkpointing: Annotated[bool, Affects.SPEED] = False
    """Always recompute activations. That is automatic for a rollout longer than micro_batch_tokens."""


class PromptSettings(Settings):
    """Prompt"""

    system_prompt: Annotated[str | None, Affects.PROMPTS] = None
    """The system message; it replaces one in the data."""
    prompt_template: Annotated[str | None, Affects.PROMPTS] = None
    """A template for the problem, with {prompt} or any {COLUMN} in it. The default is the benchmark's."""
    chat: Annotated[bool | None, Affects.PROMPTS] = None
    """Whether to apply a chat template. By default it is applied if the tokenizer has one."""
    chat_template: Annotated[str | None, Affects.PROMPTS, Holds.FILE] = None
    """A Jinja file that replaces the tokenizer's chat template."""
    thinking: Annotated[bool | None, Affects.PROMPTS] = None
    """Passed to the chat template as enable_thinking."""

    @field_validator("prompt_template")
    @classmethod
    def _has_placeholder(cls, template: str | None) -> str | None:
        if template is not None and not re.search(r"\{\w", template):
            raise ValueError(f"must contain {PLACEHOLDER}, or a column's name in braces")
        return template
