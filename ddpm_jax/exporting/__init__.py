"""Exports a model: for the Hugging Face Hub, for diffusers, or as a StableHLO program."""
