"""The `shardscan` command line: argument parsing, printed results and exit codes."""

from scanner.cli.main import main

__all__ = ["main"]
