"""Other libraries' model formats."""
