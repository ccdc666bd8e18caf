# The main arms of the frontier, each at its best temperature.
extends: frontier.yaml
out: runs/studies/temperatures
only: [grpo, gamma-0.5, gamma-1, gamma-2, matched-lr-1, matched-lr-2, maxrl]
