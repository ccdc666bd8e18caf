# SmolLM2-135M-Instruct on products from 2 * 2 to 29 * 9. Is the weight more than a lower learning rate?
extends: ../multiplication.yaml
out: runs/studies/language-model
eval_samples: 64
rare_share: 0.05  # the paper's 1% would be two trajectories
save_every: 0

arms:
  grpo: {gamma: 0}
  matched-lr: {gamma: 0, lr_matching_gamma: 0.5}
  fgrpo: {gamma: 0.5}
