"""Decides which rows are bad, and names the fault. Each method is a file in `methods/`."""
