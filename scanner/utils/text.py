"""Formatting of text for the terminal."""

import difflib
from collections.abc import Iterable, Mapping

from scanner.utils.redaction import redact_credentials


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`: "1 row" or "2,400 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_counts(counts: Mapping[str, int]) -> str:
    """Return `counts` as a comma-separated list: "2,398 ok, 2 truncated"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the valid name closest to `unknown_name`, or else with all."""
    choices = sorted(valid_names)
    matches = difflib.get_close_matches(unknown_name.lower(), choices, 1)
    return f"Did you mean {matches[0]}?" if matches else f"Valid names: {', '.join(choices)}."


def sanitize_for_terminal(text: str) -> str:
    """Redact the credentials in `text` and escape its control characters, except newlines."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in redact_credentials(text)
    )
