# SmolLM2-135M-Instruct on Countdown, with exact scores. Is the weight more than a lower learning rate?
# The task, the warm-up and the rates were set on GRPO alone, on other seeds than these.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: countdown:3,min_numbers=2,max_number=30,min_target=0,max_target=999
chat: false
prompt_template: "{prompt}="
out: runs/studies/countdown

# Just enough to teach the answers' form. A longer warm-up saturates pass@256, and leaves RL less to learn.
seed: 100
sft_steps: 5
sft_batch_size: 8
sft_lr: 5e-5

gamma: 0
steps: 40
prompts_per_step: 8
group_size: 8
lr: 2e-5  # in tuning, GRPO had a higher pass@1 here than at 1e-5
eval_every: 0
save_every: 0

eval_limit: 380
validation: 80
temperatures: [0.1, 0.5, 0.8, 1, 1.2, 1.4, 1.6, 1.8, 2, 2.4]

seeds: [2, 3, 4]
arms:
  grpo: {}
  gamma-1: {gamma: 1}
  matched-lr-1: {lr_matching_gamma: 1}
  maxrl: {algorithm: maxrl}
  recommended: {algorithm: recommended, lr: 1e-5}  # on seed 101, 2e-5 fell below the base's pass@256
  maxrl-gamma-2-kl-0.1: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}  # its rate is from search-countdown.yaml

# The middle rate is that of matched-lr-1.
learning_rates: [5e-6, 1e-5, 2e-5]
learning_rate_arms: [grpo, gamma-1, maxrl]
