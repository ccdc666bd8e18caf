"""Samplers, and the collector that turns problems into graded groups of rollouts."""
