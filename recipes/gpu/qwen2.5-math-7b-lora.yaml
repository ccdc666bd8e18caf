# LoRA on one 80 GB GPU. It is sized by our memory estimate, and has not run on a GPU.
extends: qwen2.5-math-1.5b.yaml
model: Qwen/Qwen2.5-Math-7B
out: runs/qwen2.5-math-7b-lora

lora_rank: 32
lr: 1e-5
