"""Runs SQL over a run's views and formats the result. No other module imports DuckDB."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Literal, TextIO

import duckdb
import pyarrow as pa

from scanner.errors import RefusedError
from scanner.runs.damage import translate_damage_errors
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.runs.views import quote_identifier
from scanner.storage.duckdb_filesystem import DuckDbFileSystem

OutputFormat = Literal["table", "csv", "jsonl"]
DUCKDB_VERSION = duckdb.__version__
MAX_TABLE_ROWS = 1_000
UNLIMITED_WIDTH = 1_000_000
LINES_PER_WRITE = 10_000
MIN_REMOTE_THREADS = 8
# A spreadsheet evaluates a cell that starts with one of these characters as a formula.
FORMULA_PREFIX_PATTERN = r"^([=+\-@\t\r])"
CSV_QUOTED_FIELD_PATTERN = r'^$|[",;\t\r\n]'
# The SQL types whose text can start with any character.
TEXT_TYPE_PREFIXES = ("VARCHAR", "BLOB", "ENUM", "UNION", "VARIANT")
# C0 and C1 controls, line separators and Unicode's Bidi_Control. Joiners and spaces are harmless.
CONTROL_CHARACTER_PATTERN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)


class QueryResult:
    """The rows of a query, which are fetched lazily while its database is open."""

    def __init__(self, relation: duckdb.DuckDBPyRelation) -> None:
        self._relation = relation

    def to_arrow(self) -> pa.Table:
        """Fetch all rows."""
        return self._relation.to_arrow_table()

    def write_parquet(self, path: Path) -> None:
        """Write all rows to a local file."""
        self._relation.write_parquet(str(path), compression="zstd")

    def write(self, output_format: OutputFormat, stream: TextIO) -> None:
        """Write the rows as text.

        Control characters are escaped in a table, and in any format if `stream` is a terminal.

        Args:
            output_format: `table` shows at most MAX_TABLE_ROWS rows. The others stream all rows.
            stream: The destination. On a terminal, a table is fitted to its width.
        """
        writers = {"table": self._write_table, "csv": self._write_csv, "jsonl": self._write_jsonl}
        writers[output_format](stream)

    def _write_table(self, stream: TextIO) -> None:
        width = shutil.get_terminal_size().columns if stream.isatty() else UNLIMITED_WIDTH
        with redirect_stdout(io.StringIO()) as table:
            self._relation.show(max_width=width, max_rows=MAX_TABLE_ROWS)
        stream.write("\n".join(map(_escape_control_characters, table.getvalue().split("\n"))))

    def _write_jsonl(self, stream: TextIO) -> None:
        _write_lines(self._relation.set_alias("_row").project("to_json(_row)"), stream)

    def _write_csv(self, stream: TextIO) -> None:
        header = ",".join(map(_encode_csv_header, self._relation.columns))
        cells = [
            _build_csv_cell_sql(f"#{index}", str(sql_type))
            for index, sql_type in enumerate(self._relation.types, 1)
        ]
        lines = self._relation.project(f"concat_ws(',', {', '.join(cells)})")
        _write_lines(lines, stream, header)


def _write_lines(lines: duckdb.DuckDBPyRelation, stream: TextIO, header: str = "") -> None:
    batches = lines.to_arrow_reader(LINES_PER_WRITE)
    format_line = _escape_control_characters if stream.isatty() else str
    if header:
        stream.write(f"{format_line(header)}\n")
    for batch in batches:
        stream.write("".join(f"{format_line(line)}\n" for line in batch.column(0).to_pylist()))


def _escape_control_characters(line: str) -> str:
    """Use JSON's escape sequences, so that a line of JSON keeps its value."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def _encode_csv_header(name: str) -> str:
    name = re.sub(FORMULA_PREFIX_PATTERN, r"'\1", name)
    # CSV quotes a field in the same way as SQL quotes an identifier.
    return quote_identifier(name) if re.search(CSV_QUOTED_FIELD_PATTERN, name) else name


def _build_csv_cell_sql(column: str, sql_type: str) -> str:
    """Return SQL that encodes a cell: NULL as nothing, and an empty string as a pair of quotes."""
    text = f"{column}::VARCHAR"
    if sql_type.startswith(TEXT_TYPE_PREFIXES):
        text = f"regexp_replace({text}, '{FORMULA_PREFIX_PATTERN}', '''\\1')"
    quoted = f"""'"' || replace({text}, '"', '""') || '"'"""
    needs_quotes = f"regexp_matches({text}, '{CSV_QUOTED_FIELD_PATTERN}')"
    return f"coalesce(if({needs_quotes}, {quoted}, {text}), '')"


class Database:
    """A DuckDB connection that has a run's views. `open_database` creates it.

    Keyword arguments of the query methods are the values of the SQL's `$name` parameters.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch_directory: Path) -> None:
        self._connection = connection
        self._scratch_directory = scratch_directory

    def register_table(self, name: str, table: pa.Table) -> None:
        """Make `table` available to SQL as the view `name`."""
        self._connection.register(name, table)

    def execute(self, sql: str, **parameters: object) -> None:
        """Run a statement to completion, and discard its result."""
        self.fetch_rows(sql, **parameters)

    def fetch_rows(self, sql: str, **parameters: object) -> list[tuple[Any, ...]]:
        """Return a query's rows as tuples."""
        return self._connection.execute(sql, parameters).fetchall()

    def fetch_value(self, sql: str) -> Any:
        """Return the first column of a query's first row."""
        return self.fetch_rows(sql)[0][0]

    def fetch_table(self, sql: str, **parameters: object) -> pa.Table:
        """Return a query's rows as an Arrow table."""
        return self._connection.sql(sql, params=parameters).to_arrow_table()

    def fetch_parquet(self, sql: str, **parameters: object) -> bytes:
        """Return a query's rows as the content of a Parquet file."""
        path = self._scratch_directory / "result.parquet"
        self.execute(f"COPY ({sql}) TO $file (COMPRESSION zstd)", file=str(path), **parameters)
        return path.read_bytes()

    def explain_query(self, sql: str) -> str | None:
        """Return the plan of `sql`, which names the columns it reads, if it is one valid SELECT."""
        statements = self._connection.extract_statements(sql)
        if [statement.type for statement in statements] == [duckdb.StatementType.SELECT]:
            with suppress(duckdb.ProgrammingError):  # running it gives the error without EXPLAIN
                return str(self.fetch_rows(f"EXPLAIN (FORMAT json) {statements[0].query}")[0][1])
        return None

    def run_query(self, sql: str) -> QueryResult | None:
        """Run one or more statements.

        Returns:
            The lazy result of the last statement, or None if it has no result, like COPY.
        """
        relation = self._connection.sql(sql)
        return None if relation is None else QueryResult(relation)


def find_syntax_error(sql: str) -> str | None:
    """Return the parser's message if `sql` is not exactly one statement, and otherwise None."""
    try:
        with duckdb.connect() as connection:
            statement_count = len(connection.extract_statements(sql))
    except duckdb.Error as error:
        return str(error)
    return None if statement_count == 1 else f"It has {statement_count} statements."


def list_reserved_words() -> set[str]:
    """Return the keywords that SQL accepts as a column's name only in quotes."""
    sql = """SELECT keyword_name FROM duckdb_keywords()
WHERE keyword_category IN ('reserved', 'type_function')"""
    with duckdb.connect() as connection:
        return {name for (name,) in connection.execute(sql).fetchall()}


@contextmanager
def open_database(
    run: Run,
    thresholds: Thresholds | None = None,
    memory_limit: str | None = None,
    *,
    used_sql: str | None = None,
) -> Iterator[Database]:
    """Open an in-memory database with the run's views.

    Args:
        run: The run or snapshot to query.
        thresholds: Override the run's settings in the `audit` and `duplicates` views.
        memory_limit: DuckDB's `memory_limit`, such as "2GB".
        used_sql: See `ViewDefinitions.build_scores_view`. "" suits a caller that reads no column of
            `score` or `cluster`.

    Yields:
        The database, which is closed at the end of the block.

    Raises:
        StorageError: A query in the block could not access a remote file.
        DamagedRunError: A file of the run is missing or truncated.
        RefusedError: DuckDB raised any other error in the block.
    """
    is_remote = not run.directory.is_local
    with (
        translate_damage_errors(run),
        tempfile.TemporaryDirectory(prefix="shardscan-") as scratch_directory,
    ):
        config: dict[str, Any] = {
            # DuckDB would download an extension to read a URL. fsspec reads it instead.
            "autoinstall_known_extensions": "false",
            "temp_directory": scratch_directory,
        }
        if memory_limit:
            config["memory_limit"] = memory_limit
        if is_remote:  # each thread blocks on one request at a time
            config["threads"] = max(os.cpu_count() or 1, MIN_REMOTE_THREADS)
        filesystem = DuckDbFileSystem(run.directory.protocol)
        with duckdb.connect(config=config) as connection:
            try:
                connection.execute("SET enable_progress_bar = false")
                if is_remote:
                    connection.register_filesystem(filesystem)
                connection.execute(run.define_views().build_sql(used_sql))
                if thresholds:
                    connection.execute(thresholds.build_override_sql(run.state.settings.thresholds))
                yield Database(connection, Path(scratch_directory))
            except duckdb.Error as error:
                raise filesystem.last_error or RefusedError(str(error)) from None
            except OSError:  # Arrow reports a failure in a stream of batches as OSError
                if filesystem.last_error:
                    raise filesystem.last_error from None
                raise
