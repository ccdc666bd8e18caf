# A real model on a laptop CPU: small products, such as "What is 17 * 6?".
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: multiplication.jsonl
out: runs/multiplication

holdout: 48
eval_samples: 8
eval_every: 0

steps: 30
prompts_per_step: 4
group_size: 8
max_new_tokens: 24
lr: 2e-5
