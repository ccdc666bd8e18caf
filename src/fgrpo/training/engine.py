"""Open the sampler that a run's `engine` setting names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fgrpo.model.policy import Policy
from fgrpo.model.saving import save_policy
from fgrpo.rollout.local import LocalSampler
from fgrpo.rollout.main_process import MainProcessSampler
from fgrpo.rollout.mismatch import default_max_gap
from fgrpo.rollout.sampler import Sampler
from fgrpo.rollout.settings import EngineSettings, ServerSettings
from fgrpo.runtime.distributed import Distributed
from fgrpo.runtime.gpus import visible_gpu
from fgrpo.storage.files import discard
from fgrpo.storage.folders import VLLM_LOG, VLLM_WEIGHTS
from fgrpo.training.memory import SHARED_GPU_FRACTION, MemoryEstimate, device_memory
from fgrpo.training.settings import TrainSettings


def shares_device(settings: TrainSettings, device: torch.device) -> bool:
    """Return whether sampling uses the memory of this process's device."""
    if settings.engine == "local":
        return True
    if settings.endpoint or not settings.vllm_devices:
        return not settings.endpoint
    return device.type == "cuda" and visible_gpu(device.index or 0) in settings.vllm_devices.split(",")


@contextmanager
def open_sampler(
    settings: TrainSettings,
    policy: Policy,
    folder: Path,
    lengths: tuple[int, int],
    memory: MemoryEstimate | None,
    distributed: Distributed,
) -> Iterator[tuple[Sampler, float | None]]:
    """Yield the sampler and, for a server, the largest `sampler_logprob_gap` that rounding can explain.

    `lengths` has the limits of a completion, and of a prompt with its completion.
    """
    if settings.engine == "local":
        yield LocalSampler(policy, lengths[0], settings.temperature, settings.sampling_batch_size), None
        return
    from fgrpo.rollout.vllm.sampler import VLLMSampler  # imported late: the HTTP client is slow to load
    from fgrpo.rollout.vllm.server import ServerPlan, open_server, served_lora_rank

    on_gpu = policy.device.type == "cuda"
    shared = any(distributed.all_gather(on_gpu and shares_device(settings, policy.device)))
    plan = ServerPlan(
        policy.model.name_or_path,
        str(policy.dtype).removeprefix("torch."),
        lengths[1],
        settings.temperature,
        served_lora_rank(policy.adapter.active_peft_config if policy.adapter else None),
        settings.trust_remote_code,
        settings.vllm_devices or (visible_gpu(policy.device.index or 0) if on_gpu else None),
        sleep_mode=shared and not settings.max_staleness,
    )
    if shared:
        torch.cuda.empty_cache()
        held = 0.0 if memory is None else memory.state + (0 if plan.sleep_mode else memory.update)
        plan = replace(
            plan, gpu_memory_utilization=max(0.1, SHARED_GPU_FRACTION - held / device_memory(policy.device))
        )

    sampler = limit = None
    with ExitStack() as stack:
        if distributed.is_main:
            weights = folder.absolute() / VLLM_WEIGHTS
            stack.callback(discard, weights)
            if not plan.model:  # a task's new model, which exists only in memory
                save_policy(policy, weights)
                plan = replace(plan, model=str(weights))
            sections = settings.section(EngineSettings), settings.section(ServerSettings)
            server = stack.enter_context(open_server(plan, *sections, folder / VLLM_LOG))
            if settings.endpoint and policy.adapter:  # an earlier run may have replaced the base's weights
                server.client.reload_weights(plan.model)
            limit = settings.max_logprob_gap or default_max_gap(policy.dtype, server.dtype)
            sampler = VLLMSampler(
                server,
                policy.tokenizer,
                policy.stop_tokens,
                weights,
                lengths[0],
                settings.temperature,
                max_staleness=settings.max_staleness,
                sleep_mode=plan.sleep_mode,
                max_logprob_gap=limit,
            )
        yield MainProcessSampler(sampler, distributed, shared), distributed.broadcast(limit)
