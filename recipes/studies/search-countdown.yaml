# The two finalists of search.yaml, on a seed that countdown.yaml does not use.
extends: countdown.yaml
out: runs/studies/search-countdown
seeds: [101]
learning_rates: []
learning_rate_arms: []
arms:
  grpo: {}
  maxrl-gamma-4-lr-1e-5: {algorithm: maxrl, gamma: 4, lr: 1e-5}
  maxrl-gamma-2-kl-0.1-lr-1e-5: {algorithm: maxrl, gamma: 2, kl_coef: 0.1, lr: 1e-5}
  maxrl-gamma-2-kl-0.1-lr-2e-5: {algorithm: maxrl, gamma: 2, kl_coef: 0.1, lr: 2e-5}
