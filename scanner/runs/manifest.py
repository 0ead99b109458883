"""The manifest: a table of a run's shards and of the parts that queries read for each."""

from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from scanner.data.shard import Dataset
from scanner.runs.parts import Part, PartTracker
from scanner.schema import SHARDS
from scanner.storage.location import serialize_parquet
from scanner.utils.hashing import compute_digest

MANIFEST_SCHEMA = SHARDS.append(pa.field("files", pa.list_(pa.string())))


class Manifest(NamedTuple):
    """A manifest that is ready to be written.

    Attributes:
        name: The file name, which is a digest of `content`.
        table: One row for each shard, sorted by shard name.
        content: `table` as a Parquet file.
    """

    name: str
    table: pa.Table
    content: bytes

    @classmethod
    def build(cls, dataset: Dataset, part_tracker: PartTracker) -> Self:
        """Build the manifest of the parts that are finished so far.

        Args:
            dataset: The shards. One that could not be opened gets NULL for `rows`.
            part_tracker: The finished parts and the read errors.
        """
        entries: list[dict[str, object]] = [
            {"shard": shard_name, "status": error_message, "scored_rows": 0, "files": []}
            for shard_name, error_message in dataset.unreadable_shards.items()
        ]
        for shard in dataset.shards:
            parts = sorted(part_tracker.parts_by_shard.get(shard.name, ()))
            scored_row_count = sum(part.row_count for part in parts)
            read_error = shard.read_error or part_tracker.read_errors.get(shard.name)
            status = "ok" if scored_row_count == shard.row_count else "unfinished"
            entries.append(
                {
                    "shard": shard.name,
                    "status": read_error or status,
                    "rows": shard.row_count,
                    "scored_rows": scored_row_count,
                    "files": [part.name for part in parts],
                }
            )
        table = pa.Table.from_pylist(entries, MANIFEST_SCHEMA).sort_by("shard")
        content = serialize_parquet(table)
        return cls(f"{compute_digest(content)}.parquet", table, content)


def list_part_names(manifest: pa.Table) -> list[str]:
    """Return the file names of all parts in `manifest`, in row order."""
    return list(manifest["files"].combine_chunks().flatten().to_pylist())


class ShardPart(NamedTuple):
    """A part, with the name of its shard."""

    shard: str
    part: Part


def list_parts(manifest: pa.Table) -> list[ShardPart]:
    """Return all parts in `manifest`, in row order."""
    return [
        ShardPart(entry["shard"], part)
        for entry in manifest.select(["shard", "files"]).to_pylist()
        for part in filter(None, map(Part.parse, entry["files"]))
    ]


def find_row_part(manifest: pa.Table, shard_name: str, row: int) -> Part:
    """Return the part that contains a row, which `manifest` must have."""
    (file_names,) = manifest.filter(pc.field("shard") == shard_name)["files"].to_pylist()
    parts = map(Part.parse, file_names)
    return next(part for part in parts if part and part.start <= row < part.stop)


def list_removed_parts(old_manifest: pa.Table, new_manifest: pa.Table) -> list[ShardPart]:
    """Return each part that only `old_manifest` has."""
    current_names = set(list_part_names(new_manifest))
    return [entry for entry in list_parts(old_manifest) if entry.part.name not in current_names]
