# LoRA on one 24 GB GPU. It is sized by our memory estimate, and has not run on a GPU.
extends: qwen2.5-math-1.5b.yaml
out: runs/qwen2.5-math-1.5b-lora

lora_rank: 32
prompts_per_step: 32
lr: 1e-5
