"""Open the sampler that the settings name, for training or evaluation, and decide its share of the card.

Imports are inside the functions, so a server's evaluation loads no torch, and a local run no HTTP client.
"""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fgrpo.errors import InputError
from fgrpo.model.settings import RuntimeSettings
from fgrpo.rollout.sampler import Sampler
from fgrpo.rollout.settings import (
    VLLM_ADVICE,
    DecodingSettings,
    EndpointSettings,
    EngineSettings,
    ServerSettings,
)
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.runtime.machine import available_memory, device_memory, free_share, release_gpu_memory, visible_gpu
from fgrpo.storage.files import discard
from fgrpo.storage.folders import VLLM_BASE, VLLM_LOG, VLLM_WEIGHTS

if TYPE_CHECKING:
    import torch

    from fgrpo.model.loading import ModelFiles
    from fgrpo.model.policy import Policy
    from fgrpo.rollout.vllm.sampler import VLLMSampler
    from fgrpo.rollout.vllm.server import ServerPlan

SHARED_GPU_FRACTION = 0.85  # for the trainer and vLLM together; the rest is a margin for fragmentation
_MARGIN = 0.08  # of a card that vLLM has to itself, as in its own default


class Lengths(NamedTuple):
    max_new_tokens: int
    max_model_len: int  # of a prompt with its completion


@dataclass(frozen=True)
class Trained:
    """A policy in training. Its weights reach the sampler through `sync`."""

    policy: "Policy"
    distributed: Distributed = SINGLE_PROCESS
    state_bytes: float = 0  # what it holds on its device all the time
    update_bytes: float = 0  # and what an update adds to that


@dataclass(frozen=True)
class Saved:
    """A model that is only evaluated, and is loaded only where it is needed."""

    files: "ModelFiles"
    prompt: Sequence[int] = ()  # on which a user's server shows that it has these weights


@contextmanager
def open_sampler(
    settings: Any, model: Trained | Saved | None, lengths: Lengths, folder: Path
) -> Iterator[Sampler]:
    """`settings` are a run's or an evaluation's. Without a `model`, a server knows it by name."""
    decoding = DecodingSettings(**settings.model_dump(include=set(DecodingSettings.model_fields)))
    with ExitStack() as stack:
        if model is None:
            yield _endpoint(stack, settings, decoding, lengths)
        elif settings.engine == "local":
            yield _local(stack, settings, decoding, model, lengths)
        elif isinstance(model, Trained):
            yield _vllm_for_training(stack, settings, decoding, model, lengths, folder.absolute())
        else:
            yield _vllm_for_evaluation(stack, settings, decoding, model, lengths, folder.absolute())


def check_engine(settings: Any) -> None:
    """For a dry run: refuse a vLLM command that does not exist."""
    program = shlex.split(settings.vllm_command)[0]
    if (
        settings.engine == "vllm"
        and not settings.endpoint
        and not shutil.which(Path(program).expanduser() if program[0] == "~" else program)
    ):
        raise InputError(f"Cannot run {program!r}. {VLLM_ADVICE}")


def weights_identity(settings: Any, files: "ModelFiles") -> Any:
    """Return a value that is equal for two models if `swap_adapter` can turn one into the other."""
    if not files.adapter or settings.endpoint:
        return settings.model
    return files.weights, files.lora.to_dict(), files.load_in_4bit, len(files.tokenizer), files.stop_tokens()


def swap_adapter(settings: Any, sampler: Any, files: "ModelFiles") -> None:
    from fgrpo.model.loading import check_weights, restore_weights

    check_weights(files, settings.trust_remote_code)
    if settings.engine == "local":
        restore_weights(sampler.policy, Path(str(files.adapter)))
    else:
        sampler.load_adapter(_servable(str(files.adapter), files, sampler.weights_folder))


def shares_device(settings: Any, device: "torch.device") -> bool:
    """Return whether sampling uses the memory of this process's device."""
    if settings.engine == "local":
        return True
    if settings.endpoint or not settings.vllm_devices:
        return not settings.endpoint
    return device.type == "cuda" and visible_gpu(device.index or 0) in settings.vllm_devices.split(",")


def _endpoint(stack: ExitStack, settings: Any, decoding: DecodingSettings, lengths: Lengths) -> Sampler:
    from fgrpo.rollout.endpoint import EndpointSampler
    from fgrpo.rollout.openai_client import CompletionClient, request_fields

    if settings.chat_template:
        raise InputError("chat_template cannot be sent to a server. Start the server with that template.")
    fields = request_fields(decoding, settings.temperature, lengths.max_new_tokens, settings.thinking)
    chat = settings.chat is not False
    client = CompletionClient(settings.section(EndpointSettings), settings.model, fields, chat)
    stack.enter_context(closing(client))
    return EndpointSampler(client, settings.concurrency, greedy=settings.temperature == 0)


def _local(
    stack: ExitStack, settings: Any, decoding: DecodingSettings, model: Trained | Saved, lengths: Lengths
) -> Sampler:
    from fgrpo.model.borrowing import borrowed
    from fgrpo.model.capabilities import detect_capabilities
    from fgrpo.model.footprint import default_rows
    from fgrpo.model.loading import load_policy
    from fgrpo.rollout.local import LocalSampler

    if isinstance(model, Trained):
        policy = model.policy
    else:
        stack.enter_context(borrowed(settings.model))
        policy = load_policy(settings.section(RuntimeSettings), model.files)
        detect_capabilities(policy, lengths.max_model_len, settings.share_prefix)
    room = SHARED_GPU_FRACTION * available_memory(policy.device) - _held(policy.device)
    rows = default_rows(policy.config, policy.dtype, policy.device, lengths.max_model_len, room)
    sizes = lengths.max_new_tokens, settings.temperature, settings.sampling_batch_size or rows
    return LocalSampler(policy, *sizes, decoding.top_k, decoding.top_p, decoding.stop)


def _vllm_for_training(
    stack: ExitStack,
    settings: Any,
    decoding: DecodingSettings,
    model: Trained,
    lengths: Lengths,
    folder: Path,
) -> Sampler:
    import torch

    from fgrpo.model.saving import save_policy
    from fgrpo.rollout.mismatch import default_max_gap
    from fgrpo.rollout.vllm.sampler import MainProcessSampler

    policy, distributed = model.policy, model.distributed
    lora = policy.adapter.active_peft_config if policy.adapter else None
    plan = _plan(
        settings, policy.model.name_or_path, policy.config, policy.dtype, policy.device, lora, lengths
    )
    shared = any(
        distributed.all_gather(policy.device.type == "cuda" and shares_device(settings, policy.device))
    )
    plan = replace(plan, temperature=settings.temperature, sleep_mode=shared and not settings.max_staleness)
    held = model.state_bytes + (0 if plan.sleep_mode else model.update_bytes)
    if shared:
        torch.cuda.empty_cache()
    sampler = None
    if distributed.is_main:
        plan = _sized(plan, settings, policy.device, held if shared else None)
        stack.callback(discard, folder / VLLM_WEIGHTS)
        if not plan.model:  # a task's new model, which exists only in memory
            save_policy(policy, folder / VLLM_WEIGHTS)
            plan = replace(plan, model=str(folder / VLLM_WEIGHTS))
        elif policy.quantized_layers:
            plan = replace(plan, model=_rounded_base(stack, settings, policy, folder))
        sampler = _vllm(
            stack, settings, decoding, plan, policy.tokenizer, policy.stop_tokens, lengths, folder
        )
        sampler.max_staleness, served = settings.max_staleness, sampler.server.dtype
        if policy.dtype == torch.float32 and served != "float32" and not (lora or settings.max_logprob_gap):
            raise InputError(
                f"The trainer computes in float32 and the vLLM server in {served}, which would round most of "
                "each update away. Pass --dtype bfloat16, or give the server --dtype float32."
            )
        sampler.max_logprob_gap = sampler.max_logprob_gap or default_max_gap(policy.dtype, served)
    max_gap = distributed.broadcast(sampler.max_logprob_gap if sampler else None)
    return MainProcessSampler(sampler, distributed, shared, max_gap)


def _vllm_for_evaluation(
    stack: ExitStack, settings: Any, decoding: DecodingSettings, model: Saved, lengths: Lengths, folder: Path
) -> Sampler:
    from fgrpo.model.loading import (
        check_weights,
        load_policy,
        read_model_files,
        resolve_device,
        resolve_dtype,
    )
    from fgrpo.model.rope import fix_longrope_factors

    files, device = model.files, resolve_device(settings.device)
    if not files.weights:
        raise InputError(
            "vLLM starts from a model's files, and this model has none. Save it, and pass its folder."
        )
    if files.loaded is None:
        check_weights(files, settings.trust_remote_code)
    plan = _plan(
        settings,
        files.weights,
        files.config.get_text_config(),
        resolve_dtype(settings.dtype, device),
        device,
        files.lora,
        lengths,
    )
    stack.callback(discard, folder / VLLM_WEIGHTS)
    runtime = settings.section(RuntimeSettings)
    if files.load_in_4bit:
        base = _rounded_base(stack, settings, load_policy(runtime, files), folder)
        plan = replace(plan, model=base)
        files = files if files.adapter else read_model_files(base, settings.trust_remote_code)
    release_gpu_memory()
    sampler = _vllm(
        stack,
        settings,
        decoding,
        _sized(plan, settings, device),
        files.tokenizer,
        files.stop_tokens(),
        lengths,
        folder,
    )
    if settings.endpoint or files.loaded is not None:  # the server may hold any weights, so ours are sent
        if (
            sampler.server.dtype == "bfloat16" and not files.lora
        ):  # or its rounding would look like other weights
            runtime = runtime.model_copy(update={"dtype": "bfloat16"})
        policy = load_policy(runtime, files)
        fix_longrope_factors(policy.model, policy.config, plan.max_model_len)
        sampler.sync(policy, 0)
        sampler.check_weights(policy, model.prompt)
    elif files.adapter:
        sampler.load_adapter(_servable(files.adapter, files, sampler.weights_folder))
    return sampler


def _rounded_base(stack: ExitStack, settings: Any, policy: "Policy", folder: Path) -> str:
    from fgrpo.model.saving import save_rounded_base

    stack.callback(discard, folder / VLLM_BASE)
    save_rounded_base(policy, folder / VLLM_BASE, settings.trust_remote_code)
    return str(folder / VLLM_BASE)


def _held(device: "torch.device") -> float:
    import torch

    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _sized(
    plan: "ServerPlan", settings: Any, device: "torch.device", trainer: float | None = None
) -> "ServerPlan":
    """Give our server what is free on its cards, less what a `trainer` there will come to hold."""
    if settings.endpoint or not plan.devices:
        return plan
    own = device.type == "cuda" and visible_gpu(device.index or 0)
    others = ",".join(gpu for gpu in plan.devices.split(",") if gpu != own)
    free = [free_share(others) or 1] if others else []
    if device.type == "cuda" and shares_device(settings, device):
        free.append((available_memory(device) - _held(device)) / device_memory(device))
    # Other ranks' trainers hold as much now as this one, and will come to hold as much.
    to_come = 0 if trainer is None else max(0, trainer - _held(device)) / device_memory(device)
    margin = _MARGIN if trainer is None else 1 - SHARED_GPU_FRACTION
    return replace(plan, gpu_memory_utilization=max(0.05, min(free) - to_come - margin))


def _plan(
    settings: Any,
    weights: str,
    config: Any,
    dtype: "torch.dtype",
    device: "torch.device",
    lora: Any,
    lengths: Lengths,
) -> "ServerPlan":
    from fgrpo.rollout.vllm.server import ServerPlan, served_lora_rank

    return ServerPlan(
        weights,
        str(dtype).removeprefix("torch."),
        lengths.max_model_len,
        has_experts=any(
            getattr(config, name, 0) for name in ("num_experts", "num_local_experts", "n_routed_experts")
        ),
        lora_rank=served_lora_rank(lora),
        trust_remote_code=settings.trust_remote_code,
        devices=settings.vllm_devices or (visible_gpu(device.index or 0) if device.type == "cuda" else None),
    )


def _vllm(
    stack: ExitStack,
    settings: Any,
    decoding: DecodingSettings,
    plan: "ServerPlan",
    tokenizer: Any,
    stop_tokens: Sequence[int],
    lengths: Lengths,
    folder: Path,
) -> "VLLMSampler":
    from fgrpo.rollout.vllm.sampler import VLLMSampler
    from fgrpo.rollout.vllm.server import open_server

    sections = settings.section(EngineSettings), settings.section(ServerSettings)
    plan = replace(plan, stop_strings=len(decoding.stop))
    server = stack.enter_context(open_server(plan, *sections, folder / VLLM_LOG))
    if settings.endpoint and plan.lora_rank:  # earlier work may have replaced the base's weights
        with server.client.paused():
            server.client.reload_weights(plan.model)
    return VLLMSampler(
        *(
            server,
            tokenizer,
            stop_tokens,
            folder / VLLM_WEIGHTS,
            lengths.max_new_tokens,
            settings.temperature,
        ),
        *(decoding.top_k, decoding.top_p, decoding.stop),
        sleep_mode=plan.sleep_mode,
        max_logprob_gap=settings.max_logprob_gap,
    )


def _servable(adapter: str, files: "ModelFiles", scratch: Path) -> str:
    """An adapter from elsewhere may lack the names under which vLLM knows a multimodal model's layers."""
    from fgrpo.model.multimodal import add_adapter_aliases

    if not (files.multimodal_base and Path(adapter, "adapter_model.safetensors").exists()):
        return adapter
    scratch.mkdir(exist_ok=True)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copyfile(Path(adapter, name), scratch / name)
    add_adapter_aliases(scratch, files.multimodal_base)
    return str(scratch)
