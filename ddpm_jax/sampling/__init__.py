"""Samplers: time grids, step rules and the reverse loop."""
