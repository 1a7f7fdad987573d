"""Run directories, checkpoints, saved models and sample files."""
