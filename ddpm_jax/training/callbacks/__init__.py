"""The side effects of the training loop."""
