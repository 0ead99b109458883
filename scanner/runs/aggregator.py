"""Runs SQL on a few of a run's parts at a time, and caches the result of each block."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from scanner.runs.database import DUCKDB_VERSION, Database, open_database
from scanner.runs.manifest import list_part_names
from scanner.runs.run import Run
from scanner.runs.statistics_cache import Block, StatisticsCache
from scanner.runs.thresholds import Thresholds
from scanner.utils.version import __version__

MEMORY_LIMIT = "800MB"  # DuckDB spills to disk above this limit.
REDUCE_BATCH_SIZE = 32  # in blocks


class Aggregator:
    """Queries whose cost does not depend on the unchanged parts. `open_aggregator` creates it.

    Attributes:
        database: The run's views. `scores` and `audit` have only the parts last selected.
        views: The definitions of those views.
    """

    def __init__(
        self, run: Run, database: Database, thresholds: Thresholds, *, is_writable: bool
    ) -> None:
        self.run, self.database, self.thresholds = run, database, thresholds
        self.views = run.define_views()
        self._selection: tuple[Sequence[str], list[bool]] | None = None
        self.cache = StatisticsCache(
            run.scores_directory,
            run.state.progress.manifest_name,
            self.views.manifest,
            is_writable=is_writable,
        )

    @cached_property
    def block_inputs(self) -> tuple[object, ...]:
        """What the result of a query on a block depends on, besides its SQL and its parts."""
        reconstruction_files = self.views.files_by_view["reconstructions"]
        curation = self.run.state.curation
        return (
            curation.review_name,
            curation.score_parts and curation.score_parts.key,
            self.thresholds.false_alarm_rate,
            self.thresholds.paper_rule,
            self.thresholds.ignore_reasons,
            self.cache.hash_files(self.run.reconstructions_directory, reconstruction_files),
            __version__,
            DUCKDB_VERSION,  # which determines hash()
        )

    def list_parts(self, shard_names: Iterable[str]) -> list[str]:
        """Return the part names of the named shards, in row order."""
        manifest = self.views.manifest
        is_selected = pc.is_in(manifest["shard"], pa.array(shard_names, pa.string()))
        return list_part_names(manifest.filter(is_selected))

    def select_parts(self, part_names: Sequence[str], used_sql: str = "") -> Database:
        """Restrict `scores` to the named parts until the next call, and return `database`.

        The columns of `score` and `cluster` are NULL, unless `used_sql` names them.
        """
        column_sets = self.run.state.curation.column_sets
        selection = part_names, [column_set.is_named_in(used_sql) for column_set in column_sets]
        if selection != self._selection:
            self.database.execute(self.views.build_scores_view(part_names, used_sql))
            self._selection = selection
        return self.database

    def query_all_parts(self, sql: str) -> pa.Table:
        """Return the result of `sql` on every part, without the cache."""
        return self.select_parts(self.views.files_by_view["scores"], sql).fetch_table(sql)

    def select_shards(self, shard_names: Iterable[str]) -> Database:
        """Call `select_parts` with the parts of the named shards."""
        return self.select_parts(self.list_parts(shard_names))

    def query_blocks(
        self, table_name: str, sql: str, dictionary_columns: Sequence[str] = ()
    ) -> Iterator[pa.Table]:
        """Yield the result of `sql` for each block, of which there is at least one.

        Args:
            table_name: Identifies the query in the cache.
            sql: A query on `scores`, which may be joined with `reconstructions` and with
                DECISIONS_VIEW only. It must not read the columns of `cluster`.
            dictionary_columns: The result columns to dictionary-encode.
        """

        def query_block(block: Block) -> pa.Table:
            return encode_columns(
                self.select_parts(block, sql).fetch_table(sql), dictionary_columns
            )

        return self.cache.load_block_tables(table_name, (sql, self.block_inputs), query_block)

    def query_table(self, sql: str, name: str, tables: Iterable[pa.Table]) -> pa.Table:
        """Return the result of `sql`, in which `name` is the concatenation of `tables`."""
        self.database.register_table("concatenated_tables", pa.concat_tables(tables))
        return self.database.fetch_table(f"WITH {name} AS (FROM concatenated_tables) FROM ({sql})")

    def reduce_tables(self, sql: str, name: str, tables: Iterable[pa.Table]) -> pa.Table:
        """Do what `query_table` does in bounded memory, if `sql` can also reduce its own result."""
        results: list[pa.Table] = []
        for batch in batched(tables, REDUCE_BATCH_SIZE):
            results = [self.query_table(sql, name, [*results, *batch])]
        return results[0]


@contextmanager
def open_aggregator(
    run: Run, thresholds: Thresholds, *, updates_cache: bool
) -> Iterator[Aggregator]:
    """Open a database for an `Aggregator`. `open_database` documents the errors.

    Args:
        run: The run or snapshot to query.
        thresholds: Override the run's settings.
        updates_cache: Whether to store what is computed. Even so, that is done only for the run's
            current manifest and thresholds, so that no other call evicts what the next scan needs.
    """
    live_run = Run.find(run.root_directory) if updates_cache else None
    is_writable = bool(
        live_run
        and live_run.state.is_finished
        and live_run.state.progress == run.state.progress
        and live_run.state.curation == run.state.curation
        and live_run.state.settings.thresholds == thresholds
    )
    with open_database(run, thresholds, MEMORY_LIMIT, used_sql="") as database:
        yield Aggregator(run, database, thresholds, is_writable=is_writable)


def encode_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return `table` with the named columns dictionary-encoded."""
    for name in names:
        table = table.set_column(
            table.column_names.index(name), name, table[name].dictionary_encode()
        )
    return table
