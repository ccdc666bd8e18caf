# The same arms on mazes with several right paths.
extends: frontier.yaml
data: maze:11,loops=3
out: runs/studies/frontier-loops
