"""The time of an export is linear in the number of columns."""

import time

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import scanner
from tests.execution.fakes import InProcessHandle
from tests.support import make_rows, write_shard

MAX_CPU_SECONDS = 10  # a quadratic step takes about a minute


@pytest.mark.slow
def test_export_of_10_000_columns_takes_seconds(tmp_path, reference, monkeypatch):
    extra_columns = {f"column{index}": [index] * 3 for index in range(10_000)}
    table = pa.table(make_rows(range(3)).to_pydict() | extra_columns)
    data = write_shard(tmp_path / "a.parquet", table)
    scanner.scan(data, tmp_path / "run", reference=reference, duplicates=False)
    monkeypatch.setattr("scanner.execution.executor.SubprocessHandle", InProcessHandle)
    start_time = time.process_time()
    scanner.export(tmp_path / "run", tmp_path / "out", where="true")
    assert time.process_time() - start_time < MAX_CPU_SECONDS
    assert ds.dataset(tmp_path / "out").to_table().equals(table)
