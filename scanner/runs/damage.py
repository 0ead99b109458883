"""Explains a failed read of a run by its damaged files. A read that succeeds costs no request."""

from collections.abc import Iterator
from contextlib import contextmanager

from scanner.errors import DamagedRunError, OutageError, RefusedError, StorageError
from scanner.runs.curation.files import find_damaged_columns, validate_decisions_file
from scanner.runs.manifest import list_part_names
from scanner.runs.run import Run
from scanner.storage.location import Location


def find_damaged_files(run: Run) -> list[Location]:
    """Return the missing or truncated data files of a run or snapshot.

    Raises:
        StorageError: A directory cannot be listed, or an existing file cannot be read.
    """
    if (manifest := run.find_manifest()) is None:
        return [run.manifests_directory / str(run.state.progress.manifest_name)]
    row_counts = dict.fromkeys(list_part_names(manifest))
    damaged_parts = [
        directory / name
        for directory in run.part_directories
        for name in run.inventory.find_damaged_names(directory, row_counts)
    ]
    for column_set in run.state.curation.column_sets:
        damaged_parts += find_damaged_columns(run, column_set.parts)
    return damaged_parts + run.find_damaged_tables() + run.find_damaged_reconstructions()


@contextmanager
def translate_damage_errors(run: Run) -> Iterator[None]:
    """Convert the block's failure to read a data file, if `run` turns out to be damaged.

    Raises:
        DamagedRunError: The block raised an error that names a damaged file of `run`.
    """
    try:
        yield
    except (DamagedRunError, OutageError):
        raise
    except (RefusedError, StorageError, OSError) as error:
        message = str(error)
        # The state is read again, because a concurrent scan may have replaced the files.
        if ".parquet" in message and (current_run := Run.find(run.directory)):
            validate_decisions_file(current_run)
            files = find_damaged_files(current_run)
            if any(file.name in message for file in files):
                raise current_run.build_damage_error(files) from None
        raise
