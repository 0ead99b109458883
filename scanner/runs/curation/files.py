"""Stores, verifies and deletes the files that `RunCuration` refers to."""

from collections.abc import Iterable, Sequence

from scanner.errors import DamagedRunError
from scanner.runs.curation.state import ColumnParts, StoredScore
from scanner.runs.inventory import log_damaged_files, read_bytes_if_present
from scanner.runs.manifest import list_part_names
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest


def write_named_by_content(directory: Location, content: bytes, extension: str) -> str:
    """Write a file whose name is a digest of `content`, and return that name."""
    name = f"{compute_digest(content)}.{extension}"
    (directory / name).write_bytes(content)
    return name


def read_named_by_content(file: Location) -> bytes | None:
    """Read a file of `write_named_by_content`, or return None if it is missing or altered."""
    content = read_bytes_if_present(file)
    return content if file.name.startswith(f"{compute_digest(content)}.") else None


def read_head_file(run: Run, score: StoredScore) -> bytes:
    """Return the head of `score`.

    Raises:
        DamagedRunError: Its file is missing or altered.
    """
    file = run.heads_directory / score.file_name
    if (content := read_named_by_content(file)) is None:
        raise DamagedRunError(
            f"{run.directory} is damaged: the head of the column {score.name}, {file}, is missing "
            f"or truncated. Restore it, or run `shardscan score` to define {score.name} again or "
            "to --remove it."
        )
    return content


def validate_decisions_file(run: Run) -> None:
    """Raise DamagedRunError if the decisions of `review`, which no scan can rebuild, are lost."""
    name = run.state.curation.review_name
    if name and read_named_by_content(run.reviews_directory / name) is None:
        raise DamagedRunError(
            f"{run.directory} is damaged: its decisions, {run.reviews_directory / name}, are "
            "missing or truncated. Restore the file, or pass each CSV to `shardscan review` again."
        ) from None


def validate_curation_files(run: Run) -> None:
    """Raise DamagedRunError if a head of `score` or the decisions of `review` are lost."""
    validate_decisions_file(run)
    for score in run.state.curation.scores:
        read_head_file(run, score)


def find_damaged_columns(run: Run, parts: ColumnParts | None) -> list[Location]:
    """Return the missing or truncated files of `parts`, or its manifest if that is damaged."""
    if parts is None:
        return []
    if (manifest := run.find_manifest(parts.manifest_name)) is None:
        return [run.manifests_directory / parts.manifest_name]
    directory = run.columns_directory
    row_counts = dict.fromkeys(map(parts.get_file_name, list_part_names(manifest)))
    return [directory / name for name in run.inventory.find_damaged_names(directory, row_counts)]


def discard_damaged_columns(run: Run) -> None:
    """Mark each column set that has a damaged file as not computed, in memory, and log it."""
    for column_set in run.state.curation.column_sets:
        if damaged_files := find_damaged_columns(run, column_set.parts):
            log_damaged_files(damaged_files)
            run.update_curation(**{column_set.field_name: None})


def delete_unreferenced_curation_files(run: Run, live_runs: Sequence[Run]) -> None:
    """Delete the columns, heads and decisions that none of `live_runs` refers to.

    Raises:
        DamagedRunError: A manifest that lists some of those files is damaged.
    """
    curations = [live_run.state.curation for live_run in live_runs]
    live_parts = {entry.parts for curation in curations for entry in curation.column_sets}
    column_names = {
        parts.get_file_name(name)
        for parts in filter(None, live_parts)
        for name in list_part_names(run.read_manifest(parts.manifest_name))
    }
    _retain_files(run.columns_directory, column_names)
    run.inventory.retain_names(run.columns_directory, column_names.__contains__)
    _retain_files(run.heads_directory, (name for entry in curations for name in entry.head_names))
    _retain_files(run.reviews_directory, (curation.review_name for curation in curations))


def _retain_files(directory: Location, names: Iterable[str | None]) -> None:
    if stale_names := set(directory.list_names()).difference(names):
        directory.remove_files(stale_names)
        directory.remove_if_empty()
