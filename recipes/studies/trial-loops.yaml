# The same on mazes with several right paths.
extends: trial.yaml
data: maze:11,loops=3
out: runs/studies/trial-loops
