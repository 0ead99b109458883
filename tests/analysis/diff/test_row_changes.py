"""Row-level comparison of shards, checked against multiset arithmetic."""

from collections import Counter

import duckdb
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from scanner.analysis.diff.row_changes import count_row_changes
from scanner.runs.database import Database

ROW_SCHEMA = pa.schema(dict.fromkeys(["shard", "id", "caption"], pa.string()))
ROW_LISTS = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from("xyz"), st.sampled_from(["p", "q", None])),
    max_size=25,
)


def create_database(rows):
    records = [dict(zip(ROW_SCHEMA.names, row, strict=True)) for row in rows]
    connection = duckdb.connect()
    connection.register("input_rows", pa.Table.from_pylist(records, ROW_SCHEMA))
    connection.sql(
        "CREATE VIEW scores AS SELECT *, 1 AS image_digest, 'ok' AS status FROM input_rows"
    )
    return Database(connection, None)


def count_ids(row_counter):
    return Counter(row_id for row_id, _ in row_counter.elements())


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(ROW_LISTS, ROW_LISTS)
def test_rows_with_repeated_ids_are_matched_one_to_one(old_rows, new_rows):
    row_counts = {"a": 10**9, "b": 1, "c": 1}  # Gives two batches: [a] and [b, c].
    old_database, new_database = create_database(old_rows), create_database(new_rows)
    changes = count_row_changes(lambda _: old_database, lambda _: new_database, row_counts)
    for shard in "abc":
        old_counter, new_counter = (
            Counter(row[1:] for row in rows if row[0] == shard) for rows in (old_rows, new_rows)
        )
        old_only_ids = count_ids(old_counter - new_counter)
        new_only_ids = count_ids(new_counter - old_counter)
        assert changes[shard] == (
            (new_only_ids - old_only_ids).total(),
            (old_only_ids - new_only_ids).total(),
            (new_only_ids & old_only_ids).total(),
        )
