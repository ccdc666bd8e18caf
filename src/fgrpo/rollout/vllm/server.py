"""Start a vLLM server for one job, or check the one that the user started."""

import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, BinaryIO

from fgrpo.errors import FgrpoError, InputError, printable
from fgrpo.redaction import REDACTED, find_secrets, without
from fgrpo.rollout.settings import VLLM_ADVICE, EngineSettings, ServerSettings
from fgrpo.rollout.vllm.client import VLLMClient
from fgrpo.runtime.worker_pool import ProcessGroup

log = logging.getLogger(__name__)

_SOCKET_BYTES = 100  # a Unix socket's path is limited to a little more
_NAME = "fgrpo"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
_STOP_SECONDS = 10
_USUAL_STOP_STRINGS = 4  # the most that vLLM takes by default
# With these, vLLM would try to join the trainer's own torchrun job.
_LAUNCHER_PREFIXES = ("TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_")


@dataclass(frozen=True)
class ServerPlan:
    """What the server must serve, and where."""

    model: str
    dtype: str
    max_model_len: int
    temperature: float = 1.0
    lora_rank: int = 0
    trust_remote_code: bool = False
    devices: str | None = None  # its CUDA_VISIBLE_DEVICES; None on a CPU
    gpu_memory_utilization: float | None = None
    sleep_mode: bool = False
    stop_strings: int = 0
    has_experts: bool = False

    @property
    def served_dtype(self) -> str:
        """vLLM's LoRA kernels for a GPU take only half precision, which `auto` chooses."""
        return "auto" if self.devices and self.lora_rank and self.dtype == "float32" else self.dtype


def served_lora_rank(config: Any) -> int:
    """Return the largest rank in a peft config, or 0 for None."""
    if config is None:
        return 0
    if getattr(config, "target_parameters", None):
        raise InputError(
            "vLLM cannot be sent LoRA weights for fused experts. In training, set lora_targets to the "
            "attention layers, such as q_proj,v_proj. In evaluation, use the merged model."
        )
    return max([config.r, *config.rank_pattern.values()])


@dataclass(frozen=True)
class Server:
    client: VLLMClient
    model: str  # its name for the base model
    dtype: str
    takes_seeds: bool = True
    local: bool = False  # we started it, so it sees this process's shared memory


@contextmanager
def open_server(
    plan: ServerPlan, engine: EngineSettings, settings: ServerSettings, log_path: Path
) -> Iterator[Server]:
    """Yield a server that is ready. One that is started here ends with the block, or with this process."""
    if settings.endpoint:
        key = os.environ.get(settings.api_key_env, "")
        with closing(VLLMClient(settings.endpoint, key, settings.request_timeout)) as client:
            yield _checked(client, plan)
        return
    # Development mode lets anyone who reaches the server load weights, so only this user may.
    short = len(os.fsencode(gettempdir())) < _SOCKET_BYTES - len("/fgrpo-12345678/vllm.sock")
    with TemporaryDirectory(prefix="fgrpo-", dir=None if short else "/tmp") as private:
        socket_path = str(Path(private, "vllm.sock"))
        log.info("Starting vLLM. Its log is %s.", log_path)
        with _started(plan, engine, socket_path, log_path) as (process, diagnose):
            client = VLLMClient("http://localhost", "", settings.request_timeout, diagnose, socket_path)
            with closing(client):
                _wait_until_ready(process, client, socket_path)
                dtype = _option(engine.vllm_arguments, "--dtype") or plan.served_dtype
                dtype = dtype if dtype in ("float32", "bfloat16") else _dtype(client.config())
                yield Server(client, _NAME, dtype, local=True)


@contextmanager
def _started(
    plan: ServerPlan, engine: EngineSettings, socket_path: str, log_path: Path
) -> Iterator[tuple[Any, Callable[[], str]]]:
    """Yield the server's process, and a function that tells from its log why it failed."""
    given = f"{engine.vllm_command} {engine.vllm_args}"
    if REDACTED in given:
        raise InputError("vllm_args or vllm_command held a secret, which was not stored. Pass it again.")
    secrets = find_secrets(given)
    command, token = _without_hub_token(server_command(plan, engine, socket_path))
    with log_path.open("ab", buffering=0) as output:
        output.write(os.fsencode(f"$ {shlex.join(without(secrets, word) for word in command)}\n"))
        start = output.tell()
        try:
            group = ProcessGroup(
                command,
                env=server_environment(plan, command[0]) | ({"HF_TOKEN": token} if token else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]!r}: {error.strerror}. {VLLM_ADVICE}") from None
        lines = os.fdopen(os.dup(group.process.stdout.fileno()), "rb")  # the group closes its own
        copying = threading.Thread(target=_copy_log, args=(lines, output, secrets), daemon=True)
        copying.start()
        try:
            yield group.process, partial(_diagnose, group.process, copying, log_path, start)
        finally:
            try:
                group.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    group.process.wait(_STOP_SECONDS)
            finally:
                group.close()
                copying.join(1)


def _copy_log(lines: BinaryIO, output: BinaryIO, secrets: list[str]) -> None:
    """vLLM prints its own arguments, so its output is redacted too."""
    with lines:
        for line in lines:
            with suppress(OSError, ValueError):  # a full disk must not block the server
                output.write(os.fsencode(without(secrets, os.fsdecode(line))))


def _without_hub_token(command: list[str]) -> tuple[list[str], str | None]:
    """Take --hf-token out of the command line, which every user of the machine can read."""
    for place, (word, following) in enumerate(pairwise(command)):
        flag, _, value = word.partition("=")
        if flag.replace("_", "-") == "--hf-token" and (value or not following.startswith("-")):
            return command[:place] + command[place + (1 if value else 2) :], value or following
    return command, None


def server_command(plan: ServerPlan, engine: EngineSettings, socket_path: str) -> list[str]:
    """The user's arguments come after our defaults, which they override, but before the address."""
    program, *rest = shlex.split(engine.vllm_command)
    command = [os.path.expanduser(program), *rest]  # noqa: PTH111 (pathlib would drop a leading ./)
    command += [] if rest[-1:] == ["serve"] else ["serve"]
    command += [plan.model, "--dtype", plan.served_dtype, "--max-model-len", str(plan.max_model_len)]
    command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    command += ["--trust-remote-code"] * plan.trust_remote_code + ["--enable-sleep-mode"] * plan.sleep_mode
    if not plan.devices:
        command += [
            "--no-enable-chunked-prefill"
        ]  # on a CPU, vLLM dies if it splits a seeded request's prompt
    if plan.gpu_memory_utilization:
        command += ["--gpu-memory-utilization", f"{plan.gpu_memory_utilization:.2f}"]
    if plan.lora_rank:
        rank = next((rank for rank in _LORA_RANKS if rank >= plan.lora_rank), plan.lora_rank)
        command += ["--enable-lora", "--max-lora-rank", str(rank)]
    extra, cards = engine.vllm_arguments, len((plan.devices or "").split(","))
    layouts = [f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data")] + ["-tp", "-pp", "-dp"]
    if cards > 1 and not any(_option(extra, flag) for flag in layouts):
        # Replicas of a mixture of experts refuse an adapter that is loaded while they run.
        command += [
            f"--{'tensor' if plan.lora_rank and plan.has_experts else 'data'}-parallel-size",
            str(cards),
        ]
    if cards > 1 and plan.lora_rank:
        command += ["--api-server-count", "1"]  # with more, each would have its own list of adapters
    return [*command, *extra, "--served-model-name", _NAME, "--uds", socket_path]


def server_environment(plan: ServerPlan, program: str = "") -> dict[str, str]:
    # In some versions, sleep mode's allocator refuses expandable segments.
    allocator = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if plan.sleep_mode else ()
    inherited = {
        key: value
        for key, value in os.environ.items()
        if key not in ("RANK", "WORLD_SIZE", "VLLM_API_KEY", *allocator)
        and not key.startswith(_LAUNCHER_PREFIXES)
    }
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if plan.stop_strings > _USUAL_STOP_STRINGS:
        defaults["VLLM_MAX_STOP_STRINGS"] = str(plan.stop_strings)
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    needed = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(plan.lora_rank > 0))}
    if os.sep in program:  # vLLM compiles kernels with its own environment's programs, such as ninja
        needed["PATH"] = os.pathsep.join([str(Path(program).absolute().parent), os.environ.get("PATH", "")])
    return defaults | inherited | needed | ({"CUDA_VISIBLE_DEVICES": plan.devices} if plan.devices else {})


def _option(arguments: list[str], flag: str) -> str | None:
    words = [part for word in arguments for part in word.replace("_", "-").split("=", 1)]
    return dict(pairwise(words)).get(flag)


def _wait_until_ready(process: Any, client: VLLMClient, socket_path: str) -> None:
    deadline = time.monotonic() + client.timeout
    while process.poll() is None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(socket_path)
            break
        if time.monotonic() > deadline:
            raise client.unresponsive()
        time.sleep(0.1)
    else:
        raise FgrpoError(f"vLLM did not start. {client.diagnose()}")
    client.models()


def _diagnose(process: Any, copying: threading.Thread, log_path: Path, start: int) -> str:
    copying.join(0.5)  # its last lines may be on their way
    status = process.poll()
    with log_path.open("rb") as file:
        file.seek(max(start, log_path.stat().st_size - 2**18))
        lines = file.read().decode(errors="replace").splitlines()
    # The cause is usually an exception in a worker, far above the end of the log.
    errors = [line[-300:] for line in lines if re.search("[Ee]rror:", line) and "WARNING" not in line]
    shown = [*dict.fromkeys(errors)][:3] or [line[-300:] for line in lines[-5:]]
    ended = "" if status is None else f"It exited with status {status}. "
    return printable("\n  ".join([f"{ended}From its log, {log_path}:", *shown]))


def _checked(client: VLLMClient, plan: ServerPlan) -> Server:
    """Name every flag that the user's server lacks."""
    name, config = client.models()[0]["id"], client.config()
    model, lora = config["model_config"], config.get("lora_config")
    missing = []
    if plan.temperature != 1 and model["logprobs_mode"] != "processed_logprobs":
        missing.append("--logprobs-mode processed_logprobs")
    if model["max_model_len"] < plan.max_model_len:
        missing.append(f"--max-model-len {plan.max_model_len}")
    if plan.lora_rank and not lora:
        missing.append("--enable-lora")
    if plan.lora_rank > (lora["max_lora_rank"] if lora else 16):
        missing.append(f"--max-lora-rank {next((r for r in _LORA_RANKS if r >= plan.lora_rank), 512)}")
    if missing:
        raise InputError(f"The vLLM server at {client.url} must be started with {' and '.join(missing)}.")
    on_cpu = config.get("device_config", {}).get("device_type") == "cpu"
    if unseeded := on_cpu and config["scheduler_config"]["enable_chunked_prefill"]:
        log.warning(
            "Seeded requests can crash vLLM on a CPU, so the seed is not sent and samples will not be "
            "reproducible. To avoid that, start the server with --no-enable-chunked-prefill."
        )
    return Server(client, name, _dtype(config), not unseeded)


def _dtype(config: Any) -> str:
    return str(config["model_config"]["dtype"]).removeprefix("torch.")
