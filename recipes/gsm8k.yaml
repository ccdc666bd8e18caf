# Grade-school word problems. This model solves few of them, so expect few active groups;
# with a GPU, pass a stronger --model and more --prompts-per-step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: openai/gsm8k:main
out: runs/gsm8k
prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."

holdout: 32
eval_samples: 4

steps: 100
prompts_per_step: 4
group_size: 8
max_new_tokens: 256
lr: 5e-6
