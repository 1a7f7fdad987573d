"""The built-in networks and their layers."""
