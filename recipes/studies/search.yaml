# The search for `--algorithm recommended`, on a seed that the frontier studies do not use.
extends: maze.yaml
out: runs/studies/search
seeds: [100]
validation: 250
temperatures: [0.1, 0.3, 0.5, 0.7, 1, 1.3, 1.6, 2, 2.5]

# DPH-RL first samples 512 problems, so it takes 16 steps fewer for the same number of rollouts.
arms:
  grpo: {}
  simko-0.1: {algorithm: simko, simko_alpha: 0.1}
  dph-0.05: {dph_coef: 0.05, steps: 234}
  w-reinforce: {algorithm: w_reinforce}
  gamma-1: {gamma: 1}
  gamma-3: {gamma: 3}
  maxrl: {algorithm: maxrl}
  maxrl-gamma-2: {algorithm: maxrl, gamma: 2}
  dph-0.3-any: {dph_coef: 0.3, dph_success_rate: 0.125, steps: 234}
  maxrl-gamma-4: {algorithm: maxrl, gamma: 4}
  maxrl-gamma-3: {algorithm: maxrl, gamma: 3}
  maxrl-gamma-2-simko: {algorithm: maxrl, gamma: 2, simko: true, simko_alpha: 0.1}
  maxrl-gamma-2-dph: {algorithm: maxrl, gamma: 2, dph_coef: 0.3, dph_success_rate: 0.125, steps: 234}
  maxrl-gamma-falling: {algorithm: maxrl, gamma: "0:5,250:1"}
  maxrl-gamma-rising: {algorithm: maxrl, gamma: "0:1,250:5"}
  simko: {algorithm: simko}
  simko-0.5: {algorithm: simko, simko_alpha: 0.5, simko_lambda: 1.5}
  w-reinforce-0.03: {algorithm: w_reinforce, positive_advantage_weight: 0.03}
  grpo-lr-2e-4: {lr: 2e-4}
  grpo-lr-5e-5: {lr: 5e-5}
  grpo-lr-2.5e-5: {lr: 2.5e-5}
  grpo-lr-1.25e-5: {lr: 1.25e-5}
  maxrl-gamma-4-lr-5e-5: {algorithm: maxrl, gamma: 4, lr: 5e-5}
  maxrl-gamma-8: {algorithm: maxrl, gamma: 8}
  maxrl-gamma-4-lr-3e-5: {algorithm: maxrl, gamma: 4, lr: 3e-5}
  maxrl-gamma-4-kl-0.03: {algorithm: maxrl, gamma: 4, kl_coef: 0.03}
  maxrl-gamma-2-kl-0.1: {algorithm: maxrl, gamma: 2, kl_coef: 0.1}
  # These give GRPO as many settings as MaxRL has.
  grpo-lr-7e-5: {lr: 7e-5}
  grpo-lr-3.5e-5: {lr: 3.5e-5}
  grpo-kl-0.1: {kl_coef: 0.1}
  grpo-kl-0.3: {kl_coef: 0.3}
  grpo-kl-1: {kl_coef: 1}
  grpo-kl-0.3-lr-5e-5: {kl_coef: 0.3, lr: 5e-5}
  grpo-entropy-0.1: {entropy_coef: 0.1}
  grpo-entropy-0.1-lr-5e-5: {entropy_coef: 0.1, lr: 5e-5}
