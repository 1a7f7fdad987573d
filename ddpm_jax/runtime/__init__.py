"""Paths, atomic I/O, the cache, devices, multi-host setup, signals, logging and JAX settings."""
