"""The features of rows that the thread loader has loaded."""

import numpy as np
import pyarrow as pa

from scanner.checks.features import RawFeatures
from tests.loaders import CPU, create_row_range, create_thread_loader, extract_table
from tests.support import make_rows


def test_features_with_absent_rows_round_trip_through_split_and_concat(tmp_path, embedder):
    rows = make_rows(range(20)).to_pylist()
    for index in (0, 1, 2, 3, 9):
        rows[index]["image"] = rows[index + 6]["caption"] = None
    row_range = create_row_range(tmp_path, pa.Table.from_pylist(rows))
    table = extract_table(embedder, create_thread_loader(embedder), row_range)
    slices = [RawFeatures.from_table(table[start : start + 4], CPU) for start in range(0, 20, 4)]
    for batches in (slices, RawFeatures.from_table(table, CPU).split(3)):
        assert RawFeatures.concat(batches).to_table() == table
    assert np.flatnonzero(table["darkest"].is_null()).tolist() == [0, 1, 2, 3, 9]
