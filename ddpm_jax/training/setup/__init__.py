"""Resolves the config, dataset and model of a run before its first step."""
