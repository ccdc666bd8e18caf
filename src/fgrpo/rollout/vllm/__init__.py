"""Sampling with a vLLM server over HTTP. vLLM pins its own torch, so it is never imported here."""
