"""The table that `--metadata-sql` returns."""

import glob
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import duckdb
import pyarrow as pa
from fsspec.utils import glob_translate

from scanner.data.listing import FileListing
from scanner.errors import RefusedError
from scanner.storage.duckdb_filesystem import DuckDbFileSystem
from scanner.storage.location import Location

MAX_RESULT_BYTES = 2 << 30

_FILE_FUNCTION_PATTERN = re.compile(r"read_\w+|parquet_scan|glob")


class QuerySource(NamedTuple):
    """A query whose file names have been replaced by URLs.

    Attributes:
        statement: The query's syntax tree, as DuckDB's JSON.
        urls: The files that it reads, which are the only ones that it may access.
    """

    statement: str
    urls: tuple[str, ...]

    @classmethod
    def parse(cls, sql: str, listing: FileListing) -> Self:
        """Resolve the file names and globs in `sql`, of which relative ones are those of `listing`.

        Raises:
            RefusedError: `sql` is not one SELECT statement, or a name matches no file.
        """
        with _connect(()) as connection:
            ((text,),) = connection.execute(
                "SELECT json_serialize_sql(?::VARCHAR)", [sql]
            ).fetchall()
        tree = json.loads(text)
        if tree["error"] or len(tree["statements"]) != 1:
            problem = tree.get("error_message", "it must be one SELECT statement")
            raise RefusedError(f"--metadata-sql is invalid: {problem}")
        all_urls: set[str] = set()

        def resolve_name(name: str) -> str:
            pattern, urls = _find_files(name, listing)
            all_urls.update(urls, [pattern])
            return pattern

        _replace_file_names(tree, resolve_name)
        return cls(json.dumps(tree), tuple(sorted(all_urls)))

    def read_table(self) -> pa.Table:
        """Run the query. Its rows are sorted, since DuckDB's own order may vary between calls.

        Raises:
            RefusedError: The query fails, or its result exceeds `MAX_RESULT_BYTES`.
        """
        with _connect(self.urls) as connection:
            ((sql,),) = connection.execute(
                "SELECT json_deserialize_sql(?)", [self.statement]
            ).fetchall()
            reader: pa.RecordBatchReader = connection.sql(
                f"FROM ({sql}) ORDER BY ALL"
            ).to_arrow_reader()
            batches, byte_count = [], 0
            for batch in reader:
                batches.append(batch)
                if (byte_count := byte_count + batch.nbytes) > MAX_RESULT_BYTES:
                    raise RefusedError(
                        f"--metadata-sql returns over {MAX_RESULT_BYTES >> 30} GiB. Write its "
                        "result to Parquet files in DATA, and scan those."
                    )
        return pa.Table.from_batches(batches, reader.schema)


@contextmanager
def _connect(allowed_urls: tuple[str, ...]) -> Iterator[duckdb.DuckDBPyConnection]:
    protocols = {Location(url).protocol for url in allowed_urls} - {"file"}
    filesystems = [*map(DuckDbFileSystem, protocols)]
    with (
        tempfile.TemporaryDirectory(prefix="shardscan-") as scratch_directory,
        duckdb.connect(
            config={"autoinstall_known_extensions": "false", "temp_directory": scratch_directory}
        ) as connection,
    ):
        try:
            for filesystem in filesystems:
                connection.register_filesystem(filesystem)
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET allowed_paths = ?::VARCHAR[]", [[*allowed_urls]])
            connection.execute("SET enable_external_access = false")
            yield connection
        except (duckdb.Error, OSError) as error:  # Arrow reports a failure in a stream as OSError
            storage_error = next(filter(None, (system.last_error for system in filesystems)), None)
            message = str(error).partition("\n\nLINE ")[0]  # that quotes the rewritten query
            raise storage_error or RefusedError(f"--metadata-sql failed: {message}") from None


def _find_files(name: str, listing: FileListing) -> tuple[str, list[str]]:
    """Return `name` as an absolute glob, and the files that it matches."""
    if name.startswith(("/", "~")) or "://" in name:
        url = Location.parse(name).url
        if not glob.has_magic(url) or Location(url).exists():
            return glob.escape(url), [url]
        directory, pattern = "", url
    else:
        directory, pattern = listing.common_parent, name.removeprefix("./")
        if directory + pattern in listing.versions:
            return glob.escape(directory + pattern), [directory + pattern]
    expression = re.compile(re.escape(directory) + glob_translate(pattern))
    if urls := [*filter(expression.match, listing.versions)]:
        return glob.escape(directory) + pattern, urls
    raise RefusedError(
        f"--metadata-sql reads {name}, which matches no file in DATA. A relative name starts from "
        f"{listing.common_parent}. Give a file outside DATA by its absolute path."
    )


def _replace_file_names(node: Any, resolve_name: Callable[[str], str]) -> None:
    """Replace the names in `FROM 'a.csv'` and in the first argument of `read_csv` and the like."""
    if isinstance(node, dict):
        if node.get("type") == "BASE_TABLE" and "." in node["table_name"]:
            node["table_name"] = resolve_name(node["table_name"])
            node["qualified_name"]["path"] = [node["table_name"]]
        elif node.get("type") == "TABLE_FUNCTION":
            function = node["function"]
            if _FILE_FUNCTION_PATTERN.fullmatch(function["function_name"].lower()):
                _replace_constants(function["arguments"][:1], resolve_name)
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    for child in children:
        _replace_file_names(child, resolve_name)


def _replace_constants(arguments: list[Any], resolve_name: Callable[[str], str]) -> None:
    for expression in (argument["expression"] for argument in arguments):
        if expression["class"] == "CONSTANT" and expression["literal"]["kind"] == "STRING":
            expression["literal"]["text"] = resolve_name(expression["literal"]["text"])
        elif expression.get("function_name") == "list_value":
            _replace_constants(expression["arguments"], resolve_name)
