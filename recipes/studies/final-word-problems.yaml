# Which settings keep a task that is not trained on? results/plan.md has the other starting model and seeds.
extends: language-model.yaml
out: runs/studies/final-word-problems/301
seed: 301
seeds: [11, 12]
temperatures: [0.1, 1]
eval_max_successes: 8
against: fixed

arms:
  grpo: {}
  grpo-half-rate: {lr: 5e-6}
  grpo-kl: {kl_coef: 0.1}
  gamma-1: {gamma: 1}
  fixed: {algorithm: maxrl, gamma: 4}
  maxrl-gamma-2-kl: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}
