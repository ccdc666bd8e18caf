"""Load a policy from the hub or a folder, and save it so that `from_pretrained` loads it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file, logging

from fgrpo.errors import InputError, describe_error, explain_out_of_memory
from fgrpo.model.policy import Policy
from fgrpo.model.settings import PolicySettings, RuntimeSettings
from fgrpo.model.source import model_source
from fgrpo.runtime.distributed import distributed_from_env
from fgrpo.runtime.hub import advice

_LOADING = "loading the model", "Use a smaller one, or dtype bfloat16; in training, with lora_rank."


@explain_out_of_memory(*_LOADING)
def load_policy(
    runtime: RuntimeSettings, source: str, training: PolicySettings | None = None, seed: int = 0
) -> Policy:
    """Load a model, a LoRA adapter or a run's model. Given an adapter, training continues in that adapter."""
    device = _device(runtime.device)
    dtype = _dtype(runtime.dtype, device)
    if not Path(source).is_dir() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise InputError(f"There is no model folder {source!r}.")
    source = model_source(source)
    remote = {"trust_remote_code": runtime.trust_remote_code}
    try:
        base = _adapter_base(source)
        # Frozen weights need no float32 master copy.
        stored = dtype if base or training is None or training.lora_rank else torch.float32
        # The progress bar is hidden for a local folder, and shown for a download.
        with (
            explain_out_of_memory(*_LOADING),
            _without_bars() if Path(base or source).is_dir() else nullcontext(),
        ):
            model = AutoModelForCausalLM.from_pretrained(base or source, dtype=stored, **remote)
        has_tokenizer = not base or (Path(source) / "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(source if has_tokenizer else base, **remote)
    except (OSError, ValueError, RuntimeError, ImportError, UnpicklingError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {source!r} as a causal language model. {advice(error)}\n{describe_error(error)}"
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source!r} has no tokenizer files. Save the tokenizer beside the model.")
    adapter = None
    if base:
        adapter = _stored_adapter(model, source, training.lora_rank if training else 0)
    elif training and training.lora_rank:
        adapter = _new_adapter(model, training, seed)
    return Policy(model.to(device), tokenizer, dtype, adapter)


def policy_from_model(runtime: RuntimeSettings, model: Any, tokenizer: Any) -> Policy:
    """Move a model that is already in memory to the chosen device, and wrap it."""
    device = _device(runtime.device)
    return Policy(model.to(device), tokenizer, _dtype(runtime.dtype, device))


def save_policy(policy: Policy, folder: Path) -> None:
    """Save the model, or under LoRA the adapter alone, with the tokenizer."""
    if policy.adapter:
        policy.adapter.save_pretrained(folder)
    else:
        _save_model(policy.model, folder)
    policy.tokenizer.save_pretrained(folder)


def save_merged(policy: Policy, folder: Path) -> None:
    """Fold the adapter into the model and save that. The policy cannot be trained afterwards."""
    # In bfloat16 the sum would round small updates away.
    _save_model(policy.adapter.to("cpu", torch.float32).merge_and_unload(), folder)
    policy.tokenizer.save_pretrained(folder)


def restore_weights(policy: Policy, folder: Path) -> None:
    """Load the weights that `save_policy` saved into an existing policy."""
    if policy.adapter:
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(policy.adapter, load_peft_weights(str(folder), device="cpu"))
    else:
        # `from_pretrained` is needed because the names in the file may differ from those in the model.
        with _without_bars():
            saved = type(policy.model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        policy.model.load_state_dict(saved.state_dict())


def _save_model(model: Any, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save, such as top_k without do_sample.
    shipped, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with _without_bars():
            model.save_pretrained(folder)
    finally:
        model.generation_config = shipped
    shipped.to_json_file(folder / "generation_config.json")


@contextmanager
def _without_bars() -> Iterator[None]:
    """Hide transformers' own progress bars, which would garble the run's."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _adapter_base(source: str) -> str | None:
    if find_adapter_config_file(source) is None:
        return None
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source)
    if config.peft_type != "LORA":
        raise ValueError(f"only LoRA adapters are supported, and this is {config.peft_type.value}")
    return config.base_model_name_or_path


def _stored_adapter(model: Any, source: str, wanted_rank: int) -> Any:
    from peft import PeftModel

    adapter = PeftModel.from_pretrained(model, source, is_trainable=True)
    rank = adapter.active_peft_config.r
    if wanted_rank not in (0, rank):
        raise InputError(f"lora_rank is {wanted_rank}, but {source!r} is an adapter of rank {rank}.")
    return adapter


def _new_adapter(model: Any, settings: PolicySettings, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=settings.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"lora_targets does not suit this model. {describe_error(error)}") from None


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and distributed_from_env().world_size > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices.")
    if device.type == "cuda" and distributed_from_env().world_size > 1:
        torch.cuda.set_device(device)  # NCCL works on the current device
    return device


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # Most CPUs and GPUs before Ampere only emulate bfloat16, which is slower than float32.
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if native else torch.float32
