"""Schedules, the forward and reverse processes, losses and the bound."""
