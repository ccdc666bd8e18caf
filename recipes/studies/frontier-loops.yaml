# The same arms on mazes with several right paths. Only the rate of `recommended` differs.
extends: frontier.yaml
data: maze:11,loops=3
out: runs/studies/frontier-loops

arms:
  grpo: {}
  gamma-0.5: {gamma: 0.5}
  gamma-1: {gamma: 1}
  gamma-2: {gamma: 2}
  matched-lr-1: {lr_matching_gamma: 1}
  matched-lr-2: {lr_matching_gamma: 2}
  maxrl: {algorithm: maxrl}
  dr-grpo: {algorithm: dr_grpo}
  pass-at-2: {algorithm: pass_at_k, pass_k: 2}
  pass-at-4: {algorithm: pass_at_k, pass_k: 4}
  smoothing: {algorithm: differential_smoothing, smoothing_correct: 3, smoothing_wrong: 0}
  entropy: {entropy_coef: 0.1}
  kl: {kl_coef: 0.1}
  recommended: {algorithm: recommended}
  maxrl-gamma-2-kl-0.1: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}
