"""Lets verl 0.9.1 train on a CPU, when VERL_USE_EXTERNAL_MODULES names this module.

It adds a platform, and a transformers server in place of vLLM. verl's trainer, FSDP2 engine, agent loop,
reward loop and checkpoints run unchanged. Tests read what it records in the folder VERL_CPU_RECORDS.
"""

import json
import os
import socket
from contextlib import nullcontext
from pathlib import Path

import ray
import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

assert [name for _, name in socket.if_nameindex()] == ["lo"], "start this through tests/isolation.py"


def nothing(*_, **__):
    return 0


class Device:
    """torch.cpu, with the calls of torch.cuda that verl makes."""

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def get_device_name(self, *_):
        return "CPU"

    def mem_get_info(self, *_):
        return 2**30, 2**30

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, nothing)


class PlatformCPU(PlatformCUDA):
    """Ray's GPU resource stays, as a mere count."""

    device_name = vendor_name = "cpu"
    device_module = Device()
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = empty_cache = set_allocator_settings = nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return nullcontext()


set_platform(PlatformCPU())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the key under which the FSDP engine is registered
_init = torch.distributed.init_process_group  # verl asks for "cpu:gloo,cpu:gloo", which torch refuses
torch.distributed.init_process_group = lambda backend=None, **options: _init("gloo", **options)

# These read the platform as they are imported.
from verl.workers.rollout import base, replica  # noqa: E402


def record(name, row):
    with Path(os.environ["VERL_CPU_RECORDS"], f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")


class Server:
    """Like vLLM, it stops at the model's EOS and at `stop_token_ids`, and keeps that token."""

    def __init__(self, path, limit, seed):
        from transformers import AutoModelForCausalLM

        self.model, self.limit = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), limit
        self.base = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        self.step, self.seen = None, {}
        torch.manual_seed(seed)

    def load(self, weights, lora, step):
        if lora:
            factors, weights = weights, dict(self.base)
            for name in (name for name in factors if "lora_A" in name):
                update = factors[name.replace("lora_A", "lora_B")].float() @ factors[name].float()
                key = name.removeprefix("base_model.model.").partition(".lora_A")[0] + ".weight"
                weights[key] = weights[key] + lora["lora_alpha"] / lora["r"] * update
        self.model.load_state_dict(weights)
        self.step, self.seen = step, {}
        torch.save(self.model.state_dict(), Path(os.environ["VERL_CPU_RECORDS"], f"sampled-{step}.pt"))

    @torch.no_grad()
    def generate(self, request_id, prompt_ids, sampling_params, **_):
        stops = {self.model.config.eos_token_id, *sampling_params.get("stop_token_ids", ())}
        tokens, logprobs = [], []
        while len(tokens) < self.limit and not stops.intersection(tokens):
            if (row := (*prompt_ids, *tokens)) not in self.seen:
                self.seen[row] = self.model(torch.tensor([row])).logits[0, -1]
            distribution = (self.seen[row] / sampling_params["temperature"]).log_softmax(-1)
            tokens.append(int(distribution.exp().multinomial(1)))
            logprobs.append(float(distribution[tokens[-1]]))
        return replica.TokenOutput(
            token_ids=tokens,
            log_probs=logprobs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(replica.RolloutReplica):
    """`servers` stays empty, so sleeping and waking do nothing."""

    async def launch_servers(self):
        self._server_address = name = f"hf_server_{self.replica_rank}"
        arguments = self.model_config.path, self.config.response_length, self.replica_rank
        self._server_handle = ray.remote(Server).options(name=name).remote(*arguments)


class Rollout(base.BaseRollout):
    async def resume(self, tags):
        """The server never sleeps."""

    async def release(self):
        """The server never sleeps."""

    async def update_weights(self, weights, global_steps=None, peft_config=None, **_):
        server = ray.get_actor(f"hf_server_{torch.distributed.get_rank()}")
        await server.load.remote({name: w.detach().clone() for name, w in weights}, peft_config, global_steps)


replica.RolloutReplicaRegistry.register("hf", lambda: Replica)
base._ROLLOUT_REGISTRY["hf", "async"] = "verl_cpu.Rollout"


def record_updates():
    """Record each batch as the actor is about to read it, from verl's queue."""
    import transfer_queue
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    update = PPOTrainer._update_actor

    def recorded(self, batch, metrics):
        self.replay_buffer.poll_interval = 0.1  # its 2 s would be most of a step
        names = ["uid", "prompts", "responses", "rm_scores", "advantages"]
        data = transfer_queue.kv_batch_get(batch.keys, batch.partition_id, select_fields=names)
        for n, uid in enumerate(data["uid"]):
            row = {name: data[name][n].tolist() for name in names[1:]}
            record("updates", {"step": self.global_steps, "uid": getattr(uid, "data", uid), **row})
        return update(self, batch, metrics)

    PPOTrainer._update_actor = recorded


def __getattr__(name):
    """Give verl its own agent loop manager. Only the trainer's process asks, so no other imports it."""
    if name != "AgentLoopManager":
        raise AttributeError(name)
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ

    record_updates()
    return AgentLoopManagerTQ
