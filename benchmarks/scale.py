"""All that follows scoring, on synthetic rows: search, grouping, counts, report and diff.

A first night has `--rows` rows, and a second adds 1%. Each runs in a new process, and is measured
from after its imports. Bytes are those that the driver and its workers read, cached or not. The
files take about 3.2 kB a row in TMPDIR. The last line of the output is JSON.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa

from benchmarks import synthetic_signatures
from benchmarks.synthetic_run import (
    create_empty_run,
    create_row_range,
    create_virtual_shard,
    generate_scores,
)
from scanner.analysis.diff.command import diff
from scanner.analysis.query import query
from scanner.analysis.report.command import write_report
from scanner.data.shard import Dataset
from scanner.pipeline.context import open_pipeline
from scanner.pipeline.scan import finish_run
from scanner.pipeline.stages.base import VECTOR_FILE_OPTIONS
from scanner.pipeline.stages.deduplicate import deduplicate_rows
from scanner.runs.loading import open_run
from scanner.runs.parts import PartTracker, RowRange, write_part_file
from scanner.runs.run import Run
from scanner.runs.snapshots import add_snapshot
from scanner.storage.metadata import RUN_METADATA_NAME
from scanner.utils.logging import log_to_stderr

SHARD_ROWS = 10_000
NEW_ROW_FRACTION = 0.01
GROUPS_SQL = "SELECT id::BIGINT, kept_id::BIGINT FROM duplicates"


class NightCost(NamedTuple):
    """The resources that one night took."""

    seconds: float
    bytes_read: int
    driver_peak_bytes: int


def write_shard(run: Run, positions: range, source_row_count: int) -> RowRange:
    """Write the scores and the signatures of a shard whose ids are `positions`."""
    name, row_count = f"{positions.start:012}.parquet", len(positions)
    row_range = create_row_range(
        run, create_virtual_shard(Path(run.directory.url).parent, name, row_count)
    )
    ids = np.arange(positions.start, positions.stop)
    signatures, digests = synthetic_signatures.generate_signatures(ids, source_row_count)
    scores = generate_scores(name, positions.start, row_count, 0, 0, with_output_columns=True)
    for column, values in {"id": ids, "image_digest": digests}.items():
        index = scores.schema.get_field_index(column)
        field = scores.field(index)
        scores = scores.set_column(index, field, pa.array(values).cast(field.type))
    part = row_range.to_part(has_read_error=False)
    assert run.signatures_directory
    write_part_file(run.signatures_directory, part, signatures, **VECTOR_FILE_OPTIONS)
    write_part_file(run.scores_directory, part, scores)
    return row_range


def finish_scan(
    directory: Path, row_ranges: list[RowRange], device: str, worker_count: int | None
) -> Run:
    """Run the stages of a scan that follow the scoring of `row_ranges`."""
    run = open_run(directory)
    dataset = Dataset(shards=[row_range.shard for row_range in row_ranges], unreadable_shards={})
    with (
        log_to_stderr(),
        open_pipeline(
            directory.with_name("data"),
            directory,
            metadata_names=[RUN_METADATA_NAME],
            device=device,
            worker_count=worker_count,
        ) as context,
    ):
        part_tracker = PartTracker(row_ranges, run.part_directories, run.inventory)
        deduplicate_rows(context, run, dataset, part_tracker)
        finish_run(context, run, dataset, part_tracker)
    return run


def run_night(
    directory: Path, row_ranges: list[RowRange], device: str, worker_count: int | None
) -> NightCost:
    """Finish the run in `directory` as `nightly` does, once `row_ranges` are scored."""
    process, run = psutil.Process(), open_run(directory)
    PartTracker(row_ranges, run.part_directories, run.inventory)
    run.inventory.save()  # as a scan records the size of each part that it writes
    start_time, start_bytes = time.perf_counter(), process.io_counters().read_chars
    run = finish_scan(directory, row_ranges, device, worker_count)
    earlier_names = run.list_snapshot_names()
    baseline = open_run(directory / "nights" / earlier_names[-1]) if earlier_names else None
    snapshot = add_snapshot(run)
    write_report(snapshot, baseline, None, run.state.settings.thresholds, accept_changes=False)
    if baseline:
        diff(baseline.directory.url, snapshot.directory.url)
    seconds = time.perf_counter() - start_time
    # Linux adds a child's reads to its parent's when it has exited.
    bytes_read = process.io_counters().read_chars - start_bytes
    (peak_kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return NightCost(seconds, bytes_read, 1024 * int(peak_kilobytes))


def measure_accuracy(directory: Path, nights: list[tuple[range, int]]) -> dict[str, float]:
    """Return the fraction of planted copies that are in their original's group, by night.

    Args:
        directory: The run.
        nights: The positions of each night's rows, and their `source_row_count`.
    """
    row_count = nights[-1][0].stop
    kept_positions, image_ids = np.arange(row_count), np.arange(row_count)
    ids, kept_ids = (column.to_numpy() for column in query(directory, GROUPS_SQL).columns)
    kept_positions[ids] = kept_ids
    accuracy = {}
    for prefix, (night, source_row_count) in zip(("", "incremental_"), nights, strict=True):
        positions = np.arange(night.start, night.stop)
        block_rows = positions % synthetic_signatures.BLOCK_ROWS
        positions = positions[block_rows < len(synthetic_signatures.BLOCK_KINDS)]
        kinds, sources = synthetic_signatures.plan_rows(positions, source_row_count)
        is_copy = kinds != "lookalike"
        image_ids[positions[is_copy]] = sources[is_copy]
        is_found = kept_positions[positions] == kept_positions[sources]
        is_edited = is_copy & ~np.isin(kinds, ["identical", "placeholder"])
        accuracy[f"{prefix}pair_recall"] = is_found[is_copy].mean()
        accuracy[f"{prefix}edited_pair_recall"] = is_found[is_edited].mean()
    wrong_count = int((image_ids != image_ids[kept_positions]).sum())
    recalls = {name: round(float(value), 5) for name, value in accuracy.items()}
    return recalls | {"wrongly_grouped_rows": wrong_count}


def measure_nights(
    directory: Path, row_count: int, device: str, worker_count: int | None
) -> dict[str, float]:
    """Write and run both nights in the empty `directory`, and return their figures."""
    (directory / "data").mkdir()
    (directory / "data" / "unused.parquet").touch()
    run = create_empty_run(directory / "run", detects_duplicates=True, with_output_columns=True)
    run.begin_fit(Dataset(shards=[], unreadable_shards={}))  # stores the run's state
    final_row_count = row_count + round(NEW_ROW_FRACTION * row_count)
    nights = [(range(row_count), row_count), (range(row_count, final_row_count), final_row_count)]
    row_ranges: list[RowRange] = []
    costs = []
    for positions, source_row_count in nights:
        shards = [range(*span) for span in pairwise([*positions[::SHARD_ROWS], positions.stop])]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
            row_ranges += executor.map(write_shard, repeat(run), shards, repeat(source_row_count))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            arguments = directory / "run", row_ranges, device, worker_count
            costs.append(executor.submit(run_night, *arguments).result())
    signature_files = (directory / "run" / "signatures").iterdir()
    return {
        "rows": row_count,
        "signature_bytes": sum(file.stat().st_size for file in signature_files),
        "seconds": round(costs[0].seconds, 2),
        "bytes_read": costs[0].bytes_read,
        "driver_peak_bytes": max(cost.driver_peak_bytes for cost in costs),
        "incremental_seconds": round(costs[1].seconds, 2),
        "incremental_bytes_read": costs[1].bytes_read,
    } | measure_accuracy(directory / "run", nights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000, help="at least 20,000")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        figures = measure_nights(Path(directory), options.rows, options.device, options.workers)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
