"""Keeps the names of added columns distinct from those that a scan writes."""

from collections.abc import Iterable

from scanner.errors import RefusedError
from scanner.runs.state import RunConfig
from scanner.schema import AUDIT


def validate_added_columns(config: RunConfig, names: Iterable[str]) -> None:
    """Raise RefusedError if a scan with `config` also writes one of the added columns `names`."""
    owners = dict.fromkeys([*AUDIT.names, *config.output_names.values()], "the scan")
    owners |= {name.lower(): "--keep" for name in config.kept_column_names}
    for name in names:
        if name in owners:
            raise RefusedError(
                f"{name} cannot be both a column of {owners[name]} and one of `score` or "
                "`cluster`. Choose another name, or delete the added column with --remove."
            )
