"""A run folder: who holds it, which files are live, and its SQL views."""
