# Full fine-tuning on one 80 GB GPU, which vLLM shares through its sleep mode.
# It is sized by our memory estimate, and has not run on a GPU. See docs/gpu.md.
model: Qwen/Qwen2.5-Math-1.5B
data: agentica-org/DeepScaleR-Preview-Dataset
out: runs/qwen2.5-math-1.5b
prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
engine: vllm

eval_data: math500
eval_samples: 8
eval_every: 100

steps: 500
prompts_per_step: 64
updates_per_step: 2
group_size: 8
max_prompt_tokens: 1024
max_new_tokens: 3072  # with the prompt, the model's whole context
lr: 1e-6
lr_warmup_steps: 10
