"""Advantages, weights and losses."""
