"""A run's views, through the command, the Python function and the DuckDB CLI."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.layouts import write_files
from scripts.write_schemas import SCHEMAS_DIRECTORY, build_schema_files
from tests.analysis.support import run_cli_in_process, run_cli_tracing_imports
from tests.support import (
    REPOSITORY_ROOT,
    make_rows,
    query_rows,
    read_scores,
    run_cli,
    start_cli,
    write_shard,
)

CAPTIONS = ['say "hi", twice', "two\nlines", "=1+1", "-2 degrees", "", None, "é公\x1b[31m"]
ALL_SCORES_SQL = "FROM scores ORDER BY row"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, reference):
    """A run whose path has characters that are special in SQL, globs and Hive partitioning."""
    directory = tmp_path_factory.mktemp("query")
    rows = make_rows(range(len(CAPTIONS))).set_column(2, "caption", pa.array(CAPTIONS))
    write_shard(directory / "data [1]/it's.parquet", rows)
    run_directory = directory / "status=lost" / "Zoë's run [v2] *"
    scanner.scan(directory / "data [1]", run_directory, reference=reference)
    return run_directory


def query_with_duckdb_cli(run_directory, sql, setup_sql=""):
    script = f"{setup_sql}\n{(run_directory / 'views.sql').read_text()}\n{sql};"
    command = [Path(sys.executable).with_name("duckdb"), "-json", "-bail"]
    return json.loads(subprocess.check_output(command, input=script, text=True, cwd="/"))


def test_duckdb_cli_reads_views(run_directory):
    assert query_with_duckdb_cli(run_directory, ALL_SCORES_SQL) == read_scores(run_directory)
    assert query_with_duckdb_cli(run_directory, "FROM shards") == [
        {"shard": "it's.parquet", "status": "ok", "rows": 7, "scored_rows": 7}
    ]
    assert {row["status"] for row in read_scores(run_directory)} == {"ok"}


def test_moved_run_opens(tmp_path, run_directory):
    expected = read_scores(run_directory)
    moved_directory = shutil.move(run_directory, tmp_path / "moved")
    try:
        assert read_scores(moved_directory) == expected
        setup_sql = f"SET VARIABLE shardscan_run = '{moved_directory}';"
        assert query_with_duckdb_cli(moved_directory, ALL_SCORES_SQL, setup_sql) == expected
    finally:
        shutil.move(moved_directory, run_directory)


def test_run_opens_from_url(run_directory):
    filesystem = fsspec.filesystem("memory")
    for path in filter(Path.is_file, run_directory.rglob("*")):
        filesystem.pipe_file(f"/query-run/{path.relative_to(run_directory)}", path.read_bytes())
    assert read_scores("memory://query-run") == read_scores(run_directory)


def test_published_schemas_match_code_and_views(run_directory):
    published_files = {path.name: path.read_text() for path in SCHEMAS_DIRECTORY.glob("*.json")}
    assert published_files == build_schema_files(), "run scripts/write_schemas.py"
    for schema in map(json.loads, published_files.values()):
        if "view" in schema:
            expected = [(column["name"], column["type"]) for column in schema["columns"]]
            columns = query_rows(run_directory, f"DESCRIBE {schema['view']}")
            assert [column[:2] for column in columns] == expected


@pytest.mark.slow
def test_documented_queries_return_expected_rows(tmp_path, reference):
    columns = make_rows([*range(40), 0]).to_pydict()
    columns["image"][1], columns["caption"][2] = b"", ""
    columns["url"] = [f"https://{'b' if row < 3 else 'a'}.example/{row}" for row in range(41)]
    write_files(tmp_path / "data", {"a.parquet": columns, "b.parquet": b""})
    scanner.scan(tmp_path / "data", tmp_path / "run", reference=reference, keep="url")
    documentation = (REPOSITORY_ROOT / "docs/sql.md").read_text()
    queries = re.findall(r"```sql\n(.*?)```", documentation, re.DOTALL)
    (
        reason_counts,
        _,
        status_counts,
        rows_to_recaption,
        most_anomalous_rows,
        worst_shards,
        unreadable_shards,
        worst_domains,
        content_types,
        languages,
        _,
        duplicate_groups,
        least_similar_duplicates,
        repeated_ids,
        flagged_by_rate,
        clean_rows,
    ) = (query_rows(tmp_path / "run", sql) for sql in queries)

    assert {("image_empty", 1), ("caption_empty", 1), ("duplicate_exact", 1)} <= set(reason_counts)
    assert status_counts == [("empty", 1, "id1")]
    assert "id2" in {row[0] for row in rows_to_recaption} - {"id1"}
    assert len(most_anomalous_rows) == 1
    assert worst_shards[0][0] == "a.parquet"
    assert worst_domains[0][:2] == ("b.example", 3)
    assert unreadable_shards == [("b.parquet", "the file is empty", None, 0)]
    assert duplicate_groups == [("id0", 2, ["id0", "id0"])]
    *weak_matches, exact_match = least_similar_duplicates
    assert exact_match == ("id0", "id0", 1)
    assert all(0.6 <= similarity < 0.8 for *_, similarity in weak_matches)
    assert sum(row[1] for row in content_types) == 40
    assert sum(row[1] for row in languages) == 41
    assert repeated_ids == [("id0", 2)]
    counts = [row[1] for row in flagged_by_rate]
    assert 2 <= counts[0] <= counts[1] <= counts[2] <= 41 - len(clean_rows) < 41


@pytest.mark.slow
def test_jsonl_output_is_lossless(run_directory):
    stdout, _ = run_cli("query", run_directory, ALL_SCORES_SQL, "--format", "jsonl")
    assert [json.loads(line) for line in stdout.splitlines()] == read_scores(run_directory)


def test_csv_output_quotes_text_and_escapes_formulas(run_directory, capsys):
    sql = 'SELECT caption, -row - 1 AS "a,b", [1, 2] AS list FROM scores ORDER BY row'
    assert run_cli_in_process("query", run_directory, sql, "--format", "csv") == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["caption", "a,b", "list"]
    assert [row[0] for row in rows] == [*CAPTIONS[:2], "'=1+1", "'-2 degrees", "", "", CAPTIONS[6]]
    assert rows[0][1:] == ["-1", "[1, 2]"]


@pytest.mark.slow
def test_table_output_has_every_row_and_no_escape_sequence(run_directory):
    stdout, _ = run_cli(
        "query", run_directory, "SELECT 'n' || range, caption FROM range(20), scores"
    )
    assert stdout.count(" n19 ") == len(CAPTIONS)
    assert "\x1b" not in stdout


@pytest.mark.parametrize(
    "output_format",
    ["table", *(pytest.param(name, marks=pytest.mark.slow) for name in ("csv", "jsonl"))],
)
def test_invalid_sql_exits_2_without_output(run_directory, output_format):
    arguments = ("query", run_directory, "SELECT imag_norm FROM scores", "--format", output_format)
    stdout, stderr = run_cli(*arguments, expected_exit_code=2)
    assert stdout == ""
    assert "image_norm" in stderr


def test_directory_without_run_is_rejected(tmp_path):
    with pytest.raises(scanner.RefusedError, match="is not a run"):
        scanner.query(tmp_path, "FROM scores")


@pytest.mark.slow
def test_broken_pipe_exits_0(run_directory):
    process = start_cli("query", run_directory, "FROM range(10_000_000)", "--format", "csv")
    assert process.stdout.readline() == "range\n"
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == ("", 0)


def test_help_imports_neither_torch_nor_ray():
    _, imported_modules = run_cli_tracing_imports("--help")
    assert not imported_modules & {"torch", "ray"}


def test_query_imports_neither_torch_nor_ray(run_directory):
    _, imported_modules = run_cli_tracing_imports("query", run_directory, "FROM scores")
    assert not imported_modules & {"torch", "ray"}


def test_result_is_saved_to_a_file_unless_the_query_fails(run_directory, tmp_path):
    sql, out = "SELECT id, reasons FROM audit ORDER BY id", tmp_path / "new/a [1].parquet"
    options = ("--format", "parquet", "--out", out)
    assert run_cli_in_process("query", run_directory, sql, *options) == 0
    for arguments, message in {
        ("SELECT error('failed') FROM audit", *options): "failed",
        (sql, *options[:2]): "needs --out FILE",
        (sql, *options[:3], run_directory / "shardscan-run.json"): "a file in the run",
    }.items():
        with pytest.raises(scanner.RefusedError, match=message):
            run_cli_in_process("query", run_directory, *arguments)
    assert pq.read_table(out).to_pylist() == scanner.query(run_directory, sql).to_pylist()
    run_cli_in_process("query", run_directory, "SELECT 'é' a", "--format", "csv", "--out", out)
    assert out.read_bytes() == "a\né\n".encode()
