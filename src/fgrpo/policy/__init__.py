"""The language model: loading, prompts, log-probabilities and decoding steps."""
