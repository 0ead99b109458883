"""Measurements of speed and fidelity. docs/performance.md has the commands and figures."""
