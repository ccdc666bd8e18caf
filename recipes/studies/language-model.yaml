# SmolLM2-135M-Instruct on word problems, with sampled scores. benchmarks/word_problems.py wrote the problems.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: products.jsonl
extra_eval_data: [sums.jsonl]  # not trained on
chat: false
prompt_template: "Q: {prompt}\nA: "
out: runs/studies/language-model

# The warm-up teaches the model to answer with a number and stop, so that RL gains nothing from that.
seed: 100
sft_steps: 8
sft_batch_size: 8
sft_lr: 5e-5

gamma: 0
steps: 30
prompts_per_step: 8
group_size: 8
max_new_tokens: 5
lr: 1e-5  # GRPO's best pass@1 on seed 100, against 2e-5 and 3e-5
eval_every: 0
save_every: 0

holdout: 340
validation: 40
eval_samples: 64
temperatures: [0.3, 1]
sampling_batch_size: 1024
rare_share: 0.02

# Worked out beforehand, a difference of 3 points in pass@64 needs 8 to 35 seeds (docs/results.md).
seeds: [0, 1, 2, 3]
arms:
  grpo: {}
  gamma-1: {gamma: 1}
  matched-lr-1: {lr_matching_gamma: 1}
  recommended: {algorithm: recommended}
