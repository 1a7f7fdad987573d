"""Trains a student that samples in a few network evaluations."""
