"""Generated tasks, each in its own folder, and the lookup of a source by its name."""
