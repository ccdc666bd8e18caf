# The two finalists of search.yaml, on a seed that language-model.yaml does not use.
extends: language-model-recommended.yaml
out: runs/studies/search-language-model
seeds: [100]
arms:
  grpo: {}
  maxrl-gamma-4-lr-1e-5: {algorithm: maxrl, gamma: 4, lr: 1e-5}
  maxrl-gamma-4-lr-2e-5: {algorithm: maxrl, gamma: 4, lr: 2e-5}
  maxrl-gamma-2-kl-0.1-lr-1e-5: {algorithm: maxrl, gamma: 2, kl_coef: 0.1, lr: 1e-5}
  maxrl-gamma-2-kl-0.1-lr-2e-5: {algorithm: maxrl, gamma: 2, kl_coef: 0.1, lr: 2e-5}
