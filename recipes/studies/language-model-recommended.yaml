# Does `recommended` do harm on the word problems? Its pass@1 needs a lower temperature than that study has.
extends: language-model.yaml
out: runs/studies/language-model-recommended
temperatures: [0.1, 1]

# In search-language-model.yaml, both settings had a higher pass@1 at GRPO's rate than at twice that.
arms:
  grpo: {}
  recommended: {algorithm: recommended}
  maxrl-gamma-2-kl-0.1: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}
