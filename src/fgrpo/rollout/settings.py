import shlex
from enum import IntEnum
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator

from fgrpo.config import Affects, Holds, Settings

DEFAULT_NEW_TOKENS = 512
VLLM_ADVICE = "Install vLLM in an environment of its own, and pass the path of its `vllm` as --vllm-command."


class SeedPurpose(IntEnum):
    """Combined with the seed in every random stream, so that no two uses share random numbers."""

    ROLLOUTS = 1
    EVALUATION = 2
    DATA_ORDER = 3
    SFT = 4
    DEMONSTRATIONS = 5
    ANCHORS = 6
    ROULETTE = 7
    REPLAY = 8


class SamplingSettings(Settings):
    """Sampling"""

    max_new_tokens: Annotated[int | None, Affects.LENGTH] = Field(None, ge=1)
    """The longest completion. The default is a task's or run's limit, or 512; in eval it suits the model."""
    temperature: Annotated[float, Affects.SAMPLING] = Field(1.0, ge=0)
    """The sampling temperature; 0 is greedy (evaluation only). The model's generation config is ignored."""
    sampling_batch_size: Annotated[int | None, Affects.SPEED] = Field(None, ge=1)
    """Completions decoded together. The default is 64 on a CPU, and as many as fit on a GPU."""


class DecodingSettings(Settings):
    """Decoding"""

    top_p: Annotated[float, Affects.SAMPLING] = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    top_k: Annotated[int | None, Affects.SAMPLING] = Field(None, ge=1)
    """Sample from this many likeliest tokens."""
    stop: Annotated[list[str], Affects.SAMPLING] = Field(default_factory=list)
    """Strings that end a completion, and are left out of it."""

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stops: list[str]) -> list[str]:
        if not all(stops):
            raise ValueError("an empty string would end every completion at once")
        return stops


class ToolSettings(Settings):
    """Tools and environments"""

    tools: Annotated[list[str], Affects.PROMPTS | Affects.SAMPLING, Holds.FUNCTION] = Field(
        default_factory=list
    )
    """Functions that the model may call, each as FILE.py:FUNCTION."""
    environment_factory: Annotated[str | None, Affects.PROMPTS | Affects.SAMPLING, Holds.FUNCTION] = None
    """FILE.py:CLASS, or a dict of them. Each rollout gets an instance with `reset`, and tools or `step`."""
    max_turns: Annotated[int, Affects.LENGTH] = Field(8, ge=1)
    """The most turns that the model takes in a rollout. All of them share max_new_tokens."""
    tool_timeout: Annotated[float, Affects.PROMPTS | Affects.SPEED] = Field(30.0, gt=0)
    """Seconds that one call of a tool or an environment may take."""

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.environment_factory)


class EngineSettings(Settings):
    """vLLM"""

    engine: Annotated[Literal["local", "vllm"], Affects.SPEED] = "local"
    """What samples: our own decoder, or a vLLM server, which is started unless endpoint names one."""
    vllm_command: Annotated[str, Affects.SPEED, Holds.SECRET] = "vllm"
    """The command that runs vLLM, such as /path/to/venv/bin/vllm."""
    vllm_args: Annotated[str, Affects.SPEED, Holds.SECRET] = ""
    """More arguments for `vllm serve`, as one string: --vllm-args='--enforce-eager'."""
    vllm_devices: Annotated[str | None, Affects.SPEED] = Field(None, pattern=r"^[\w-]+(,[\w-]+)*$")
    """The server's GPUs, as in CUDA_VISIBLE_DEVICES, such as 2,3. By default it uses the trainer's GPU."""
    max_logprob_gap: Annotated[float | None, Affects.SPEED] = Field(None, gt=0)
    """Stop if sampler_logprob_gap exceeds this. The default is 0.1, or 0.005 if both sides use float32."""

    @property
    def vllm_arguments(self) -> list[str]:
        return shlex.split(self.vllm_args)

    @field_validator("vllm_devices", "vllm_args", mode="before")
    @classmethod
    def _as_text(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, list | tuple):
            return (",".join if info.field_name == "vllm_devices" else shlex.join)(map(str, value))
        return str(value) if isinstance(value, int) else value

    @field_validator("vllm_command", "vllm_args")
    @classmethod
    def _allowed_words(cls, text: str, info: ValidationInfo) -> str:
        flags = {word.partition("=")[0].replace("_", "-") for word in shlex.split(text)}
        if info.field_name == "vllm_command" and not flags:
            raise ValueError("must not be empty")
        if ours := sorted(flags & {"--host", "--port", "--uds", "--api-key", "--served-model-name"}):
            raise ValueError(
                f"cannot have {ours[0]}. To choose that, start vLLM yourself and pass --endpoint"
            )
        return text


class ServerSettings(Settings):
    """Server"""

    endpoint: Annotated[str | None, Affects.SPEED, Holds.SECRET] = None
    """The URL of a server that you started, such as http://localhost:8000/v1. Training needs vLLM."""
    api_key_env: Annotated[str, Affects.SPEED, Holds.SECRET] = Field(
        "OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$"
    )
    """The environment variable that holds the server's key, if it needs one."""
    request_timeout: Annotated[float, Affects.SPEED] = Field(1800.0, gt=0)
    """Seconds to wait for one response."""

    @field_validator("endpoint")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be a URL that starts with http:// or https://")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "is stored, so it must hold no credentials or query. Put the key in OPENAI_API_KEY"
            )
        return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


class EndpointSettings(ServerSettings):
    """Server"""

    concurrency: Annotated[int, Affects.SPEED] = Field(8, ge=1)
    """How many requests are in flight at once. This and the next two do not apply to --engine vllm."""
    samples_per_request: Annotated[int, Affects.SPEED] = Field(16, ge=1)
    """The n of each request. It is lowered automatically to what the server accepts."""
    retries: Annotated[int, Affects.SPEED] = Field(4, ge=0)
    """How many times a request is retried after a temporary error."""
