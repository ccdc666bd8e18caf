# The same arms on mazes with several right paths.
extends: temperatures.yaml
data: maze:11,loops=3
out: runs/studies/temperatures-loops
