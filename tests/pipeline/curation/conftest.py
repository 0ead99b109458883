import pyarrow as pa
import pytest

import scanner
from tests.pipeline.curation.support import ROWS
from tests.support import write_shard


@pytest.fixture(scope="package")
def template_directory(tmp_path_factory, reference):
    """A scan of ROWS in two shards, in which only rules and duplicates flag rows."""
    directory = tmp_path_factory.mktemp("curation") / "working"
    write_shard(directory / "data/a.parquet", pa.Table.from_pylist(ROWS[:40]))
    write_shard(directory / "data/b.parquet", pa.Table.from_pylist(ROWS[40:]))
    scanner.scan(directory / "data", directory / "run", reference=reference, false_alarm_rate=0)
    return directory.rename(directory.with_name("template"))
