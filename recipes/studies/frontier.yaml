# Every method at the same number of rollouts. Each baseline has its setting from tuning.yaml: the best
# pass@256 of those within 5 points of GRPO's pass@1.
extends: maze.yaml
out: runs/studies/frontier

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
  recommended: {algorithm: recommended, lr: 5e-5}  # its rate is from search.yaml
  maxrl-gamma-2-kl-0.1: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}

# The two lower rates are those of matched-lr-2 and matched-lr-1.
learning_rates: [3.125e-5, 5e-5, 1e-4]
learning_rate_arms: [grpo, gamma-1, maxrl]

# As in the paper, by pass@1, but on mazes that are not reported.
choose:
  fgrpo: [gamma-0.5, gamma-1, gamma-2]
validation: 250

# From nearly greedy to past every model's best. The same 250 mazes choose among them.
temperatures: [0.1, 0.3, 0.5, 0.7, 1, 1.3, 1.6, 2, 2.5, 3, 4]
