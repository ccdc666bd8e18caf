# The final comparison on mazes with one path. results/plan.md has its targets, and its other starting models.
extends: maze.yaml
out: runs/studies/final-maze/301
seed: 301
seeds: [11]
validation: 250
temperatures: [0.1, 0.3, 0.5, 0.7, 1, 1.3, 1.6, 2, 2.5, 3]
against: fixed

arms:
  grpo: {}
  grpo-half-rate: {lr: 5e-5}
  grpo-kl: {kl_coef: 0.1}
  gamma-1: {gamma: 1}
  fixed: {algorithm: maxrl, gamma: 4, lr: 5e-5}
  fixed-replay: {algorithm: maxrl, gamma: 4, lr: 5e-5, replay_coef: 0.1}
  fixed-half: {algorithm: maxrl, gamma: 4, lr: 5e-5, prompts_per_step: 16}
