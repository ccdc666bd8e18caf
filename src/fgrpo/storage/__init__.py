"""Output folders and their file formats."""
