# The final comparison on Countdown. results/plan.md has its targets, and its other starting models and seeds.
extends: countdown.yaml
out: runs/studies/final-countdown/301
seed: 301
seeds: [11, 12]
learning_rates: []
learning_rate_arms: []
against: fixed

arms:
  grpo: {}
  grpo-half-rate: {lr: 1e-5}
  grpo-kl: {kl_coef: 0.1, lr: 1e-5}
  gamma-1: {gamma: 1, lr: 1e-5}
  fixed: {algorithm: maxrl, gamma: 4, lr: 1e-5}
  fixed-replay: {algorithm: maxrl, gamma: 4, lr: 1e-5, replay_coef: 0.1}
  fixed-half: {algorithm: maxrl, gamma: 4, lr: 1e-5, prompts_per_step: 4}
