"""Save a policy so that it loads wherever its base model does."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import GenerationConfig

from fgrpo.data.stop_tokens import end_of_turn
from fgrpo.model import multimodal
from fgrpo.model.loading import load_rounded, stored_adapter, without_progress_bars
from fgrpo.model.policy import Policy
from fgrpo.model.quantization import write_record


def save_policy(policy: Policy, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Save the model, or under LoRA the adapter alone, with the tokenizer. A `dtype` rounds the model."""
    if policy.adapter:
        _save_adapter(policy, folder)
    else:
        _save_whole(policy.model, policy, folder, None if policy.multimodal_base else dtype)
    policy.tokenizer.save_pretrained(folder)


def save_merged(
    policy: Policy, folder: Path, keep_adapter: bool = False, trust_remote_code: bool = False
) -> None:
    """Fold the adapter into the model and save that. Without `keep_adapter`, it may happen in place."""
    adapter = copy.deepcopy(policy.adapter) if keep_adapter else policy.adapter
    if layers := policy.quantized_layers:  # merged in 4 bits, the update would be rounded away
        with TemporaryDirectory(dir=folder) as scratch:
            _save_adapter(policy, Path(scratch))
            base = load_rounded(policy.model.name_or_path, layers, torch.float32, trust_remote_code)
            adapter = stored_adapter(base, scratch, 0)
        write_record(folder, layers)
    # In bfloat16 the sum would round small updates away.
    _untie_adapted_embeddings(adapter.to("cpu", torch.float32).get_base_model())
    _save_whole(adapter.merge_and_unload(), policy, folder)
    policy.tokenizer.save_pretrained(folder)


def save_rounded_base(policy: Policy, folder: Path, trust_remote_code: bool) -> None:
    """Save a 4-bit base as plain weights with the same values, which any server can load."""
    base = load_rounded(policy.model.name_or_path, policy.quantized_layers, policy.dtype, trust_remote_code)
    _save_whole(base, policy, folder)
    policy.tokenizer.save_pretrained(folder)


def _untie_adapted_embeddings(model: Any) -> None:
    """Merging into a weight that the embedding and the head share would change both."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head is not None and head.weight is embedding.weight and (embedding, head) != layers:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def save_for_serving(policy: Policy, folder: Path, dtype: torch.dtype) -> None:
    """Save only what a running server needs: the adapter, or the weights in the server's precision."""
    if policy.adapter:
        _save_adapter(policy, folder)
    else:
        _save_pretrained(policy.model, folder, state_dict=_rounded_state(policy.model, dtype))


def _rounded_state(model: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    keep = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    copies: dict[int, torch.Tensor] = {}  # by address, so that tied weights stay tied
    state = model.state_dict()
    for name, weight in state.items():
        if name in names and not any(part in name for part in keep):
            if weight.data_ptr() not in copies:
                copies[weight.data_ptr()] = weight.to(dtype).cpu()
            state[name] = copies[weight.data_ptr()]
    return state


def _save_adapter(policy: Policy, folder: Path) -> None:
    policy.adapter.save_pretrained(folder)
    write_record(folder, policy.quantized_layers)
    if policy.multimodal_base:
        multimodal.add_adapter_aliases(folder, policy.multimodal_base)


def _save_whole(model: Any, policy: Policy, folder: Path, dtype: torch.dtype | None = None) -> None:
    multimodal_base = policy.multimodal_base
    if end_of_turn(policy.tokenizer):  # other programs must stop where training did
        model.generation_config.eos_token_id = policy.stop_tokens
    if dtype and dtype != model.dtype:
        _save_pretrained(model, folder, state_dict=_rounded_state(model, dtype))
        config = copy.deepcopy(model.config)  # transformers has recorded the precision in memory
        config.dtype = dtype
        config.save_pretrained(folder)
        return
    if not multimodal_base:
        _save_pretrained(model, folder)
        return
    with without_progress_bars():
        _save_pretrained(multimodal.with_other_modalities(model, multimodal_base), folder)
    multimodal.copy_processor_files(multimodal_base, folder)


def _save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    # transformers loads generation settings that it then refuses to save, such as top_k without do_sample.
    shipped, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with without_progress_bars():
            model.save_pretrained(folder, **options)
    finally:
        model.generation_config = shipped
    shipped.to_json_file(folder / "generation_config.json")
