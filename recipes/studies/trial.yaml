# Rehearsal against the strongest of the frontier, on five seeds that had no part in choosing anything.
extends: maze.yaml
out: runs/studies/trial
seeds: [10, 11, 12, 13, 14]

arms:
  grpo: {}
  gamma-0.5: {gamma: 0.5}
  gamma-1: {gamma: 1}
  gamma-2: {gamma: 2}
  maxrl: {algorithm: maxrl}
  ours: {rehearsal: 0.875}
