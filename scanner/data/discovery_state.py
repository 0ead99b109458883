"""The state that the rules of discovery share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from scanner.data.columns import ColumnOptions
from scanner.data.errors import AmbiguousColumnError, ShardError
from scanner.data.formats.image_directory import SidecarFiles
from scanner.data.inspector import InspectedShard, ShardInspector
from scanner.data.listing import FileListing
from scanner.utils.concurrency import map_in_threads
from scanner.utils.text import format_count

MAX_COLUMNS_IN_MESSAGE = 20

InspectionError = ShardError | AmbiguousColumnError


@dataclass
class DiscoveryState:
    """The classification of the listed files so far, by URL. The rules update it."""

    listing: FileListing
    column_options: ColumnOptions
    inspector: ShardInspector
    sidecar_files: SidecarFiles
    inspected: dict[str, InspectedShard] = field(default_factory=dict)
    errors: dict[str, InspectionError] = field(default_factory=dict)
    supporting_files: set[str] = field(default_factory=set)  # data, but not themselves shards
    unused_tables: dict[str, InspectedShard | InspectionError] = field(default_factory=dict)
    optional_tables: set[str] = field(default_factory=set)  # shards only for their annotations
    warnings: list[str] = field(default_factory=list)
    misreads: list[str] = field(default_factory=list)

    @property
    def data_urls(self) -> set[str]:
        """The shards, readable or not, and the files that they use."""
        return {*self.inspected, *self.errors, *self.supporting_files}

    def inspect_all[Result](
        self, inspect: Callable[[str], Result], urls: Iterable[str]
    ) -> dict[str, Result]:
        """Call `inspect` concurrently, return the results, and add the failures to `errors`."""

        def try_inspect(url: str) -> Result | InspectionError:
            try:
                return inspect(url)
            except (ShardError, AmbiguousColumnError) as error:
                return error

        results, urls = {}, [*urls]
        for url, result in zip(urls, map_in_threads(try_inspect, urls), strict=True):
            if isinstance(result, ShardError | AmbiguousColumnError):
                self.errors[url] = result
            else:
                results[url] = result
        return results

    def add_shards(self, inspect: Callable[[str], InspectedShard], urls: Iterable[str]) -> None:
        """Add the results of `inspect_all` to `inspected`."""
        self.inspected |= self.inspect_all(inspect, urls)

    def drop_shard(self, url: str) -> InspectedShard | InspectionError | None:
        """Remove `url` from `inspected` or `errors`, and return its entry."""
        return self.inspected.pop(url, None) or self.errors.pop(url, None)

    def exclude_table(self, url: str) -> None:
        """Move `url` to `unused_tables`."""
        if entry := self.drop_shard(url):
            self.unused_tables[url] = entry

    def list_archives(self) -> list[InspectedShard]:
        """Return the archives that are shards."""
        return [inspected for inspected in self.inspected.values() if inspected.shard.archive]

    def add_exclusion_warning(self, urls: Iterable[str], noun: str, qualifier: str) -> None:
        """Count the `urls` as "<noun>s <qualifier>", unless there are none."""
        if names := [*map(self.listing.get_relative_name, urls)]:
            self.warnings.append(
                f"Excluded {format_count(len(names), noun)} {qualifier}, such as {min(names)}."
            )

    def list_excluded_names(self, urls: Iterable[str]) -> list[str]:
        """Return the names of the `urls` that are not data, the most likely shards first."""
        file_types = self.listing.file_types
        excluded = sorted({*urls} - self.data_urls, key=lambda url: (file_types[url].value, url))
        return [*map(self.listing.get_relative_name, excluded)]


def format_columns(names: list[str]) -> str:
    """Return the first `MAX_COLUMNS_IN_MESSAGE` names as a list for a message."""
    ellipsis = ", ..." if len(names) > MAX_COLUMNS_IN_MESSAGE else ""
    return ", ".join(names[:MAX_COLUMNS_IN_MESSAGE]) + ellipsis
