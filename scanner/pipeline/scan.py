"""`shardscan scan`: writes exactly one row of scores for each input row."""

import time
from dataclasses import dataclass

from scanner.data.shard import Dataset
from scanner.pipeline.config import ScanConfig
from scanner.pipeline.context import PipelineContext, open_pipeline
from scanner.pipeline.curation.scan_stage import update_added_columns
from scanner.pipeline.run_setup import RunSetup
from scanner.pipeline.scan_warnings import (
    log_reference_warnings,
    log_result_warnings,
    warn_about_unmatched_labels,
)
from scanner.pipeline.signature import expand_config
from scanner.pipeline.stages.adapt_reference import adapt_run_reference
from scanner.pipeline.stages.deduplicate import deduplicate_rows
from scanner.pipeline.stages.fit_reference import fit_run_reference
from scanner.pipeline.stages.index import index_dataset
from scanner.pipeline.stages.reconstruct import reconstruct_rows
from scanner.pipeline.stages.score import score_rows
from scanner.runs.curation.files import discard_damaged_columns, validate_curation_files
from scanner.runs.garbage_collection import delete_unreferenced_files
from scanner.runs.parts import PartTracker
from scanner.runs.run import Run
from scanner.storage.metadata import RUN_METADATA_NAME
from scanner.utils.logging import log_to_stderr


@dataclass(frozen=True, kw_only=True)
class ScanSummary:
    """The result of `scan`. All fields but `scanned_rows` and `seconds` describe the whole run.

    Attributes:
        run: The run's directory or URL.
        model: The model's name.
        reference: The reference's fingerprint.
        shards: The number of shards, including unreadable ones.
        rows: The number of rows.
        scanned_rows: The number of rows that this call scored.
        statuses: Row counts by status.
        reasons: Flagged row counts by first reason. None if the run does not detect duplicates.
        false_alarm_rate: The rate at which `reasons` was counted.
        duplicate_threshold: The similarity at which it was counted.
        unreadable_shards: The error message of each shard that could not be read completely.
        seconds: The duration of this call.
    """

    run: str
    model: str
    reference: str
    shards: int
    rows: int
    scanned_rows: int
    statuses: dict[str, int]
    reasons: dict[str, int] | None
    false_alarm_rate: float
    duplicate_threshold: float
    unreadable_shards: dict[str, str]
    seconds: float


@expand_config(ScanConfig)
def scan(config: ScanConfig) -> ScanSummary:
    """Score every row of the shards or directories in `data` into the run `out`.

    Calling it again resumes the run, rebuilds its damaged files, and brings it up to date with
    `data`. An option that is None takes the run's own value, or the default in a new run.

    Returns:
        The summary. An unreadable shard raises no error: it is listed in `unreadable_shards`.

    Raises:
        RefusedError: The options or the input are invalid, or conflict with the existing run.
        StoppedError: The scan stopped partway. The same call resumes it.
        StorageError: The output or a root of `data` is inaccessible.
    """
    return run_scan(config)


def run_scan(config: ScanConfig) -> ScanSummary:
    """Run the stages of a scan in order. `scan` documents the result and the errors."""
    start_time = time.monotonic()
    with log_to_stderr(quiet=config.quiet):
        setup = RunSetup(config)
        with open_pipeline(
            config.data,
            config.out,
            metadata_names=[RUN_METADATA_NAME],
            device=config.device,
            worker_count=config.workers,
        ) as context:
            column_options = setup.load_existing_run(context)
            dataset = index_dataset(context, column_options)
            run, reference = setup.prepare_run(context, dataset)
            validate_curation_files(run)
            run.begin_repair()
            discard_damaged_columns(run)

            reference = reference or fit_run_reference(context, run, dataset)
            run.apply_calibration(reference)
            scoring_reference = adapt_run_reference(context, run, dataset, reference) or reference
            log_reference_warnings(run.state, dataset, scoring_reference)

            part_tracker = score_rows(context, run, dataset, reference)
            reconstruction_errors = reconstruct_rows(context, run, dataset, part_tracker)
            deduplicate_rows(context, run, dataset, part_tracker)
            update_added_columns(context, run, dataset, part_tracker)
            finish_run(context, run, dataset, part_tracker)
            log_result_warnings(run.state)
            warn_about_unmatched_labels(scoring_reference, part_tracker)

            read_errors = reconstruction_errors | part_tracker.read_errors | dataset.read_errors
            return ScanSummary(
                run=run.directory.url,
                model=run.state.config.model.name,
                reference=reference.fingerprint,
                shards=len(dataset.shard_names),
                rows=dataset.row_count,
                scanned_rows=part_tracker.pending_row_count,
                statuses=run.state.statistics.status_counts or {},
                reasons=run.state.statistics.reason_counts,
                false_alarm_rate=run.state.settings.false_alarm_rate,
                duplicate_threshold=run.state.settings.duplicate_threshold,
                unreadable_shards=read_errors,
                seconds=time.monotonic() - start_time,
            )


def finish_run(
    context: PipelineContext, run: Run, dataset: Dataset, part_tracker: PartTracker
) -> None:
    """Publish the finished run, delete its stale files and count its flagged rows."""
    context.stop_workers()
    run.publish_finished(dataset, part_tracker)
    delete_unreferenced_files(run)
    context.clear_scratch_directory()
    context.index_cache.delete_unused()
    if run.state.config.detects_duplicates and run.state.statistics.reason_counts is None:
        # Imported here, so that a scan with nothing to do does not load DuckDB.
        from scanner.runs.reason_counts import count_primary_reasons

        run.record_reason_counts(count_primary_reasons(run))
