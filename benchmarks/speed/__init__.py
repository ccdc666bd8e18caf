"""`make bench`: our trainer and sampler beside TRL's, and with vLLM. docs/performance.md has the method."""
