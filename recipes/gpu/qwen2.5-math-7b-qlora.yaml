# LoRA on a 4-bit base, on one 24 GB GPU. It is sized by our memory estimate, and has not run on a GPU.
extends: qwen2.5-math-7b-lora.yaml
out: runs/qwen2.5-math-7b-qlora

load_in_4bit: true
# vLLM would need its own 15 GB of weights. With a second card, use --engine vllm --vllm-devices 1.
engine: local
prompts_per_step: 16
eval_limit: 100
