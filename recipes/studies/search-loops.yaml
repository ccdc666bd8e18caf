# The best arms of the search, on mazes with several right paths.
extends: search.yaml
data: maze:11,loops=3
out: runs/studies/search-loops
only:
  - grpo
  - grpo-lr-2e-4
  - grpo-lr-5e-5
  - grpo-lr-2.5e-5
  - grpo-kl-0.1
  - grpo-kl-0.3
  - grpo-entropy-0.1
  - maxrl-gamma-2
  - maxrl-gamma-4
  - maxrl-gamma-8
  - maxrl-gamma-4-lr-5e-5
  - maxrl-gamma-4-lr-3e-5
  - maxrl-gamma-4-kl-0.03
  - maxrl-gamma-2-kl-0.1
