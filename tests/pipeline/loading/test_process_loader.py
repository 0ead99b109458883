"""The loader of a GPU worker, compared on the CPU with the thread loader."""

from dataclasses import replace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.monitoring import wait_until
from scanner.models.weights import resolve_model
from scanner.pipeline.worker import feature_extractor
from scanner.pipeline.worker.feature_extractor import FeatureExtractor
from scanner.pipeline.worker.model_worker import ModelWorker
from tests.loaders import (
    CPU,
    create_process_loader,
    create_row_range,
    create_score_stage,
    create_thread_loader,
    extract_table,
)
from tests.support import has_exited, make_rows


def test_process_loader_matches_thread_loader_and_reports_a_crash(tmp_path, embedder, hooks):
    rows = make_rows(range(171), {3: bytes(30 << 20), 170: b"<poison>"}).to_pylist()
    rows[5]["image"], rows[6]["image"], rows[7]["image"] = b"no image", None, b""
    for row in rows[8:20]:
        row["caption"] = None
    row_range = create_row_range(tmp_path, pa.Table.from_pylist(rows))
    valid_ranges = [
        row_range.slice_rows(0, 170),
        replace(row_range.slice_rows(0, 30), is_corrupted=True),
    ]
    earlier_children = psutil.Process().children(recursive=True)
    loader = create_process_loader(embedder)
    processes = {*psutil.Process().children(recursive=True)} - {*earlier_children}

    expected = extract_table(embedder, create_thread_loader(embedder), *valid_ranges)
    assert extract_table(embedder, loader, *valid_ranges) == expected
    assert {*hooks.get_decoder_pids()} < {process.pid for process in processes}
    with pytest.raises(ChildProcessError, match="a loader process died with signal 9"):
        extract_table(embedder, loader, row_range.slice_rows(170))
    wait_until(lambda: all(map(has_exited, processes)), 30)


@pytest.mark.slow
def test_ranges_interleaved_by_several_readers_are_written_in_order(
    tmp_path, tiny_model, reference, monkeypatch
):
    row_counts = {"a": 300, "b": 1, "c": 3, "d": 210, "e": 140}
    task = tuple(
        replace(create_row_range(tmp_path, range(row_count), f"{name}.parquet"), key=f"{name}_0")
        for name, row_count in row_counts.items()
    )
    monkeypatch.setattr(feature_extractor, "READ_TASK_ROWS", 100)
    worker = ModelWorker(resolve_model(str(tiny_model)), CPU, 1)
    expected = worker.run_row_task(task, create_score_stage(tmp_path / "threads", reference))
    loader = create_process_loader(worker.embedder)
    worker.extractor = FeatureExtractor(worker.embedder, loader, 256)
    actual = worker.run_row_task(task, create_score_stage(tmp_path / "processes", reference))
    for written, expected_written in zip(actual.written_parts, expected.written_parts, strict=True):
        assert (written.part, written.read_error) == (expected_written.part, None)
        assert [*written.file_sizes.values()] == [*expected_written.file_sizes.values()]
    for (part, *_), row_count in zip(expected.written_parts, row_counts.values(), strict=True):
        table = pq.read_table(tmp_path / "processes" / part.name)
        assert table["row"].to_pylist() == [*range(row_count)]
        assert table == pq.read_table(tmp_path / "threads" / part.name)
