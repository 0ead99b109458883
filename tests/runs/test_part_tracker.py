"""Which stored parts count as finished."""

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.runs.parts import Part, PartTracker
from scanner.storage.location import Location
from tests.execution.fakes import create_row_range


def test_overlapping_parts_from_a_timed_out_worker_count_once(tmp_path):
    row_range = create_row_range(0, 100)
    for start, stop in [(0, 40), (0, 20), (20, 40), (30, 60), (90, 95)]:
        table = pa.table({"row": range(start, stop)})
        pq.write_table(table, tmp_path / Part(row_range.key, start, stop).name)
    (tmp_path / Part(row_range.key, 70, 80, has_read_error=True).name).touch()
    tracker = PartTracker([row_range], [Location.parse(tmp_path)])
    assert [(part.start, part.stop) for part in tracker.parts_by_shard["0"]] == [(0, 40), (90, 95)]
    assert [pending.rows for pending in tracker.pending_ranges] == [range(40, 90), range(95, 100)]
