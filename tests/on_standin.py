"""What runs on the stand-in CUDA device, which cannot be undone: `python on_standin.py FOLDER`."""

import gc
import json
import sys
from pathlib import Path

import standin

standin.install()

import tiny  # noqa: E402
import torch  # noqa: E402
from gpu_check import correctness  # noqa: E402
from gpu_trace import trace  # noqa: E402

import fgrpo  # noqa: E402
from fgrpo.model import attention, kernels  # noqa: E402
from fgrpo.rollout import engine, local  # noqa: E402
from fgrpo.rollout.vllm import server  # noqa: E402

FOLDER = Path(sys.argv[1])
CASES = {
    "float32": {"dtype": "float32", "kl_coef": 0.1, "algorithm": "gspo", "updates_per_step": 2},
    "bfloat16": {"micro_batch_tokens": 20},
    "lora": {"lora_rank": 4, "activation_checkpointing": True},
    "plain": {"share_prefix": False, "algorithm": "simko"},
}
JOB = {
    "model": tiny.save(FOLDER / "model", tiny.model("qwen2")),
    "data": tiny.write_rows(
        FOLDER / "data.jsonl", [{"question": f"{a}+1+2=", "answer": a} for a in range(4)]
    ),
    "verifier": lambda completions, **_: [float(i % 2) for i in range(len(completions))],
    "max_new_tokens": 6,
}
RUN = JOB | {"steps": 1, "lr": 1e-3, "prompts_per_step": 2, "group_size": 4}


def observed(command):
    standin.reset()
    result = command()
    return result, {
        "faults": standin.faults[:],
        "waits": sorted({place.partition(":")[0] for _, place in standin.syncs}),
        "attention": dict(standin.attention),
        "left": standin.memory.live,
    }


def planned(command, **settings):
    def stop(plan, *_):
        raise LookupError(plan)

    server.open_server = stop
    try:
        command(**settings, engine="vllm", out=FOLDER / "unused")
    except LookupError as stopped:
        plan = stopped.args[0]
        return [plan.devices, plan.sleep_mode, plan.gpu_memory_utilization]


def failing(*_, **__):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


gc.disable()  # so that only a command's own clean-up frees memory
kernels.MIN_WEIGHTS = 500
found = {}
for name, case in CASES.items():
    run, found[name] = observed(lambda name=name, case=case: fgrpo.train(**RUN, **case, out=FOLDER / name))
    found[name]["grad_norm"] = run.metrics[0]["grad_norm"]
found["cpu"] = fgrpo.train(**RUN, **CASES["float32"], device="cpu", out=FOLDER / "cpu").metrics[0][
    "grad_norm"
]
sizes, generate = [], local.LocalSampler.generate
local.LocalSampler.generate = lambda self, requests: sizes.append(self.batch_size) or generate(self, requests)
_, found["eval"] = observed(lambda: fgrpo.evaluate(**JOB, samples=4, out=FOLDER / "eval"))
from fgrpo.evaluation.forgetting import forgetting  # noqa: E402

_, found["forgetting"] = observed(
    lambda: forgetting(FOLDER / "eval", model=FOLDER / "lora", out=FOLDER / "rare")
)
found["rows"] = sizes[0]
gc.enable()
found["against the plain model"] = correctness.against_plain("cuda", "bfloat16", 0, True, False)

attend, attention.scaled_dot_product_attention = attention.scaled_dot_product_attention, failing
try:
    fgrpo.evaluate(**JOB, out=FOLDER / "failing")
except RuntimeError as error:
    found["device error"] = str(error)
attention.scaled_dot_product_attention = attend

standin.memory.others, engine.free_share = 0.25 * standin.memory.total, lambda gpus: 0.5
found["plans"] = {
    "eval": planned(fgrpo.evaluate, **JOB),
    "train": planned(fgrpo.train, **RUN),
    "stale": planned(fgrpo.train, **RUN, max_staleness=1),
    "other card": planned(fgrpo.train, **RUN, vllm_devices="1"),
}
standin.memory.others, kernels.MIN_WEIGHTS = 0, 2**16
found["traces"] = [trace(recipe, 0, layers=2) for recipe in ("qwen2.5-math-1.5b", "qwen2.5-math-7b-lora")]
assert torch.cuda.is_available()
(FOLDER / "found.json").write_text(json.dumps(found))
