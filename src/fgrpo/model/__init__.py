"""The language model: loading, prompts, log-probabilities, decoding and fast kernels."""
