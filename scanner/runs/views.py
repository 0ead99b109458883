"""Generates the SQL that defines a run's views, for both `query` and `views.sql`."""

import glob
from collections.abc import Callable, Sequence

import pyarrow as pa

from scanner.checks.columns import add_output_columns
from scanner.runs import audit_sql
from scanner.runs.curation import review_sql
from scanner.runs.curation.state import ColumnSet
from scanner.runs.manifest import list_part_names, list_removed_parts
from scanner.runs.parts import Part, compute_shard_prefix
from scanner.runs.state import RunState
from scanner.runs.thresholds import format_sql_literal
from scanner.schema import (
    FINDINGS,
    INTERNAL_COLUMN_PREFIX,
    SCORES,
    SD_ERROR_FIELD,
    STORED_DUPLICATES,
    VIEWS,
)
from scanner.storage.location import Location

VIEWS_FILE_NAME = "views.sql"
SQL_TYPES = {
    pa.string(): "VARCHAR",
    pa.large_string(): "VARCHAR",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.bool_(): "BOOLEAN",
    pa.list_(pa.float16()): "FLOAT[]",
    pa.list_(pa.string()): "VARCHAR[]",
    FINDINGS: "STRUCT(reason VARCHAR, p_value DOUBLE, named BOOLEAN)[]",
}

_HEADER = """\
-- The views of a shardscan run, for any DuckDB client:  duckdb -init views.sql
-- If the run has moved, first:  SET VARIABLE shardscan_run = '/path/to/the/run';
-- For another false-alarm rate:  SET VARIABLE false_alarm_rate = 0.005;
-- For another duplicate threshold:  SET VARIABLE duplicate_threshold = 0.9;
-- To also flag errors above the reference's largest:  SET VARIABLE paper_rule = true;
-- To turn reasons off:  SET VARIABLE ignore_reasons = ['image_watermarked'];
"""
_LAST_LINES = (b"FROM evaluated;\n", b"FROM judged;\n")  # of this release, and of the first


class ViewDefinitions:
    """The SQL of a run's views.

    Each view lists its files by name, because a directory may also contain stale or partially
    replaced parts.

    Args:
        root_directory: The directory that has the run's data files.
        state: The run's state.
        manifest_name: The file name of `manifest`, which need not be published in `state` yet.
            None if the run has no manifest.
        manifest: The manifest whose parts the views read.
        find_manifest: Reads an earlier manifest by name, or returns None if it is damaged. The
            duplicate tables and the added columns may have been computed for one.

    Attributes:
        files_by_view: The file names of each view that reads its own, in dependency order.
        join_sql: Joins `reconstructions` to `scores`. It is empty if there are none.
        has_decisions: Whether the run has decisions of `review`.
        ignored_reasons_sql: The result of `audit_sql.build_ignored_reasons_sql`.
        row_reason_columns: The result of `audit_sql.build_row_reason_columns`.
        duplicate_rows_sql: The result of `audit_sql.build_duplicate_rows_select`.
    """

    def __init__(
        self,
        root_directory: Location,
        state: RunState,
        manifest_name: str | None,
        manifest: pa.Table,
        find_manifest: Callable[[str], pa.Table | None],
    ) -> None:
        self.manifest, self._state = manifest, state
        root_literal = format_sql_literal(glob.escape(root_directory.url))
        self._root_sql = f"coalesce(getvariable('shardscan_run'), {root_literal})"
        deduplicated_name, removed_parts = state.progress.deduplicated_manifest_name, None
        if deduplicated_name and deduplicated_name == manifest_name:
            removed_parts = []
        elif deduplicated_name and (old_manifest := find_manifest(deduplicated_name)) is not None:
            removed_parts = list_removed_parts(old_manifest, manifest)
        # For each set of added columns, the file of each part that has one.
        self._column_files: list[tuple[ColumnSet, dict[str, str]]] = []
        for column_set in state.curation.column_sets:
            file_names: dict[str, str] = {}
            if parts := column_set.parts:
                is_current = parts.manifest_name == manifest_name
                covered = manifest if is_current else find_manifest(parts.manifest_name)
                part_names = [] if covered is None else list_part_names(covered)
                file_names = {name: parts.get_file_name(name) for name in part_names}
            self._column_files.append((column_set, file_names))
        self.has_decisions = state.curation.review_name is not None
        self.files_by_view = _select_view_files(state, manifest_name, manifest, removed_parts)
        has_reconstructions = bool(self.files_by_view["reconstructions"])
        self.join_sql = audit_sql.RECONSTRUCTIONS_JOIN_SQL if has_reconstructions else ""
        self.ignored_reasons_sql = audit_sql.build_ignored_reasons_sql(state.settings.thresholds)
        self.row_reason_columns = audit_sql.build_row_reason_columns(
            state, has_reconstructions=has_reconstructions
        )
        self.duplicate_rows_sql = audit_sql.build_duplicate_rows_select(
            self._build_stored_duplicates_select(),
            state.settings.thresholds,
            [
                f"({format_sql_literal(shard_name)}, {part.start}, {part.stop})"
                for shard_name, part in removed_parts or ()
            ],
        )

    def build_sql(self, used_sql: str | None = None) -> str:
        """Return the statements that create all views. See `build_scores_view` for `used_sql`."""
        statements = [_HEADER]
        for view, file_names in self.files_by_view.items():
            if view == "scores":
                statements.append(self.build_scores_view(file_names, used_sql))
                continue
            if view == "duplicates":
                select_sql = audit_sql.build_duplicates_select(self.duplicate_rows_sql)
            elif file_names:
                columns = ", ".join(map(quote_identifier, VIEWS[view].names))
                source_sql = _build_parquet_scan(self._root_sql, view, file_names)
                select_sql = f"SELECT {columns}\nFROM {source_sql}"
            else:
                select_sql = _build_empty_select(VIEWS[view])
            statements.append(_build_view(view, select_sql))
        select_sql = audit_sql.build_audit_select(
            self.row_reason_columns,
            self.duplicate_rows_sql,
            self.join_sql,
            self.ignored_reasons_sql,
            has_decisions=self.has_decisions,
        )
        return "\n".join(
            [*statements, *self._build_review_views(), _build_view("audit", select_sql)]
        )

    def build_scores_view(self, part_names: Sequence[str], used_sql: str | None = None) -> str:
        """Return the statement that defines `scores` as the rows of the named parts.

        Args:
            part_names: The parts.
            used_sql: Text that names every added column that will be read. DuckDB would join the
                files of the others too, so they become NULL. With None, all have their values.
        """
        columns = _list_score_columns(self._state, self.join_sql, has_parts=bool(part_names))
        join_sql = self.join_sql
        for column_set, file_by_part in self._column_files:
            file_names = [file_by_part[name] for name in part_names if name in file_by_part]
            if file_names and (used_sql is None or column_set.is_named_in(used_sql)):
                alias = INTERNAL_COLUMN_PREFIX + column_set.field_name
                columns += (f"{alias}.{quote_identifier(name)}" for name in column_set.schema.names)
                source_sql = _build_parquet_scan(self._root_sql, "columns", file_names)
                join_sql += f'\n  LEFT JOIN {source_sql} AS {alias} USING (shard, "row")'
            else:
                columns += _list_null_columns(column_set.schema)
        if not part_names:
            return _build_view("scores", f"SELECT {', '.join(columns)}\nWHERE false")
        # union_by_name makes DuckDB open every file, so it is set only if their schemas can differ.
        config = self._state.config
        union_by_name = bool(config.kept_column_names and config.kept_types_differ)
        source_sql = _build_parquet_scan(
            self._root_sql, "scores", part_names, union_by_name=union_by_name
        )
        select_sql = f"SELECT {', '.join(columns)}\nFROM {source_sql} AS parts{join_sql}"
        return _build_view("scores", select_sql)

    def _build_review_views(self) -> list[str]:
        if (review_name := self._state.curation.review_name) is None:
            return [_build_view("reviews", _build_empty_select(VIEWS["reviews"]))]
        stored_sql = f"FROM {_build_parquet_scan(self._root_sql, 'reviews', [review_name])}"
        return [
            _build_view(review_sql.DECISIONS_VIEW, review_sql.build_decisions_select(stored_sql)),
            _build_view("reviews", review_sql.build_reviews_select(self.duplicate_rows_sql)),
        ]

    def _build_stored_duplicates_select(self) -> str:
        """The columns that a table before version 2 lacks are NULL."""
        empty_sql = _build_empty_select(STORED_DUPLICATES)
        if not (file_names := self.files_by_view["duplicates"]):
            return empty_sql
        source_sql = _build_parquet_scan(self._root_sql, "duplicates", file_names)
        return f"FROM {source_sql}\nUNION ALL BY NAME {empty_sql}"


def is_views_sql_complete(content: bytes) -> bool:
    """Return whether `content`, which any release may have written, has its last statement."""
    return content.endswith(_LAST_LINES)


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def _select_view_files(
    state: RunState,
    manifest_name: str | None,
    manifest: pa.Table,
    removed_parts: Sequence[tuple[str, Part]] | None,
) -> dict[str, list[str]]:
    """Return the files of each view, with the views in dependency order.

    `removed_parts` is relative to the manifest of the last duplicate search, or None without one.
    """
    progress, part_names = state.progress, list_part_names(manifest)
    manifest_files = [manifest_name] if manifest_name else []
    table_name = None if removed_parts is None else progress.deduplicated_manifest_name
    table_files = [table_name] if table_name else []
    reconstruction_files = []
    if progress.reconstruction_key == state.compute_reconstruction_key(manifest_name):
        reconstruction_files = progress.reconstruction_files
    elif table_name and progress.reconstruction_key == state.compute_reconstruction_key(table_name):
        # The row indices of a changed shard mean other rows.
        stale_prefixes = tuple({compute_shard_prefix(name) for name, _ in removed_parts or ()})
        reconstruction_files = [
            name for name in progress.reconstruction_files if not name.startswith(stale_prefixes)
        ]
    files_by_view = {
        "reconstructions": reconstruction_files,
        "scores": part_names,
        "shards": manifest_files,
        "duplicates": table_files,
        "boilerplate": table_files,
    }
    if state.config.stores_embeddings:
        files_by_view["embeddings"] = part_names
    return files_by_view


def _build_view(view: str, select_sql: str) -> str:
    return f"CREATE OR REPLACE VIEW {view} AS\n{select_sql};\n"


def _list_score_columns(state: RunState, join_sql: str, *, has_parts: bool) -> list[str]:
    """Return SQL for each column of `scores` that a scan writes."""
    config = state.config
    stored_schema, output_names = config.output_schema, config.output_names
    fields = {field.name: field for field in (*add_output_columns(VIEWS["scores"]), *stored_schema)}
    columns = []
    for name, field in fields.items():
        view_name = quote_identifier(output_names.get(name, name))
        if name == SD_ERROR_FIELD.name and join_sql and has_parts:
            columns.append(f"reconstructions.{view_name}")
        elif has_parts and name in (*SCORES.names, *stored_schema.names):
            columns.append(f"parts.{view_name}")
        else:
            columns.append(f"NULL::{SQL_TYPES[field.type]} AS {view_name}")
    kept_names = map(quote_identifier, config.kept_column_names)
    return columns + [f"parts.{name}" if has_parts else f"NULL AS {name}" for name in kept_names]


def _build_parquet_scan(
    root_sql: str, view: str, file_names: Sequence[str], *, union_by_name: bool = False
) -> str:
    file_list = ",\n".join(f"    {format_sql_literal(name)}" for name in file_names)
    options = "hive_partitioning = false" + (", union_by_name = true" if union_by_name else "")
    return (
        f"read_parquet([\n  {root_sql} || '/{view}/' || name\n"
        f"  FOR name IN [\n{file_list}\n  ]\n], {options})"
    )


def _list_null_columns(schema: pa.Schema) -> list[str]:
    return [f"NULL::{SQL_TYPES[field.type]} AS {quote_identifier(field.name)}" for field in schema]


def _build_empty_select(schema: pa.Schema) -> str:
    return f"SELECT {', '.join(_list_null_columns(schema))}\nWHERE false"
