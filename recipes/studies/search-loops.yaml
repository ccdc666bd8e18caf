# The best arms of the search, on mazes with several right paths.
extends: search.yaml
data: maze:11,loops=3
out: runs/studies/search-loops
only: [grpo, maxrl-gamma-2, maxrl-gamma-4, maxrl-gamma-8]
