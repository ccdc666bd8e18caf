"""A stand-in for `vllm serve` that samples from a plain Hugging Face model, in a thread or as a command."""

import argparse
import copy
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

COMMAND = f"{sys.executable} {Path(__file__)}"

ROUTES = {
    "GET": {"/health", "/v1/models", "/server_info"},
    "POST": {
        *("/v1/completions", "/collective_rpc", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
        *("/reset_prefix_cache", "/sleep", "/wake_up", "/pause", "/resume", "/weight_checker"),
    },
}


class MockVLLM(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, source, uds=None):
        self.address_family = socket.AF_UNIX if uds else socket.AF_INET
        super().__init__(uds or ("127.0.0.1", 0), Handler)
        self.url = None if uds else f"http://127.0.0.1:{self.server_address[1]}"
        self.source, self.models, self.lock = str(source), {}, threading.Lock()
        self.calls, self.missing_routes, self.ignores_reloads, self.dies_at_reload = [], (), False, None
        self.paths, self.sources, self.asleep, self.paused = [], [], set(), False
        self.config = {
            "model_config": {
                "logprobs_mode": "processed_logprobs",
                "max_model_len": 256,
                "dtype": "torch.float32",
            },
            "lora_config": {"max_lora_rank": 16},
        }

    def model(self, name):
        from transformers import AutoModelForCausalLM

        key = "adapter" if name.startswith("fgrpo-adapter") else "base"
        if key not in self.models:
            self.models[key] = AutoModelForCausalLM.from_pretrained(self.source)
        return self.models[key]

    def answer(self, path, body):
        route = path.partition("?")[0]
        self.calls.append(route)
        self.paths.append(path)
        if route == "/sleep":
            self.asleep = {"weights", "kv_cache"}
            if path.endswith("2"):
                self.model("").to_empty(device="cpu").apply(
                    lambda m: [w.data.zero_() for w in m.parameters(False)]
                )
        if route == "/wake_up":
            self.asleep = self.asleep - {path.partition("=")[2]} if "=" in path else set()
        if route in ("/pause", "/resume"):
            self.paused = route == "/pause"
        if route == "/weight_checker":
            weights = self.model("").named_parameters()
            digests = {name: hashlib.sha256(weight.detach().numpy().tobytes()) for name, weight in weights}
            return {
                "checksums": {f"dp0:pp0:pcp0:tp0:{name}": own.hexdigest() for name, own in digests.items()}
            }
        if route == "/v1/models":
            return {"data": [{"id": "served"}]}
        if route == "/server_info":
            return {"vllm_config": self.config}
        if route == "/v1/completions":
            assert (self.asleep, self.paused) == (set(), False)
            return {"choices": [self.choice(body, index) for index in range(body["n"])]}
        if route in ("/collective_rpc", "/v1/load_lora_adapter"):
            assert "weights" not in self.asleep
            assert self.paused or self.asleep or "lora_path" in body
            self.load(body)
        return {"success": True}

    def load(self, body):
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        reloads = self.calls.count("/v1/load_lora_adapter" if "lora_path" in body else "/collective_rpc")
        if reloads == self.dies_at_reload:
            print("RuntimeError: the card fell off the bus", flush=True)
            os._exit(3)
        if self.ignores_reloads and reloads > 1:
            return
        if "lora_path" in body:
            assert "load_inplace" not in body
            base = copy.deepcopy(self.model("base"))
            self.models["adapter"] = PeftModel.from_pretrained(base, body["lora_path"])
        else:
            self.sources.append(body["kwargs"]["weights_path"])
            self.models["base"] = AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"]).float()

    def choice(self, body, index):
        import torch

        model, tokens, logprobs = self.model(body["model"]), [], []
        generator = torch.Generator().manual_seed(body["seed"] + index)
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            with torch.no_grad():
                logits = model(torch.tensor([body["prompt"] + tokens])).logits[0, -1] / body["temperature"]
            if body["top_k"] > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            tokens.append(torch.multinomial(logits.softmax(0), 1, generator=generator).item())
            logprobs.append(logits.log_softmax(0)[tokens[-1]].item())
        reason = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        return {
            "index": index,
            "text": "not to be tokenized",
            "token_ids": tokens,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": reason,
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        route = self.path.partition("?")[0]
        found = route in ROUTES[self.command] and route not in self.server.missing_routes
        with self.server.lock:
            reply = json.dumps(self.server.answer(self.path, body) if found else {"detail": "Not Found"})
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs=2)
    parser.add_argument("--uds")
    parser.add_argument("--die-at-reload", type=int)
    parser.add_argument("--fail", action="store_true")
    given, _ = parser.parse_known_args()
    assert os.environ["VLLM_SERVER_DEV_MODE"] == "1"
    assert "RANK" not in os.environ
    if given.fail:
        sys.exit("ValueError: no room for the KV cache")
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])  # as vLLM's engine core
    print("pids", os.getpid(), worker.pid, flush=True)
    print("arguments", sys.argv[1:], "token", os.environ.get("HF_TOKEN"), flush=True)  # vLLM logs these too
    server = MockVLLM(given.words[1], given.uds)
    server.dies_at_reload = given.die_at_reload
    server.serve_forever()
