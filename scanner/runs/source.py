"""Rediscovers a run's input shards, for the commands that read source rows."""

from collections.abc import Collection
from typing import NamedTuple

from scanner.data.columns import ColumnOptions
from scanner.data.discovery import discover_shards, inspect_named_shards
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing
from scanner.data.shard import Shard
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.runs.state import RunConfig
from scanner.storage.location import Location


class RunInput(NamedTuple):
    """The current state of the shards that have rows in a run.

    Attributes:
        changed_shard_names: The shards that have changed or been deleted since the scan.
    """

    listing: FileListing
    unchanged_shards: list[Shard]
    changed_shard_names: list[str]


def get_input_config(run: Run) -> RunConfig:
    """Return the run's configuration, with the location at which its input was last scanned.

    A snapshot never changes, so the enclosing run records where its input has moved since.
    """
    config = run.state.config
    live_run = Run.find(run.root_directory) if run.state.is_snapshot else None
    if live_run is None or live_run.state.config.data_roots == config.data_roots:
        return config
    live_config = live_run.state.config
    locations = live_config.column_options.model_dump(include={"image_root", "original_parent"})
    column_options = config.column_options.model_copy(update={"original_parent": None} | locations)
    changes = {"data_roots": live_config.data_roots, "column_options": column_options}
    return config.model_copy(update=changes)


def rediscover_input(run: Run, scratch_directory: Location) -> RunInput:
    """Compare the run's input, as it is now, with the input that was scanned.

    Args:
        run: The run, which is not modified.
        scratch_directory: Where to rebuild any shard index that is missing from the run.
    """
    listing, column_options = _list_input(run)
    index_cache = IndexCache(scratch_directory, fallback_directory=run.root_directory)
    dataset = discover_shards(listing, column_options, index_cache)
    shards_by_name = {shard.name: shard for shard in dataset.shards}
    fingerprint = run.state.reference.fingerprint
    unchanged_shards, changed_shard_names = [], []
    for entry in run.read_manifest().to_pylist():
        part_keys = {part.key for part in map(Part.parse, entry["files"]) if part}
        shard = shards_by_name.get(entry["shard"])
        if shard and part_keys == {run.state.config.compute_score_key(shard, fingerprint)}:
            unchanged_shards.append(shard)
        elif part_keys:
            changed_shard_names.append(entry["shard"])
    return RunInput(listing, unchanged_shards, changed_shard_names)


def inspect_current_shards(
    run: Run, shard_names: Collection[str], scratch_directory: Location
) -> dict[str, Shard]:
    """Inspect some of the run's shards as they are now, which may differ from when it scanned them.

    Args:
        run: The run, which is not modified.
        shard_names: The shards to inspect.
        scratch_directory: Where to rebuild any shard index that is missing from the run.

    Returns:
        The shards that are still readable, by name.
    """
    return inspect_listed_shards(run, *_list_input(run), shard_names, scratch_directory)


def inspect_listed_shards(
    run: Run,
    listing: FileListing,
    column_options: ColumnOptions,
    shard_names: Collection[str],
    scratch_directory: Location,
) -> dict[str, Shard]:
    """Do what `inspect_current_shards` does, with `listing` in place of the run's input."""
    index_cache = IndexCache(scratch_directory, fallback_directory=run.root_directory)
    return inspect_named_shards(listing, column_options, index_cache, shard_names)


def _list_input(run: Run) -> tuple[FileListing, ColumnOptions]:
    config = get_input_config(run)
    roots = tuple(map(Location, config.data_roots))
    return FileListing(roots, output_directory=run.root_directory), config.column_options
