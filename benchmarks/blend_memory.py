"""Peak memory of `fgrpo blend` on two bfloat16 models with the shapes of Qwen2.5-7B.

    python benchmarks/blend_memory.py [LAYERS]

The peak depends on the largest tensor and not on the number of layers, so fewer than its 28 save disk space.
"""

import json
import resource
import subprocess
import sys
import time
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

SHAPES = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def write(folder: Path, layers: int, value: float) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, Qwen2Config

    from fgrpo.tasks.registry import TASKS

    config = Qwen2Config(**SHAPES, vocab_size=152_064, num_hidden_layers=layers)
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(folder)
    TASKS["maze"].create_model("small", 8, 0)[1].save_pretrained(folder)  # any tokenizer will do
    files = {name: f"{number}.safetensors" for number, name in enumerate(state)}
    for name, file in files.items():
        save_file({name: torch.full(state[name].shape, value, dtype=torch.bfloat16)}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def main() -> None:
    layers = int(sys.argv[1]) if sys.argv[1:] else 4
    with TemporaryDirectory() as scratch:
        base, trained, out = (Path(scratch) / name for name in ("base", "trained", "out"))
        # The pool is still open when the peak is read, so its process is not counted.
        with get_context("spawn").Pool(1) as pool:
            pool.starmap(write, [(base, layers, 0.0), (trained, layers, 1.0)])
            began = time.perf_counter()
            command = [sys.executable, "-m", "fgrpo", "blend", base, trained, "--weight", "0.5", "--out", out]
            subprocess.run(command, check=True)
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
        size = sum(path.stat().st_size for path in out.iterdir())
        seconds = time.perf_counter() - began
        print(f"{size / 1e9:.1f} GB written, peak memory {peak / 1e9:.1f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    main()
