"""Selects the custom scorers of a scan, and validates their columns against all others."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from scanner.checks.columns import OUTPUT_COLUMNS, RESERVED_NAMES
from scanner.errors import RefusedError
from scanner.runs.run import Run
from scanner.runs.state import RunConfig
from scanner.scorers.custom import NO_SCORERS, CustomScorer, parse_scorer_names
from scanner.scorers.output_columns import build_output_schema
from scanner.storage.location import Location


def resolve_stored_scorers(run: Run) -> list[CustomScorer]:
    """Import the scorers of an existing run, for a scan that has no `--scorer`.

    Raises:
        RefusedError: A scorer cannot be imported, or its module is a file of the run.
    """
    names = parse_scorer_names([scorer.name for scorer in run.state.config.scorers])
    try:
        for name in names:
            if _is_module_inside_directory(name.partition(":")[0], run.directory):
                raise RefusedError(f"The module of {name} would be imported from the run itself.")
        return [*map(CustomScorer.resolve, names)]
    except RefusedError as error:
        raise RefusedError(
            f"{run.directory} was scanned with custom scorers. {error} To replace them, pass "
            f"--scorer, and to remove them, --scorer {NO_SCORERS}."
        ) from error


def build_custom_schema(scorers: Sequence[CustomScorer]) -> pa.Schema:
    """Return the fields of the columns of `scorers`.

    Raises:
        RefusedError: A column has an unsupported type, or an invalid or already used name.
    """
    columns_by_owner = ((f"--scorer {scorer.name}", scorer.columns) for scorer in scorers)
    try:
        return build_output_schema(columns_by_owner, [*RESERVED_NAMES, *OUTPUT_COLUMNS.names])
    except ValueError as error:
        raise RefusedError(str(error)) from error


def validate_kept_columns(scorers: Sequence[CustomScorer], config: RunConfig) -> None:
    """Raise `RefusedError` if a column of `scorers` has the name of a `--keep` column."""
    kept_names = {name.lower() for name in config.kept_column_names}
    for scorer in scorers:
        for column in scorer.columns:
            if column.name in kept_names:
                raise RefusedError(
                    f"Column {column.name!r} of --scorer {scorer.name} is also a column of --keep. "
                    "Rename the scorer's column."
                )


def _is_module_inside_directory(module_name: str, directory: Location) -> bool:
    """Return whether an import from the current directory could execute a file in `directory`."""
    module_path = Path.cwd().joinpath(*module_name.split("."))
    return directory.is_local and any(
        path.resolve().is_relative_to(Path(directory.url).resolve())
        for path in (*module_path.parents, *module_path.glob("__init__.*"))
    )
