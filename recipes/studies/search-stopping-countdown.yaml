# Four trials from search-stopping.yaml, at 64 rollouts a step.
# The starting model, the seed and the puzzles are not those of any reported study.
extends: countdown.yaml
out: runs/studies/search-stopping-countdown
seed: 200
seeds: [200]
eval_data: countdown:3,min_numbers=2,max_number=30,min_target=0,max_target=999@train
eval_limit: 250
validation: 50
temperatures: [0.1, 0.5, 1, 1.2, 1.4, 1.6]
learning_rates: []
learning_rate_arms: []

algorithm: maxrl
gamma: 4
lr: 1e-5  # that of `recommended` in search-countdown.yaml

arms:
  fixed-8-gamma-4: {}
  fixed-8-gamma-4-replay: {replay_coef: 0.1}
  fixed-4-gamma-4: {group_size: 4, prompts_per_step: 16}
  fixed-32-gamma-4: {group_size: 32, prompts_per_step: 2}
