# Chooses each baseline's setting for the frontier studies, on a seed that they do not use.
extends: maze.yaml
out: runs/studies/tuning
seeds: [100]

arms:
  grpo: {}
  gamma-1: {gamma: 1}
  pass-at-2: {algorithm: pass_at_k, pass_k: 2}
  pass-at-4: {algorithm: pass_at_k, pass_k: 4}
  pass-at-6: {algorithm: pass_at_k, pass_k: 6}
  smoothing-x1: {algorithm: differential_smoothing}
  smoothing-x3: {algorithm: differential_smoothing, smoothing_correct: 0.09, smoothing_wrong: 0.03}
  smoothing-0.3: {algorithm: differential_smoothing, smoothing_correct: 0.3, smoothing_wrong: 0}
  smoothing-1: {algorithm: differential_smoothing, smoothing_correct: 1, smoothing_wrong: 0}
  smoothing-3: {algorithm: differential_smoothing, smoothing_correct: 3, smoothing_wrong: 0}
  entropy-0.001: {entropy_coef: 0.001}
  entropy-0.03: {entropy_coef: 0.03}
  entropy-0.1: {entropy_coef: 0.1}
  entropy-0.3: {entropy_coef: 0.3}
  entropy-1: {entropy_coef: 1}
  kl-0.001: {kl_coef: 0.001}
  kl-0.03: {kl_coef: 0.03}
  kl-0.1: {kl_coef: 0.1}
  kl-0.3: {kl_coef: 0.3}
