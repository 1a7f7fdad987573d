"""Sampling on all devices, input files and the tuned solver cache."""
