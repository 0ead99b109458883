"""Row ranges, the part files that they become, and the tracking of finished rows.

An intact part file is the only record that its rows are finished, so a scan resumes by listing
directories.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise, starmap
from typing import NamedTuple, Self

import pyarrow as pa

from scanner.data.shard import Shard
from scanner.runs.inventory import FileInventory, log_damaged_files
from scanner.storage.location import Location, serialize_parquet
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_digest

# Increment this when a change to reading, decoding, tokenizing or scoring changes a score.
RECIPE_VERSION = 7

_PART_NAME_PATTERN = re.compile(r"([0-9a-f]+_[0-9a-f]+)_(\d+)_(\d+)(_damaged)?\.parquet")


def compute_shard_prefix(shard_name: str) -> str:
    """Return the prefix of all part names of a shard, which is independent of its content."""
    return f"{compute_digest(shard_name, length=10)}_"


def compute_part_key(shard: Shard, *dependencies: object, version: int = RECIPE_VERSION) -> str:
    """Return a key that changes whenever the output for `shard` would.

    Args:
        shard: The shard, whose name and fingerprint the key covers.
        *dependencies: JSON values for the output's other inputs, such as the reference's
            fingerprint. Their order is part of the stored format.
        version: The recipe version of the code that writes the output.
    """
    content_digest = compute_digest(shard.fingerprint, version, *dependencies)
    return compute_shard_prefix(shard.name) + content_digest


def format_picture_name(image_digest: int) -> str:
    """Return an image's file name in `pictures/`. The stem is DuckDB's `to_hex(image_digest)`."""
    return f"{image_digest % 2**64:X}.png"


class Part(NamedTuple):
    """An output file for the rows in `[start, stop)` of one shard.

    Attributes:
        key: The result of `compute_part_key`.
        has_read_error: Whether some rows could not be read. The next scan retries such a part.
    """

    key: str
    start: int
    stop: int
    has_read_error: bool = False

    @property
    def name(self) -> str:
        """The file name."""
        suffix = "_damaged" if self.has_read_error else ""
        return f"{self.key}_{self.start}_{self.stop}{suffix}.parquet"

    @property
    def row_count(self) -> int:
        """The length of `[start, stop)`. A part of selected rows contains fewer."""
        return self.stop - self.start

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return the part that has the file name `name`, or None if it is not a part's name."""
        match = _PART_NAME_PATTERN.fullmatch(name)
        return cls(match[1], int(match[2]), int(match[3]), bool(match[4])) if match else None


class SkipLevel(IntEnum):
    """What a worker skips when it reads a row that has crashed earlier workers."""

    NONE = 0
    IMAGE = 1
    ROW = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class RowRange:
    """Rows of one shard that become one part.

    Attributes:
        key: The part's key.
        rows: Row indices in ascending order, not necessarily contiguous.
        sample_parts: Parts in `sample/` that already have features for some of the rows.
        is_corrupted: Whether to apply synthetic corruptions, as training examples for a fit.
    """

    shard: Shard
    key: str
    rows: Sequence[int]
    sample_parts: Sequence[Part] = ()
    skip_level: SkipLevel = SkipLevel.NONE
    is_corrupted: bool = False

    def to_part(self, *, has_read_error: bool) -> Part:
        """Return the part that covers these rows."""
        return Part(self.key, self.rows[0], self.rows[-1] + 1, has_read_error)

    def slice_rows(self, start: int, stop: int | None = None) -> Self:
        """Return a copy with only `rows[start:stop]`, which must not be empty."""
        rows = self.rows[start:stop]
        sample_parts = [
            part for part in self.sample_parts if part.start <= rows[-1] and rows[0] < part.stop
        ]
        return replace(self, rows=rows, sample_parts=sample_parts)

    def subtract_parts(self, parts: Sequence[Part]) -> Iterator[Self]:
        """Yield the subranges that are not covered by `parts`, which are sorted and disjoint."""
        start = 0
        for part in parts:
            if start < (stop := bisect_left(self.rows, part.start)):
                yield self.slice_rows(start, stop)
            start = bisect_left(self.rows, part.stop)
        if start < len(self.rows):
            yield self.slice_rows(start)

    def split_at_parts(self, parts: Iterable[Part]) -> Iterator[Self]:
        """Yield subranges that cover all rows, and cross no boundary of `parts`."""
        indices = {bisect_left(self.rows, row) for part in parts for row in (part.start, part.stop)}
        return starmap(self.slice_rows, pairwise(sorted({0, *indices, len(self.rows)})))

    def count_part_rows(self, part: Part) -> int:
        """Return the number of `rows` in `[part.start, part.stop)`."""
        return bisect_left(self.rows, part.stop) - bisect_left(self.rows, part.start)


# The row ranges of one call to a worker: a slice of a large shard, or many small shards.
RowTask = tuple[RowRange, ...]


def count_rows(row_ranges: Sequence[RowRange]) -> int:
    """Return the total number of rows in `row_ranges`."""
    return sum(len(row_range.rows) for row_range in row_ranges)


class WrittenPart(NamedTuple):
    """A part that a worker has written.

    Attributes:
        read_error: The error message if some rows could not be read.
        file_sizes: The size in bytes of the part's file in each directory.
        unmatched_label_count: The number of labels that match none of the reference's classes.
        unmatched_label: One such label, if any.
    """

    part: Part
    read_error: str | None
    file_sizes: Mapping[Location, int] = {}
    unmatched_label_count: int = 0
    unmatched_label: str | None = None


def write_part_file(directory: Location, part: Part, table: pa.Table, **options: object) -> int:
    """Write `table` as `part`, with the `options` of `serialize_parquet`. Return its byte size."""
    content = serialize_parquet(table, **options)
    (directory / part.name).write_bytes(content)
    return len(content)


class PartTracker:
    """Tracks the finished parts of a stage, and logs a warning about damaged ones.

    Args:
        row_ranges: All rows that the stage must process, in at most one range for each shard.
        directories: The stage's output directories. A part is finished once it is intact in all.
        inventory: The known file sizes, to which the tracker adds. Without one, every stored part
            of `row_ranges` is opened.

    Attributes:
        parts_by_shard: The finished parts for each shard name. They never overlap.
        pending_ranges: The rows that had no part at construction. `record` does not change it.
        total_row_count: The number of rows in `row_ranges`.
        read_errors: The first recorded read error for each shard name.
        unmatched_label_count: The sum of that field over the recorded parts.
        unmatched_label: The first that a recorded part had.
    """

    def __init__(
        self,
        row_ranges: Sequence[RowRange],
        directories: Sequence[Location],
        inventory: FileInventory | None = None,
    ) -> None:
        self._directories, self._inventory = directories, inventory or FileInventory()
        # By shard name, the directories in which each part is missing or truncated.
        self._damaged_parts: dict[str, dict[Part, list[Location]]] = defaultdict(dict)
        ranges_by_key = {row_range.key: row_range for row_range in row_ranges}
        intact_parts = [self._verify_parts(directory, ranges_by_key) for directory in directories]
        parts_by_key: dict[str, list[Part]] = defaultdict(list)
        for part in set.intersection(*intact_parts):
            parts_by_key[part.key].append(part)

        self.parts_by_shard: dict[str, list[Part]] = {}
        self.pending_ranges: list[RowRange] = []
        damaged_files: set[Location] = set()
        for row_range in row_ranges:
            parts = _select_disjoint_parts(parts_by_key[row_range.key])
            self.parts_by_shard[row_range.shard.name] = parts
            damaged_parts = self._damaged_parts.get(row_range.shard.name, {})
            for gap in row_range.subtract_parts(parts):
                self.pending_ranges += gap.split_at_parts(damaged_parts)
                damaged_files.update(
                    directory / part.name
                    for part, damaged_directories in damaged_parts.items()
                    if gap.count_part_rows(part)
                    for directory in damaged_directories
                )
        log_damaged_files(damaged_files)
        self.total_row_count = count_rows(row_ranges)
        self.read_errors: dict[str, str] = {}
        self.unmatched_label_count = 0
        self.unmatched_label: str | None = None

    @property
    def pending_row_count(self) -> int:
        """The number of rows in `pending_ranges`."""
        return count_rows(self.pending_ranges)

    def record(self, task: RowTask, written_parts: Sequence[WrittenPart]) -> None:
        """Add the parts of a finished task.

        Args:
            task: The task's row ranges.
            written_parts: One element for each row range, in the same order.
        """
        for row_range, written_part in zip(task, written_parts, strict=True):
            part, read_error, file_sizes, unmatched_count, unmatched_label = written_part
            self.unmatched_label_count += unmatched_count
            self.unmatched_label = self.unmatched_label or unmatched_label
            shard_name = row_range.shard.name
            # The parts of a shard share one key string, instead of an unpickled copy each.
            self.parts_by_shard[shard_name].append(part._replace(key=row_range.key))
            if read_error:
                self.read_errors.setdefault(shard_name, read_error)
            for directory, size in file_sizes.items():
                self._inventory.record_size(directory, part.name, size)

    def restore_damaged_parts(self) -> None:
        """Merge the parts that replaced a damaged part into a file with its name.

        Call it once all rows are finished. Snapshots, exports and the last duplicate search refer
        to parts by name, and a stage may split the same rows differently each time.
        """
        for shard_name, damaged_parts in self._damaged_parts.items():
            for part, directories in damaged_parts.items():
                parts = self.parts_by_shard[shard_name]
                subparts = sorted(other for other in parts if part.start <= other.start < part.stop)
                if (
                    len(subparts) > 1
                    and (subparts[0].start, subparts[-1].stop) == (part.start, part.stop)
                    and not any(subpart.has_read_error for subpart in subparts)
                ):
                    for directory in self._directories:
                        if directory in directories or not (directory / part.name).exists():
                            self._merge_parts(directory, subparts, part)
                    self.parts_by_shard[shard_name] = sorted({*parts, part} - {*subparts})

    def list_file_names(self) -> list[str]:
        """Return the file names of the finished parts, in row order."""
        return [part.name for parts in self.parts_by_shard.values() for part in sorted(parts)]

    def _verify_parts(self, directory: Location, ranges_by_key: dict[str, RowRange]) -> set[Part]:
        """Return the intact parts of the row ranges in `directory`, and record the damaged ones."""
        listing = directory.list_files(recursive=False)
        parts = {
            name: part
            for name in {*listing, *self._inventory.list_names(directory)}
            if (part := Part.parse(name)) and part.key in ranges_by_key and not part.has_read_error
        }
        row_counts = {
            name: ranges_by_key[part.key].count_part_rows(part) for name, part in parts.items()
        }
        for name in self._inventory.find_damaged_names(directory, row_counts, listing):
            part = parts.pop(name)
            shard_name = ranges_by_key[part.key].shard.name
            self._damaged_parts[shard_name].setdefault(part, []).append(directory)
        return set(parts.values())

    def _merge_parts(self, directory: Location, subparts: list[Part], part: Part) -> None:
        tables = map_in_threads(lambda subpart: (directory / subpart.name).read_table(), subparts)
        table = pa.concat_tables(tables, promote_options="default")
        self._inventory.record_size(directory, part.name, write_part_file(directory, part, table))


def _select_disjoint_parts(parts: list[Part]) -> list[Part]:
    """Drop overlaps, which occur when a worker that timed out finishes reassigned rows."""
    selected_parts: list[Part] = []
    for part in sorted(parts, key=lambda part: (part.start, -part.stop)):
        if not selected_parts or part.start >= selected_parts[-1].stop:
            selected_parts.append(part)
    return selected_parts
