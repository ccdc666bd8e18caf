# The same trials on mazes with several right paths.
extends: search-stopping.yaml
data: maze:11,loops=3
eval_data: maze:11,loops=3@train
out: runs/studies/search-stopping-loops
lr: 1e-4  # that of `recommended` in search-loops.yaml
