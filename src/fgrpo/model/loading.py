"""Load a policy from the hub or a folder."""

import copy
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file, logging

from fgrpo.data.stop_tokens import find_stop_tokens
from fgrpo.errors import InputError, describe_error, explain_out_of_memory
from fgrpo.model import multimodal, quantization
from fgrpo.model.policy import Policy
from fgrpo.model.settings import PolicySettings, RuntimeSettings
from fgrpo.model.source import model_source, owning_run, refuse_unfinished_run
from fgrpo.runtime.distributed import distributed_from_env
from fgrpo.runtime.hub import advice, offline_if_unreachable
from fgrpo.runtime.user_code import python_object

log = getLogger(__name__)

_LOADING = "loading the model", "Use a smaller one, or dtype bfloat16; in training, with lora_rank."


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a model except its weights."""

    weights: str  # the model's folder or hub name; for an adapter, its base's
    adapter: str | None
    lora: Any  # the adapter's peft config
    config: Any
    tokenizer: Any
    multimodal_base: Path | None
    loaded: Any = None  # the model itself, if the caller has loaded it
    load_in_4bit: bool = False  # the user has asked for it, or the adapter was trained so

    def stop_tokens(self) -> list[int]:
        return find_stop_tokens(self.tokenizer, self.config.get_text_config(), self.generation_config())

    def generation_config(self) -> Any:
        if self.loaded is not None:
            return self.loaded.generation_config
        try:
            with offline_if_unreachable(self.weights):
                return GenerationConfig.from_pretrained(self.weights)
        except OSError:  # a model need not have one
            return None


def read_model_files(source: str, trust_remote_code: bool = False, load_in_4bit: bool = False) -> ModelFiles:
    """Read the config and tokenizer of a model, a LoRA adapter or a run's model."""
    if given := python_object(source, "model"):
        if load_in_4bit:
            raise InputError("load_in_4bit needs the model's folder or hub name, and not a loaded model.")
        return _loaded_files(*given)
    if not Path(source).is_dir() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise InputError(f"There is no model folder {source!r}.")
    refuse_unfinished_run(source)
    if Path(source := model_source(named := source)).name.startswith("checkpoint-") and source != named:
        log.info("Using the newest checkpoint, %s.", source)
    if (
        load_in_4bit
        and (run := owning_run(source))
        and Path(source).name == "model"
        and (run / "adapter").is_dir()
    ):
        source = str(run / "adapter")  # rounding the merged weights would undo what the adapter has learned
    with explain_load_errors(source):
        lora = _adapter_config(source)
    weights = lora.base_model_name_or_path if lora else source
    with explain_load_errors(source), offline_if_unreachable(weights):
        config = AutoConfig.from_pretrained(weights, trust_remote_code=trust_remote_code)
        has_tokenizer = not lora or (Path(source) / "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(
            source if has_tokenizer else weights, trust_remote_code=trust_remote_code
        )
        base = None if config.get_text_config() is config else multimodal.base_folder(weights)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source!r} has no tokenizer files. Save the tokenizer beside the model.")
    if load_in_4bit and getattr(config, "quantization_config", None):
        raise InputError(f"{weights} is quantized already. For load_in_4bit, name the original model.")
    load_in_4bit |= bool(lora and quantization.recorded_layers(source))
    return ModelFiles(weights, source if lora else None, lora, config, tokenizer, base, None, load_in_4bit)


def _loaded_files(model: Any, tokenizer: Any) -> ModelFiles:
    lora = getattr(model, "active_peft_config", None)
    if lora and lora.peft_type != "LORA":
        raise InputError(f"Only LoRA adapters are supported, and this is {lora.peft_type.value}.")
    if not lora and getattr(model, "peft_config", None):
        raise InputError("The model's adapter was added by transformers. Load it as a PeftModel instead.")
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(f"{type(model).__name__} is not a causal language model from transformers.")
    return ModelFiles(model.name_or_path, None, lora, model.config, tokenizer, None, model)


def _borrowed_policy(
    runtime: RuntimeSettings, files: ModelFiles, training: PolicySettings | None, seed: int
) -> Policy:
    """Training changes the caller's model in place, as in TRL. An evaluation changes no weights."""
    model, device = files.loaded, resolve_device(runtime.device)
    if runtime.device == "auto" and model.device.type == "cuda":
        device = model.device
    own = runtime.dtype == "auto" and model.dtype == torch.bfloat16 and not training
    dtype = model.dtype if own else resolve_dtype(runtime.dtype, device)
    frozen = not training or files.lora or training.lora_rank
    if model.dtype not in (torch.float32, dtype if frozen else None):
        model = (model if training else copy.deepcopy(model)).to(dtype if frozen else torch.float32)
    adapter = model if files.lora else None
    if training and files.lora:
        if training.lora_rank not in (0, files.lora.r):
            raise InputError(
                f"lora_rank is {training.lora_rank}, but the model has an adapter of rank {files.lora.r}."
            )
        if not (trained := [weight for weight in model.parameters() if weight.requires_grad]):
            raise InputError("The model's adapter is frozen. Load it with is_trainable=True.")
        for weight in trained:
            weight.data = weight.data.float()
    elif training and training.lora_rank:
        adapter = _new_adapter(model, training, seed)
    model = model.get_base_model() if files.lora else model
    return Policy(model.to(device), files.tokenizer, dtype, adapter, None, runtime.matmul_backend)


@explain_out_of_memory(*_LOADING)
def load_policy(
    runtime: RuntimeSettings, source: str | ModelFiles, training: PolicySettings | None = None, seed: int = 0
) -> Policy:
    """Load a model, a LoRA adapter or a run's model. Given an adapter, training continues in that adapter."""
    device = resolve_device(runtime.device)
    dtype = resolve_dtype(runtime.dtype, device)
    files = (
        read_model_files(source, runtime.trust_remote_code, runtime.load_in_4bit)
        if isinstance(source, str)
        else source
    )
    if files.loaded is not None:
        return _borrowed_policy(runtime, files, training, seed)
    if files.load_in_4bit and training and not (files.adapter or training.lora_rank):
        raise InputError("Weights in 4 bits cannot be trained, so load_in_4bit needs lora_rank.")
    options = quantization.loading_options(dtype, device) if files.load_in_4bit else {}
    # Frozen weights need no float32 master copy.
    stored = dtype if files.adapter or training is None or training.lora_rank else torch.float32
    with (
        explain_load_errors(files.adapter or files.weights),
        offline_if_unreachable(files.weights),
        explain_out_of_memory(*_LOADING),
        without_progress_bars()
        if Path(files.weights).is_dir()
        else nullcontext(),  # a download keeps its bar
    ):
        model = _complete_model(
            files.weights, dtype=stored, trust_remote_code=runtime.trust_remote_code, **options
        )
    quantization.keep_differentiable(model)
    adapter = None
    if files.adapter:
        adapter = stored_adapter(model, files.adapter, training.lora_rank if training else 0)
    elif training and training.lora_rank:
        adapter = _new_adapter(model, training, seed)
    return Policy(
        model.to(device), files.tokenizer, dtype, adapter, files.multimodal_base, runtime.matmul_backend
    )


@explain_out_of_memory(*_LOADING)
def load_rounded(source: str, layers: Collection[str], dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Load a model on the CPU as plain layers, with the values that these ones have in 4 bits."""
    from transformers.pytorch_utils import Conv1D

    with explain_load_errors(source), without_progress_bars():
        model = _complete_model(source, dtype=dtype, trust_remote_code=trust_remote_code)
    for layer in map(model.get_submodule, layers):
        layer.weight.data = quantization.rounded(layer.weight.data, isinstance(layer, Conv1D)).to(dtype)
    return model


def check_weights(files: ModelFiles, trust_remote_code: bool) -> None:
    """Refuse a model or adapter with missing weights, without loading it. A server may not notice."""
    try:
        with offline_if_unreachable(files.weights), without_progress_bars():
            options = {"device_map": "meta", "use_kernels": False, "trust_remote_code": trust_remote_code}
            model = _complete_model(files.weights, **options)
    except InputError:
        raise
    except Exception as error:  # the server may read what we cannot, such as a quantized model
        log.debug("The weights cannot be checked: %s", error)
        return
    if files.adapter:
        stored_adapter(model, files.adapter, 0)


def _complete_model(source: str, **options: Any) -> Any:
    """transformers fills a weight that is missing from the files with random numbers."""
    model, found = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"The files of {source!r} lack {len(missing)} of the model's weights, such as {missing[0]}. "
            "They may be incomplete, or saved from another architecture or under other names."
        )
    return model


@contextmanager
def explain_load_errors(source: str) -> Iterator[None]:
    try:
        with offline_if_unreachable(source):
            yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, UnpicklingError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {source!r} as a causal language model. {advice(error)}\n{describe_error(error)}"
        ) from None


def policy_from_model(runtime: RuntimeSettings, model: Any, tokenizer: Any) -> Policy:
    """Move a model that is already in memory to the chosen device, and wrap it."""
    device = resolve_device(runtime.device)
    dtype = resolve_dtype(runtime.dtype, device)
    return Policy(model.to(device), tokenizer, dtype, matmul_backend=runtime.matmul_backend)


def restore_weights(policy: Policy, folder: Path) -> None:
    """Load the weights that `save_policy` saved into an existing policy."""
    if policy.adapter:
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(policy.adapter, load_peft_weights(str(folder), device="cpu"))
    else:
        # `from_pretrained` is needed because the names in the file may differ from those in the model.
        with without_progress_bars():
            saved = type(policy.model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        policy.model.load_state_dict(saved.state_dict())


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' own progress bars, which would garble the run's."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def is_adapter(source: str) -> bool:
    if given := python_object(source, "model"):
        return hasattr(given[0], "active_peft_config")
    with suppress(InputError), explain_load_errors(source):  # loading the model explains what is wrong
        return find_adapter_config_file(model_source(source)) is not None
    return False


def _adapter_config(source: str) -> Any:
    if find_adapter_config_file(source) is None:
        return None
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source)
    if config.peft_type != "LORA":
        raise ValueError(f"only LoRA adapters are supported, and this is {config.peft_type.value}")
    return config


def stored_adapter(model: Any, source: str, wanted_rank: int) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings(), offline_if_unreachable(source):
        # These are the aliases that `multimodal.add_adapter_aliases` stores.
        warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['[\w.]*language_model")
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # in `check_weights`
        warnings.filterwarnings("error", "(?s).*Found missing adapter keys")
        try:
            adapter = PeftModel.from_pretrained(model, source, is_trainable=True)
        except UserWarning as missing:
            raise InputError(
                f"The adapter {source!r} lacks some weights. {describe_error(missing)}"
            ) from None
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


def resolve_device(name: str) -> torch.device:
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


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # Most CPUs and GPUs before Ampere only emulate bfloat16, which is slower than float32.
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if native else torch.float32
