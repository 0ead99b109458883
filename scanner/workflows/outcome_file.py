"""Keeps `RUN/nightly.json` from showing any outcome but that of the latest admitted job."""

from contextlib import ExitStack

from pydantic import BaseModel

from scanner.errors import OutageError, RefusedError, StorageError
from scanner.pipeline.context import validate_output_directory
from scanner.runs.run import SNAPSHOT_NAME_PATTERN
from scanner.runs.snapshots import OUTCOME_FILE_NAME, read_snapshot_outcome
from scanner.storage.lease import LEASES_DIRECTORY, Lease
from scanner.storage.location import Location
from scanner.storage.metadata import RUN_METADATA_NAME


class OutcomeFile(ExitStack):
    """A job's access to the run's outcome file. As a context manager, it releases the job's lease.

    The run's own lease is released between the scan and the gate, so a second lease, which only
    nightly jobs take, covers the whole job.

    Attributes:
        directory: The value of `--out`, which need not exist.
    """

    def __init__(self, directory: Location) -> None:
        super().__init__()
        self.directory = directory
        self._is_writable = False
        self._lease: Lease | None = None

    def claim(self, summary: BaseModel) -> None:
        """Acquire the job's lease, and replace the previous job's outcome with `summary`.

        Raises:
            RefusedError: The directory is a snapshot or has unrelated files, or another command
                is writing to it. The file is unchanged, and `write` does nothing.
            StorageError: The directory cannot be written.
        """
        self._validate_directory()
        self._is_writable = True  # also if a lease file cannot be written, as on a full disk
        try:
            self._lease = self.enter_context(Lease(self.directory / LEASES_DIRECTORY))
            with Lease(self.directory):
                self.write(summary)
        except RefusedError:
            self._is_writable = False
            raise

    def write(self, summary: BaseModel) -> None:
        """Replace the file, or delete it if it cannot be written.

        Raises:
            StoppedError: Another job has taken over the run.
            StorageError: The file could not be written.
        """
        if not self._is_writable:
            return
        file = self.directory / OUTCOME_FILE_NAME
        try:
            if self._lease:
                self._lease.ensure_held()
            file.write_model(summary)
        except StorageError as error:
            if isinstance(error, OutageError) and not file.is_local:
                raise  # a deletion would time out too
            self.directory.remove_files([file.name])  # needs no free space, and may free enough
            file.write_model(summary)

    def _validate_directory(self) -> None:
        """Parse no metadata file, because a damaged run must also record its failure."""
        directory = self.directory
        run_directory = directory.parent.parent
        if (
            directory.parent.name == "nights"
            and SNAPSHOT_NAME_PATTERN.fullmatch(directory.name)
            and (run_directory / RUN_METADATA_NAME).exists()
        ):
            raise RefusedError(
                f"{directory} is a nightly snapshot, which never changes. "
                f"Pass --out {run_directory}"
            )
        try:
            validate_output_directory(directory, [RUN_METADATA_NAME])
        except RefusedError:  # a run that has lost its metadata file still has its outcome
            if not read_snapshot_outcome(directory).outcome:
                raise
