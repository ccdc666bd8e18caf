# Is there a dip at middling group sizes, and does F-GRPO at 8 match GRPO at 32?
# Prompts and steps are the same in every arm, as in the paper, so a larger group has more rollouts.
extends: maze.yaml
data: maze:11,loops=3
out: runs/studies/group-size

grid:
  group_size: [2, 8, 32]
  gamma: [0, 0.5, 1]
against: group_size=8,gamma=0
