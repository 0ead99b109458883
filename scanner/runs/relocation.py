"""Decides whether other `DATA` roots are a run's input at a new location."""

import tempfile
from collections import Counter
from contextlib import closing

import numpy as np

from scanner.data.columns import ColumnOptions
from scanner.data.listing import FileListing
from scanner.data.reader import ShardReader
from scanner.data.shard import Shard
from scanner.errors import OutageError, StorageError
from scanner.runs.parts import Part, compute_shard_prefix
from scanner.runs.run import Run
from scanner.runs.source import inspect_listed_shards
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_hash64

MIN_MATCHING_FRACTION = 0.5
MAX_COMPARED_SHARDS = 16
MAX_COMPARED_PARTS = 3  # per shard, since a part may be truncated or hold corrupted examples
MAX_COMPARED_ROWS = 16  # per part


def relocate_options(run: Run, listing: FileListing) -> ColumnOptions | None:
    """Return the run's column options as they apply to `listing`.

    Returns:
        Options whose `image_root` has moved along if it was under the old roots' common parent.
        None if the roots of `listing` do not have the same relative paths as the run's.
    """
    config, new_parent = run.state.config, listing.common_parent
    old_roots, new_roots = config.data_roots, [root.url for root in listing.roots]
    old_parent = f"{old_roots[0]}/".removesuffix(f"{new_roots[0]}/".removeprefix(new_parent))

    def move_url(url: str) -> str | None:
        if not (old_parent.endswith("/") and f"{url}/".startswith(old_parent)):
            return None
        return (new_parent + url[len(old_parent) :]).rstrip("/")

    if [*map(move_url, old_roots)] != new_roots:
        return None
    image_root = config.column_options.image_root
    if image_root and (moved_root := move_url(image_root)) and Location(moved_root).exists():
        image_root = moved_root
    original_parent = config.column_options.original_parent or old_parent
    changes = {
        "image_root": image_root,
        "original_parent": None if original_parent == new_parent else original_parent,
    }
    return config.column_options.model_copy(update=changes)


def has_same_rows(run: Run, listing: FileListing, column_options: ColumnOptions) -> bool:
    """Return whether at least `MIN_MATCHING_FRACTION` of the run's rows are in `listing`.

    Names and row counts prove nothing, since most datasets have a `00000.tar`, and a copy has new
    file versions. So the image digests and captions of sampled rows are compared. This decides
    only whether the run continues: each shard's fingerprint decides whether it is rescanned.

    Raises:
        RefusedError: `listing` holds no data, or its columns are ambiguous.
        OutageError: The storage does not respond.
    """
    files_by_prefix: dict[str, list[Location]] = {}
    for directory in (run.scores_directory, run.sample_directory):
        for part in filter(None, map(Part.parse, directory.list_names())):
            prefix = f"{part.key.partition('_')[0]}_"
            files_by_prefix.setdefault(prefix, []).append(directory / part.name)
    manifest = run.find_manifest()
    entries = {
        entry["shard"]: entry
        for entry in ([] if manifest is None else manifest.to_pylist())
        if entry["rows"] and compute_shard_prefix(entry["shard"]) in files_by_prefix
    }
    if not entries:
        return False
    weights = _sample_shards({name: entry["rows"] for name, entry in entries.items()})

    def compute_matching_weight(shard: Shard) -> float:
        entry = entries[shard.name]
        files = [run.scores_directory / name for name in entry["files"]]
        files = files or files_by_prefix[compute_shard_prefix(shard.name)]
        fraction = max(_compare_rows(shard, file) for file in files[:MAX_COMPARED_PARTS])
        return float(weights[shard.name] * fraction * min(shard.row_count / entry["rows"], 1))

    # The indexes are temporary, so that a refusal leaves the run unchanged.
    with tempfile.TemporaryDirectory() as scratch_path:
        shards = inspect_listed_shards(
            run, listing, column_options, weights, Location(scratch_path)
        )
        matching_weight = sum(map_in_threads(compute_matching_weight, shards.values()))
    return matching_weight >= MIN_MATCHING_FRACTION * sum(weights.values())


def _sample_shards(row_counts: dict[str, int]) -> dict[str, int]:
    """Return up to `MAX_COMPARED_SHARDS` shard names, with weights proportional to their rows."""
    if len(row_counts) <= MAX_COMPARED_SHARDS:
        return row_counts
    names, stops = [*row_counts], np.cumsum([*row_counts.values()])
    rows = (np.arange(MAX_COMPARED_SHARDS) + 0.5) * stops[-1] / MAX_COMPARED_SHARDS
    return Counter(names[index] for index in stops.searchsorted(rows))


def _compare_rows(shard: Shard, part_file: Location) -> float:
    """Return the fraction of a part's first rows that are in `shard`, even if shifted."""
    try:
        table = part_file.read_table(["row", "image_digest", "caption"])
        stored_rows = table[:MAX_COMPARED_ROWS].to_pylist()
    except OutageError:
        raise
    except StorageError:  # the part is missing or truncated
        return 0
    indices = {*range(4 * MAX_COMPARED_ROWS), *(row["row"] for row in stored_rows)}
    rows = sorted(index for index in indices if index < shard.row_count)
    source_rows: set[tuple[int | None, str | None]] = set()
    with closing(ShardReader()) as reader:
        for row in reader.read_rows(shard, rows, include_images=True):
            source_rows.add((None, row.caption))  # an unusable image has no stored digest
            if isinstance(row.image, bytes):
                source_rows.add((compute_hash64(row.image), row.caption))
    keys = [(row["image_digest"], row["caption"]) for row in stored_rows]
    matches = [key in source_rows for key in keys if key != (None, None)]
    return sum(matches) / max(len(matches), 1)
