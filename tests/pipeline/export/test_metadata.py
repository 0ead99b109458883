"""The JSON files of an export, which must keep format version 1."""

import pytest

from scanner.pipeline.export.metadata import (
    EXPORT_METADATA,
    ExportMetadata,
    ExportPlan,
    ExportTaskResult,
    PlannedTask,
)
from scanner.storage.location import Location

UNFINISHED_FIELDS = {
    "format_version": 1,
    "run": "/runs/a",
    "scan": "0123456789abcdef",
    "where": "NOT flagged",
    "false_alarm_rate": 0.02,
    "paper_rule": False,
    "finished": False,
}
FINISHED_FIELDS = UNFINISHED_FIELDS | {"finished": True, "rows": 0, "lost": {}, "files": {"a": 9}}


@pytest.mark.parametrize("fields", [UNFINISHED_FIELDS, FINISHED_FIELDS])
def test_metadata_round_trips_with_the_same_keys(tmp_path, fields):
    directory = Location.parse(tmp_path)
    (file := directory / "_shardscan-export.json").write_json(fields)
    metadata = EXPORT_METADATA.read(directory)
    assert isinstance(metadata, ExportMetadata)
    assert (metadata.run_url, metadata.is_finished) == ("/runs/a", fields["finished"])
    EXPORT_METADATA.write(directory, metadata)
    assert file.read_json() == fields


@pytest.mark.parametrize(
    ("model", "stored_value"),
    [
        (ExportPlan(()), []),
        (ExportPlan((PlannedTask(task_index=3, shard_name="a", row_count=8),)), [[3, "a", 8]]),
        (ExportTaskResult(file_sizes={"a": 9}, row_count=8), [{"a": 9}, 8, None, None]),
        (
            # The surrogate represents a byte of a file name that is not UTF-8.
            ExportTaskResult(file_sizes={}, row_count=0, read_error="\udcff", source_change="b"),
            [{}, 0, "\udcff", "b"],
        ),
    ],
)
def test_plan_and_results_are_stored_as_json_arrays(tmp_path, model, stored_value):
    (file := Location.parse(tmp_path) / "file").write_model(model)
    assert file.read_json() == stored_value
    assert file.read_model(type(model)) == model
