"""Random models of Qwen2's architecture, and a description of the machine."""

import platform
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from fgrpo.model.loading import resolve_device
from fgrpo.runtime.machine import device_memory
from fgrpo.storage.folders import library_versions

# Layers, width, the MLP's width, heads, key heads and vocabulary.
SHAPES = {
    "qwen2.5-7b": (28, 3584, 18944, 28, 4, 152064),
    "qwen2.5-1.5b": (28, 1536, 8960, 12, 2, 151936),
    "qwen2.5-0.5b": (24, 896, 4864, 14, 2, 151936),
    "tiny": (2, 128, 256, 2, 1, 256),
}


def config(shape: str, layers: int | None = None) -> Qwen2Config:
    usual, width, mlp, heads, key_heads, vocabulary = SHAPES[shape]
    return Qwen2Config(
        vocab_size=vocabulary,
        num_hidden_layers=layers or usual,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=shape != "qwen2.5-7b",
        eos_token_id=0,
        initializer_range=0.1 if shape == "tiny" else 0.02,  # large, so that attending to a wrong token shows
    )


def tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {"<eos>": 0} | {chr(code): code for code in range(1, 256)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def save_tiny(folder: Path) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config("tiny")).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def describe_machine(name: str) -> dict[str, Any]:
    device = resolve_device(name)
    return {
        "passed": True,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU ({platform.machine()})",
        "memory_gb": device_memory(device) / 1e9,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        **library_versions(),
    }
