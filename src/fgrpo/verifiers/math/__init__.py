"""The math verifier: find the final answer, read its structure, compare it with the gold."""
