"""Snapshots of a run, which the nightly job keeps in `RUN/nights/`.

A snapshot is a metadata file that references the run's own data files, and so protects them from
garbage collection.
"""

import json
import logging
from datetime import UTC, datetime
from itertools import takewhile

from scanner.errors import RefusedError
from scanner.runs.inventory import read_bytes_if_present
from scanner.runs.run import Run
from scanner.runs.state import RUN_METADATA
from scanner.storage.location import Location
from scanner.storage.metadata import StoredModel
from scanner.utils.concurrency import map_in_threads

logger = logging.getLogger(__name__)

OUTCOME_FILE_NAME = "nightly.json"  # written last, so a snapshot that has it is complete


class SnapshotOutcome(StoredModel):
    """The keys of a snapshot's OUTCOME_FILE_NAME that later evaluations depend on.

    `report.json` is not used for this, because `report` rewrites it under any policy.
    """

    outcome: str | None = None
    is_baseline: bool = False  # absent from older snapshots, of which `passed` ones are baselines
    changes_accepted: bool = False


def read_snapshot_outcome(directory: Location) -> SnapshotOutcome:
    """Return the outcome of the snapshot in `directory`, or the defaults if it is lost."""
    content = read_bytes_if_present(directory / OUTCOME_FILE_NAME)
    try:
        return SnapshotOutcome.model_validate(json.loads(content))
    except ValueError:
        if content:
            logger.warning("Ignoring %s, which is damaged.", directory / OUTCOME_FILE_NAME)
        return SnapshotOutcome()


def find_baseline(run: Run) -> Run | None:
    """Return the last snapshot that passed the gate. For a snapshot, the last one before it."""
    for name in reversed(_list_earlier_names(run)):
        directory = run.snapshots_directory / name
        outcome = read_snapshot_outcome(directory)
        is_baseline = outcome.is_baseline or outcome.outcome == "passed"
        if is_baseline and (snapshot := _find_snapshot(directory)):
            return snapshot
    return None


def list_earlier_snapshots(run: Run) -> list[Run]:
    """Return the complete snapshots before `run`, oldest first.

    A run whose rows have not changed since its last snapshot stands for that snapshot.
    """

    def open_if_complete(name: str) -> Run | None:
        directory = run.snapshots_directory / name
        return _find_snapshot(directory) if (directory / OUTCOME_FILE_NAME).exists() else None

    snapshots = [*filter(None, map_in_threads(open_if_complete, _list_earlier_names(run)))]
    is_unchanged = snapshots and (
        snapshots[-1].state.progress.manifest_name == run.state.progress.manifest_name
    )
    return snapshots[:-1] if is_unchanged and not run.state.is_snapshot else snapshots


def list_complete_snapshots(run: Run) -> list[Run]:
    """Return the complete snapshots, oldest first, and delete those that cannot be opened."""
    snapshots = []
    for name in run.list_snapshot_names():
        directory = run.snapshots_directory / name
        if (directory / OUTCOME_FILE_NAME).exists() and (snapshot := _find_snapshot(directory)):
            snapshots.append(snapshot)
        else:
            delete_snapshot(run, name)
    return snapshots


def add_snapshot(run: Run) -> Run:
    """Create a snapshot named after the date in UTC. The second on one date is `DATE.2`."""
    date = datetime.now(UTC).date().isoformat()
    suffixes = [name.partition(".")[2] for name in run.list_snapshot_names() if date in name]
    sequence_number = max((int(suffix or 1) for suffix in suffixes), default=0) + 1
    return run.create_snapshot(date if sequence_number == 1 else f"{date}.{sequence_number}")


def delete_snapshot(run: Run, name: str) -> None:
    """Delete `RUN/nights/NAME`. The data files that it references are left in place."""
    directory = run.snapshots_directory / name
    RUN_METADATA.remove(directory)  # first, so that a partially deleted snapshot cannot be opened
    directory.remove_files(directory.list_files(recursive=False))
    directory.remove_if_empty()


def _list_earlier_names(run: Run) -> list[str]:
    own_name = run.directory.name if run.state.is_snapshot else None
    return [*takewhile(lambda name: name != own_name, run.list_snapshot_names())]


def _find_snapshot(directory: Location) -> Run | None:
    try:
        return Run.find(directory)
    except RefusedError as error:
        logger.warning("Skipping a snapshot: %s", error)
        return None
