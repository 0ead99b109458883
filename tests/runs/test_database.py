"""The text formats of a query's result, which `query` and `similar` share."""

import csv
import io
import json

import duckdb
import pytest

from scanner.runs.database import QueryResult

CONTROL_CHARACTERS = "\x1b\x07\r\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066"
PRINTABLE_TEXT = "é公\u00a0👩\u200d🔬"
TEXT = f"a{CONTROL_CHARACTERS}{PRINTABLE_TEXT}"
NESTED_SQL = f"""SELECT '{TEXT}' AS "{TEXT}", [{{"{TEXT}": '{TEXT}'}}] AS nested"""


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


def format_query(sql, output_format, stream_type=io.StringIO):
    with duckdb.connect() as connection:
        QueryResult(connection.sql(sql)).write(output_format, stream := stream_type())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("output_format", "stream_type"),
    [("table", io.StringIO), *((name, TerminalStream) for name in ("table", "csv", "jsonl"))],
)
def test_control_characters_are_escaped(output_format, stream_type, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    output = format_query(NESTED_SQL, output_format, stream_type)
    assert set(output).isdisjoint(CONTROL_CHARACTERS)
    assert PRINTABLE_TEXT in output
    assert r"\u202e" in output


@pytest.mark.parametrize("stream_type", [io.StringIO, TerminalStream])
def test_json_keeps_exact_values(stream_type):
    output = format_query(NESTED_SQL, "jsonl", stream_type)
    assert json.loads(output) == {TEXT: TEXT, "nested": [{TEXT: TEXT}]}


def test_piped_csv_keeps_exact_values():
    header, row = csv.reader(io.StringIO(format_query(NESTED_SQL, "csv"), newline=""))
    assert header[0] == row[0] == TEXT


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@A1", "\t=1", '=f("a",1)'])
def test_csv_header_and_text_cells_are_not_formulas(text):
    sql = f"""SELECT '{text}' AS "{text.replace('"', '""')}", '{text}'::ENUM('{text}') AS "a;=1",
                     '=1'::BLOB AS bytes, -1 AS number"""
    output = format_query(sql, "csv")
    assert ',"a;=1",' in output
    assert list(csv.reader(io.StringIO(output))) == [
        [f"'{text}", "a;=1", "bytes", "number"],
        [f"'{text}", f"'{text}", "'=1", "-1"],
    ]
