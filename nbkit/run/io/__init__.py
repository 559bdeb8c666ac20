"""A run in files: checkpoints, autosave and scripts."""
