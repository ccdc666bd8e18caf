# Seven trials with fixed groups, at 256 rollouts a step. results/searches.md has those of groups that stop early.
# The starting model, the seed and the mazes are not those of any reported study.
# An arm is ranked by its mean pass@256 over the tasks, if its mean pass@1 is within 1 point of fixed-8-gamma-4's.
extends: maze.yaml
out: runs/studies/search-stopping
seed: 200
seeds: [200]
eval_data: maze:11@train
eval_limit: 600
validation: 150
temperatures: [0.1, 0.5, 1, 1.3, 1.6, 2]

algorithm: maxrl
gamma: 4
lr: 5e-5  # that of `recommended` in search.yaml

arms:
  fixed-8-gamma-4: {}
  fixed-8-gamma-4-replay: {replay_coef: 0.1}
  fixed-8-gamma-1: {gamma: 1}
  fixed-4-gamma-4: {group_size: 4, prompts_per_step: 64}
  fixed-4-gamma-1: {group_size: 4, prompts_per_step: 64, gamma: 1}
  fixed-32-gamma-4: {group_size: 32, prompts_per_step: 8}
  fixed-32-gamma-1: {group_size: 32, prompts_per_step: 8, gamma: 1}
