# Does the weight help each algorithm? With one update per batch they would all be the same.
extends: maze.yaml
out: runs/studies/algorithms
updates_per_step: 4

arms:
  grpo: {}
  dapo: {algorithm: dapo}
  cispo: {algorithm: cispo}
  fgrpo: {gamma: 0.5}
  fdapo: {algorithm: dapo, gamma: 0.5}
  fcispo: {algorithm: cispo, gamma: 0.5}
