"""Stores tables that are derived from a run's score parts, in `statistics/`.

The parts are divided into blocks. A block lasts until one of its parts leaves the manifest, and new
parts form new blocks, so a scan invalidates only the tables of the blocks that it changed.

Each file records a digest of its inputs, and is read whole. One that is missing, truncated or has
another digest is computed again, so concurrent writers and deletions can cost only time.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from scanner.errors import OutageError, StorageError
from scanner.runs.inventory import read_table_if_intact
from scanner.runs.manifest import list_part_names
from scanner.runs.parts import Part
from scanner.storage.location import FileVersion, Location
from scanner.utils.concurrency import map_with_prefetch, pack_items
from scanner.utils.hashing import compute_digest

logger = logging.getLogger(__name__)

MAX_BLOCK_ROWS = 250_000
MAX_BLOCK_PARTS = 1_000
# Each scan adds a block. Beyond this many that are less than half full, they are merged.
MAX_SMALL_BLOCKS = 16
PREFETCH_COUNT = 8
INDEX_FILE_NAME = "blocks.parquet"
_INDEX_SCHEMA = pa.schema([("parts", pa.list_(pa.string()))])
_DIGEST_KEY = b"inputs"

Block = Sequence[str]  # part names, in row order


class StatisticsCache:
    """The derived tables of one manifest.

    Args:
        scores_directory: The run's `scores/`, beside which the cache is.
        manifest_name: The manifest's file name, or None if the run has none.
        manifest: Its table.
        is_writable: Whether to store the tables that are computed. A failed write is ignored.
    """

    def __init__(
        self,
        scores_directory: Location,
        manifest_name: str | None,
        manifest: pa.Table,
        *,
        is_writable: bool,
    ) -> None:
        self.scores_directory = scores_directory
        self._directory = scores_directory.parent / "statistics"
        self._manifest_name, self._part_names = manifest_name or "", list_part_names(manifest)
        self._is_writable = is_writable and bool(self._part_names)
        self._listings: dict[Location, dict[str, FileVersion]] = {}
        self._is_enabled = True

    def load_block_tables(
        self, table_name: str, inputs: object, compute_table: Callable[[Block], pa.Table]
    ) -> Iterator[pa.Table]:
        """Yield a table for each block, of which there is at least one.

        Args:
            table_name: Identifies the table among those of a block.
            inputs: A JSON value of all that the table depends on, besides the block's parts.
            compute_table: Called on this thread, for each block that has no current table.
        """
        entries = [
            (
                block,
                f"{compute_digest(block)}.{table_name}.parquet",
                self._hash_inputs(block, inputs),
            )
            for block in self._blocks
        ]
        tables = map_with_prefetch(
            lambda entry: self._read_table(*entry[1:]), entries, PREFETCH_COUNT
        )
        for (block, file_name, digest), table in zip(entries, tables, strict=True):
            if table is None:
                self._write_table(file_name, digest, table := compute_table(block))
            yield table

    def load_manifest_table(
        self, table_name: str, inputs: object, compute_table: Callable[[], pa.Table]
    ) -> pa.Table:
        """Return a table of all parts, which is kept as long as the manifest is.

        The arguments are those of `load_block_tables`.
        """
        file_name = f"{_get_stem(self._manifest_name)}.{table_name}.parquet"
        digest = self._hash_inputs(self._part_names, inputs)
        if (table := self._read_table(file_name, digest)) is None:
            self._write_table(file_name, digest, table := compute_table())
        return table

    def hash_files(self, directory: Location, names: Sequence[str]) -> str:
        """Return a digest of the files' versions. A repair or a retry replaces a file in place."""
        if names and directory not in self._listings:
            try:
                self._listings[directory] = directory.list_files(recursive=False)
            except OutageError:
                raise
            except StorageError:
                self._listings[directory] = {}
                self._is_enabled = False
        return compute_digest([(name, self._listings[directory].get(name)) for name in names])

    def delete_stale_files(self, live_manifest_names: Iterable[str | None]) -> None:
        """Delete the tables of other manifests, and of blocks that have lost a part."""
        live_stems = {
            *map(compute_digest, self._read_live_blocks()),
            *map(_get_stem, filter(None, [INDEX_FILE_NAME, *live_manifest_names])),
        }
        self._directory.remove_files(
            name for name in self._directory.list_names() if _get_stem(name) not in live_stems
        )

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks = stored_blocks = self._read_live_blocks()
        large_blocks = [block for block in blocks if 2 * _compute_size(block) >= MAX_BLOCK_ROWS]
        if self._is_writable and len(blocks) - len(large_blocks) > MAX_SMALL_BLOCKS:
            blocks = large_blocks
        assigned_names = {name for block in blocks for name in block}
        blocks = [*blocks, *pack_parts(n for n in self._part_names if n not in assigned_names)]
        # In row order, consecutive blocks cover a narrow range of the `duplicates` table.
        indices = {name: index for index, name in enumerate(self._part_names)}
        blocks.sort(key=lambda block: indices[block[0]])
        if blocks != stored_blocks:
            self._write_table(INDEX_FILE_NAME, "", pa.table([blocks], schema=_INDEX_SCHEMA))
        return blocks or [[]]

    def _read_live_blocks(self) -> list[Block]:
        index, live_names = self._read_table(INDEX_FILE_NAME, ""), set(self._part_names)
        blocks = [] if index is None else index["parts"].to_pylist()
        return [block for block in blocks if live_names.issuperset(block)]

    def _hash_inputs(self, part_names: Sequence[str], inputs: object) -> str:
        return compute_digest(self.hash_files(self.scores_directory, part_names), inputs)

    def _read_table(self, file_name: str, digest: str) -> pa.Table | None:
        try:
            table = read_table_if_intact(self._directory / file_name) if self._is_enabled else None
        except OutageError:
            raise
        except StorageError:
            return None
        if table is None or (table.schema.metadata or {}).get(_DIGEST_KEY) != digest.encode():
            return None
        return table.replace_schema_metadata()

    def _write_table(self, file_name: str, digest: str, table: pa.Table) -> None:
        if not (self._is_writable and self._is_enabled):
            return
        # A dictionary of hashes or scores would take longer to build than all else.
        text_names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        try:
            (self._directory / file_name).write_table(
                table.replace_schema_metadata({_DIGEST_KEY: digest}), use_dictionary=text_names
            )
        except StorageError as error:
            logger.info("Statistics are not cached. %s", error)
            self._is_writable = False


def pack_parts(part_names: Iterable[str]) -> Iterator[Block]:
    """Divide `part_names` into blocks of at most MAX_BLOCK_ROWS rows and MAX_BLOCK_PARTS parts."""
    return pack_items(part_names, lambda name: _compute_size([name]), MAX_BLOCK_ROWS)


def _compute_size(block: Block) -> int:
    parts = filter(None, map(Part.parse, block))
    return sum(max(part.row_count, MAX_BLOCK_ROWS // MAX_BLOCK_PARTS) for part in parts)


def _get_stem(file_name: str) -> str:
    return file_name.partition(".")[0]
