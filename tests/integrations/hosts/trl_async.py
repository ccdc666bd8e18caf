"""Trains `AsyncFGRPOTrainer` on a CPU, given a folder that holds `base`.

A transformers server on loopback stands in for vLLM, and PyTorch's attention for FlashAttention 3.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import tiny
import torch
from datasets import Dataset
from digits import first_shown
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl.trainer import async_grpo_trainer

from fgrpo.integrations.trl import VerifierReward
from fgrpo.integrations.trl_async import AsyncFGRPOConfig, AsyncFGRPOTrainer


def varlen_attention(queries, keys, values, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, **_):
    outputs = []
    for rows, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (
            x.transpose(0, 1) for x in (queries[slice(*rows)], keys[slice(*seen)], values[slice(*seen)])
        )
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Stay silent."""

    def reply(self, body):
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        config = {
            "lora_config": {"max_lora_rank": 16, "max_loras": 8},
            "parallel_config": {"data_parallel_size": 1},
            "model_config": {
                "dtype": "torch.float32",
                "logprobs_mode": "processed_logprobs",
                "max_model_len": 64,
            },
        }
        models = [{"id": self.server.base, "max_model_len": 64}]
        self.reply({"version": "0.35.0", "data": models, "vllm_config": config})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "{}")
        with self.server.lock:
            if self.path == "/v1/load_lora_adapter":
                base = AutoModelForCausalLM.from_pretrained(self.server.base)
                self.server.models[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
            answer = {"choices": [self.complete(body)]} if self.path == "/v1/completions" else {}
        self.reply(answer)

    @torch.no_grad()
    def complete(self, body):
        model, tokens, logprobs, tops = self.server.models[body["model"]], [], [], []
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            distribution = model(torch.tensor([body["prompt"] + tokens])).logits[0, -1].log_softmax(-1)
            tokens.append(int(distribution.exp().multinomial(1)))
            logprobs.append(float(distribution[tokens[-1]]))
            likeliest = distribution.topk(min(len(distribution), body["logprobs"])).indices.tolist()
            tops.append({f"token_id:{n}": float(distribution[n]) for n in [tokens[-1], *likeliest]})
        return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}


def record_samples(samples):
    """Record each rollout as the trainer packs it for an update."""
    collator = async_grpo_trainer.DataCollatorForRollout
    collate = collator.torch_call

    def recorded(self, examples):
        for sample in (sample for row in examples[0] for sample in row.samples):
            first = first_shown(sample["input_ids"][sample["completion_mask"] == 1].tolist())
            samples.append([int(sample["group_id"]), first, float(sample["advantage"])])
        return collate(self, examples)

    collator.torch_call = recorded


def main(folder):
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: 1e12  # it asks CUDA for the device's name
    record_samples(samples := [])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.base, server.models, server.lock = str(folder / "base"), {}, threading.Lock()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    values = {"max_steps": 30, "learning_rate": 2e-2, "save_strategy": "steps", "save_steps": 30}
    config = AsyncFGRPOConfig(
        str(folder / "out"),
        **tiny.TRL | values,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=3,
        logging_steps=1,
        gradient_checkpointing=False,
        max_concurrent_rollouts=16,
        vllm_server_base_url=f"http://127.0.0.1:{server.server_port}",
        focal_gamma=1,
    )
    prompts = [[{"role": "user", "content": f"{a}+{b}="}] for a in range(6) for b in range(6)]
    AsyncFGRPOTrainer(
        server.base,
        VerifierReward(f"{folder}/rewards.py:digit", verifier_workers=0),
        config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()
    (folder / "samples.json").write_text(json.dumps(samples))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
