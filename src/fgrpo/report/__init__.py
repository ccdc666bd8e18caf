"""Figures, drawn from files on disk alone."""
