"""The descriptions of shards that discovery produces and workers read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from scanner.data.columns import ColumnMapping
from scanner.data.paths import PathResolver
from scanner.data.source import SourceFile
from scanner.data.table import TableSource
from scanner.storage.location import Location

MAX_LISTED_ERRORS = 5


class RecordSource(Protocol):
    """A hashable reference to a table from which an index was built."""

    def __hash__(self) -> int: ...

    def read_table(self) -> pa.Table:
        """Return every column of every row. A file that cannot be read raises any exception."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Shard:
    """A table's data file, an archive, a CSV or JSON file, or the images of one directory.

    Attributes:
        name: The path relative to the common parent of the input roots.
        location: The file or directory.
        row_count: The number of rows.
        fingerprint: A digest of every input that determines the rows. Part names depend on it.
        table: One row per shard row: the shard itself, or its index.
        columns: The selected columns, by their names in the input.
        label_names: The name of each integer label, if the file's metadata has them.
        kept_types: The output type of each `--keep` column.
        image_bytes: The total size of the separate image files that it reads.
        layout: The name of its format, for messages.
        record_sources: The tables whose rows its index holds, with their other columns.
        archive: The tar or ZIP file that holds the images, if there is one.
        path_resolver: Set if images may be separate files.
        read_error: The error of a shard that is only partly readable.
        expects_image: False in a caption-only dataset.
        probe_file: A file that every node must be able to access, and its size.
    """

    name: str
    location: Location
    row_count: int
    fingerprint: str
    table: TableSource
    columns: ColumnMapping
    label_names: tuple[str, ...] = ()
    kept_types: tuple[pa.DataType, ...] = ()
    image_bytes: int = 0
    layout: str = "Parquet"
    record_sources: tuple[RecordSource, ...] = ()
    archive: SourceFile | None = None
    path_resolver: PathResolver | None = None
    read_error: str | None = None
    expects_image: bool = True
    probe_file: tuple[Location, int] | None = None

    @property
    def has_index(self) -> bool:
        """Whether `table` is an index rather than the shard itself."""
        return self.table.location != self.location


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The result of shard discovery.

    Attributes:
        shards: The shards that are at least partly readable.
        unreadable_shards: The error message of each other shard, by name.
        excluded_files: The names of the files that are not data, the most likely shards first.
        warnings: Why files that could have been data were excluded. Discovery does not log
            these, because commands that only read a run repeat the discovery.
        misreads: Each is evidence that `shards` misrepresents the input, with the option that
            settles it. A scan refuses such input, but a run that already exists can be read.
    """

    shards: list[Shard]
    unreadable_shards: dict[str, str]
    excluded_files: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    misreads: list[str] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        """The total number of rows in `shards`."""
        return sum(shard.row_count for shard in self.shards)

    @property
    def shard_names(self) -> set[str]:
        """The names of all shards, including the unreadable ones."""
        return {*self.unreadable_shards, *(shard.name for shard in self.shards)}

    @property
    def read_errors(self) -> dict[str, str]:
        """The error message of each shard that is unreadable or only partly readable."""
        partial_errors = {shard.name: shard.read_error for shard in self.shards if shard.read_error}
        return self.unreadable_shards | partial_errors

    def describe_refusal(self) -> str | None:
        """Return why the dataset must not be scanned: it has no rows, or is a misread."""
        if not self.row_count:
            errors = format_shard_errors(self.read_errors)
            return f"DATA has no rows that can be read.\n{errors}".strip()
        return "\n".join(self.misreads[:MAX_LISTED_ERRORS]) or None


def format_shard_errors(errors: Mapping[str, str]) -> str:
    """Return an indented line for each of the first few entries of `errors`, by shard name."""
    listed_errors = sorted(errors.items())[:MAX_LISTED_ERRORS]
    lines = [f"  {shard_name}: {message}" for shard_name, message in listed_errors]
    if unlisted_count := len(errors) - len(listed_errors):
        lines.append(f"  and {unlisted_count:,} more")
    return "\n".join(lines)
