# The same arms on mazes with several right paths, where MaxRL's rate is GRPO's.
extends: final-maze.yaml
data: maze:11,loops=3
out: runs/studies/final-loops/301

arms:
  grpo: {}
  grpo-half-rate: {lr: 5e-5}
  grpo-kl: {kl_coef: 0.1}
  gamma-1: {gamma: 1}
  fixed: {algorithm: maxrl, gamma: 4}
  fixed-replay: {algorithm: maxrl, gamma: 4, replay_coef: 0.1}
  fixed-half: {algorithm: maxrl, gamma: 4, prompts_per_step: 16}
