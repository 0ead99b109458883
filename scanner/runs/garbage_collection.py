"""Deletes the files of a run that no manifest references."""

import logging
from collections.abc import Callable, Iterable, Sequence

import pyarrow.compute as pc

from scanner.errors import RefusedError
from scanner.runs.curation.files import delete_unreferenced_curation_files
from scanner.runs.manifest import list_part_names
from scanner.runs.parts import Part, compute_shard_prefix
from scanner.runs.run import Run
from scanner.runs.statistics_cache import StatisticsCache
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads

logger = logging.getLogger(__name__)


def delete_unreferenced_files(run: Run) -> None:
    """Delete the files that neither the run's manifest nor a snapshot's references.

    While a snapshot's metadata or manifest is damaged, the files that it references are unknown,
    so only the intermediate files of the scan are deleted.

    Args:
        run: A run whose finished scan has been published. The caller holds its lease.
    """
    _delete_stale_parts(run, run.sample_directory, lambda _name: False)
    delete_directory(run.search_directory)
    _collect_garbage(run, _delete_stale_data_files, delete_unreferenced_curation_files)


def delete_replaced_curation_files(run: Run) -> None:
    """Delete only the unreferenced files of `score`, `cluster` and `review`.

    Other unreferenced files may be the progress of an interrupted scan.
    """
    _collect_garbage(run, delete_unreferenced_curation_files)


def delete_directory(directory: Location) -> None:
    """Delete `directory`, which has no subdirectory, and its files."""
    directory.remove_files(directory.list_names())
    directory.remove_if_empty()


def delete_parts(directory: Location, names: Iterable[str]) -> None:
    """Delete files that workers wrote, and then `directory` if it is empty.

    Args:
        directory: The directory that contains the files.
        names: File names. Only those of parts and of temporary files are deleted.
    """
    directory.remove_files(name for name in names if Part.parse(name) or name.endswith(".tmp"))
    directory.remove_if_empty()


def _collect_garbage(run: Run, *collectors: Callable[[Run, Sequence[Run]], None]) -> None:
    snapshot_directories = [run.snapshots_directory / name for name in run.list_snapshot_names()]
    try:
        live_runs = [*filter(None, map_in_threads(Run.find, snapshot_directories)), run]
        for delete_files in collectors:
            delete_files(run, live_runs)
    except RefusedError as error:
        logger.warning("Stale parts are kept while a snapshot cannot be opened. %s", error)
    run.inventory.save()


def _delete_stale_data_files(run: Run, live_runs: Sequence[Run]) -> None:
    runs_by_manifest = {live_run.state.progress.manifest_name: live_run for live_run in live_runs}
    manifests = map_in_threads(Run.read_manifest, runs_by_manifest.values())
    live_parts = {name for manifest in manifests for name in list_part_names(manifest)}

    # A shard that could not be opened may be unavailable only temporarily, so its parts are kept.
    manifest = run.read_manifest()
    unopened_shards = manifest.filter(pc.field("rows").is_null())["shard"].to_pylist()
    kept_prefixes = tuple(map(compute_shard_prefix, unopened_shards))
    for directory in run.part_directories:
        _delete_stale_parts(
            run, directory, lambda name: name in live_parts or name.startswith(kept_prefixes)
        )

    live_reconstructions = {
        name for live_run in live_runs for name in live_run.state.progress.reconstruction_files
    }
    _delete_stale_parts(run, run.reconstructions_directory, live_reconstructions.__contains__)
    for directory in (run.duplicates_directory, run.boilerplate_directory, run.manifests_directory):
        directory.remove_files(set(directory.list_names()).difference(runs_by_manifest))
        run.inventory.retain_names(directory, runs_by_manifest.__contains__)
    manifest_name = run.state.progress.manifest_name
    cache = StatisticsCache(run.scores_directory, manifest_name, manifest, is_writable=False)
    cache.delete_stale_files(runs_by_manifest)


def _delete_stale_parts(run: Run, directory: Location, is_live: Callable[[str], bool]) -> None:
    delete_parts(directory, [name for name in directory.list_names() if not is_live(name)])
    run.inventory.retain_names(directory, is_live)
