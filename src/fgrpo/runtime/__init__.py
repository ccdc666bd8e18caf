"""Distributed jobs, worker processes, signals, progress, the hub and the user's own code."""
