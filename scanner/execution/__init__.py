"""Starts workers, hands them units, and survives their deaths."""
