"""The settings that the views apply at query time. `--help` imports this module."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

NO_REASONS = "none"  # the value of `--ignore-reason` that clears a run's stored reasons


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """What `audit` and `duplicates` flag.

    Each field is also a DuckDB variable, a run setting, and a keyword of the commands.

    Attributes:
        false_alarm_rate: The largest p-value at which a finding is a reason.
        paper_rule: Whether a reconstruction error above the reference's largest is a reason.
        duplicate_threshold: The lowest similarity at which a row duplicates its group's kept row.
        ignore_reasons: The reasons that no row gets, sorted.
    """

    false_alarm_rate: float
    paper_rule: bool
    duplicate_threshold: float
    ignore_reasons: tuple[str, ...] = ()

    def build_override_sql(self, defaults: Self) -> str:
        """Return a `SET VARIABLE` line for each value that differs from that of `defaults`."""
        return "".join(
            f"SET VARIABLE {name} = {format_sql_literal(value)};\n"
            for name, value in asdict(self).items()
            if value != getattr(defaults, name)
        )


THRESHOLD_NAMES = tuple(field.name for field in fields(Thresholds))


def parse_threshold_options(**options: Any) -> dict[str, Any]:
    """Return the options that are not None, with the types of the fields of `Thresholds`."""
    values = {name: value for name, value in options.items() if value is not None}
    if "ignore_reasons" in values:
        values["ignore_reasons"] = parse_reason_names(values["ignore_reasons"])
    return values


def parse_reason_names(reasons: str | Sequence[str]) -> tuple[str, ...]:
    """Return the distinct names in values of `--ignore-reason`, which may be comma-separated."""
    texts = [reasons] if isinstance(reasons, str) else reasons
    names = {name.strip().lower() for text in texts for name in text.split(",")}
    return tuple(sorted(names - {"", NO_REASONS}))


def format_sql_literal(value: str | float | tuple[str, ...]) -> str:
    """Return a string, a number, a Boolean or a tuple of strings as SQL."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_sql_literal, value))}]::VARCHAR[]"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).lower()
