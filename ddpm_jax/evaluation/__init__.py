"""Sample quality metrics, memorization and likelihood."""
