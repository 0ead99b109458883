"""Scores every row against the reference, and publishes the results as they arrive."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from scanner.checks.columns import add_output_columns
from scanner.checks.duplicates.format import SIGNATURES_SCHEMA
from scanner.checks.reference.store import Reference
from scanner.data.shard import Dataset
from scanner.errors import StorageError
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.base import (
    READ_ERROR_COLUMN,
    VECTOR_FILE_OPTIONS,
    RowStage,
    find_read_error,
)
from scanner.pipeline.stages.sample import Sample, select_sample_rows
from scanner.runs.parts import (
    Part,
    PartTracker,
    RowRange,
    SkipLevel,
    WrittenPart,
    write_part_file,
)
from scanner.runs.run import Run
from scanner.schema import CUSTOM_SCORERS_COLUMN, EMBEDDINGS, SCORED_LABEL_COLUMN, SCORES
from scanner.scorers.columns import SCORED_FEATURES
from scanner.storage.location import Location

if TYPE_CHECKING:
    from scanner.checks.features import RawFeatures
    from scanner.pipeline.worker.model_worker import ModelWorker

MAX_LOGGED_LABEL_LENGTH = 80
MIN_PUBLISH_INTERVAL_SECONDS = 10
MAX_PUBLISH_TIME_FRACTION = 0.02


@dataclass(frozen=True, kw_only=True)
class ScoreStage(RowStage):
    """Scores rows, and writes each part under the same name to every output directory.

    Attributes:
        reference_directory: Holds the reference to score against.
        sample_directory: Holds the parts that a row range's `sample_parts` name.
        scores_directory: Receives the scores.
        embeddings_directory: Receives the embeddings, or is None to discard them.
        signatures_directory: Receives the duplicate signatures, or is None to compute none.
        kept_columns: The output names of the `--keep` columns.
        output_names: See `RunConfig.output_names`.
    """

    runs_custom_scorers = True

    reference_directory: Location
    sample_directory: Location
    scores_directory: Location
    embeddings_directory: Location | None
    signatures_directory: Location | None
    kept_columns: Sequence[str] = ()
    output_names: Mapping[str, str] = field(default_factory=dict)

    def prepare_worker(self, worker: "ModelWorker") -> DenoiserInputSpec | None:
        """Load the reference, with its image denoiser if that runs on every row."""
        evaluator = worker.load_evaluator(self.reference_directory)
        if evaluator.first_pass_input_spec:
            return worker.load_denoiser(self.reference_directory)
        return None

    def read_cached_features(self, worker: "ModelWorker", row_range: RowRange) -> pa.Table:
        """Return the features that the run's fit has already computed."""
        if not (row_range.sample_parts and worker.can_reuse_sample_features):
            return SCORED_FEATURES.empty_table()
        tables = []
        for part in row_range.sample_parts:
            table = (self.sample_directory / part.name).read_table()
            features = table.select(SCORED_FEATURES.names).cast(SCORED_FEATURES)
            if not worker.custom_column_names:
                tables.append(features)
            elif _get_custom_scorers_digest(table) == worker.custom_scorers_digest:
                tables.append(_copy_columns(table, worker.custom_column_names, features))
        if not tables:  # the scorers have changed since the fit
            return SCORED_FEATURES.empty_table()
        row = pc.field("row")
        is_in_range = (row >= row_range.rows[0]) & (row <= row_range.rows[-1])
        is_reusable = is_in_range & pc.field(READ_ERROR_COLUMN).is_null()
        return pa.concat_tables(tables).filter(is_reusable).combine_chunks()

    def process_batch(self, worker: "ModelWorker", features: "RawFeatures") -> pa.Table:
        """Score the rows, in smaller batches if the GPU runs out of memory."""
        score_batch = partial(
            worker.load_evaluator(self.reference_directory).score_batch,
            with_signatures=self.signatures_directory is not None,
        )
        tables = worker.scoring_batch_size.run_with_oom_retry(
            lambda batch_size: [score_batch(batch) for batch in features.split(batch_size)]
        )
        return _copy_columns(features.table, worker.custom_column_names, pa.concat_tables(tables))

    def write_part(
        self, worker: "ModelWorker", row_range: RowRange, table: pa.Table
    ) -> WrittenPart:
        """Write the embeddings and signatures, and then the scores with the kept columns."""
        kept_arrays, kept_read_error = self._read_kept_columns(worker, row_range)
        read_error = find_read_error(table) or kept_read_error
        part = row_range.to_part(has_read_error=read_error is not None)
        file_sizes = {}
        for directory, schema in (
            (self.embeddings_directory, EMBEDDINGS),
            (self.signatures_directory, SIGNATURES_SCHEMA),
        ):
            if directory:
                vectors = table.select(schema.names)
                file_sizes[directory] = write_part_file(
                    directory, part, vectors, **VECTOR_FILE_OPTIONS
                )
        scores = table.select([*add_output_columns(SCORES).names, *worker.custom_column_names])
        scores = scores.rename_columns(
            [self.output_names.get(name, name) for name in scores.column_names]
        )
        for name, array in zip(self.kept_columns, kept_arrays, strict=True):
            scores = scores.append_column(name, array)
        if row_range.shard.columns.label:
            scores = scores.append_column(SCORED_LABEL_COLUMN, table["label"].fill_null(""))
        file_sizes[self.scores_directory] = write_part_file(self.scores_directory, part, scores)
        is_unmatched = pc.and_(table["label_class"].is_null(), pc.not_equal(table["label"], ""))
        labels = table["label"].filter(is_unmatched)
        example = labels[0].as_py()[:MAX_LOGGED_LABEL_LENGTH] if len(labels) else None
        return WrittenPart(part, read_error, file_sizes, len(labels), example)

    def _read_kept_columns(
        self, worker: "ModelWorker", row_range: RowRange
    ) -> tuple[Sequence[pa.ChunkedArray], str | None]:
        if not self.kept_columns:
            return [], None
        if row_range.skip_level is SkipLevel.ROW:
            row_count, data_types = len(row_range.rows), row_range.shard.kept_types
            return [pa.nulls(row_count, data_type) for data_type in data_types], None
        return worker.read_kept_columns(row_range)


def _get_custom_scorers_digest(sample_part: pa.Table) -> str | None:
    has_digest = CUSTOM_SCORERS_COLUMN in sample_part.column_names
    return sample_part[CUSTOM_SCORERS_COLUMN][0].as_py() if has_digest else None


def _copy_columns(source: pa.Table, names: Sequence[str], destination: pa.Table) -> pa.Table:
    for name in names:
        destination = destination.append_column(name, source[name])
    return destination


def score_rows(
    context: PipelineContext, run: Run, dataset: Dataset, reference: Reference
) -> PartTracker:
    """Score the rows that no intact part of the run covers. No worker starts if there are none.

    Args:
        context: The scan's context.
        run: Receives the parts, and the reference if it has none yet.
        dataset: The rows that the run must cover.
        reference: The reference to score against.

    Returns:
        The tracker of all parts. Its `pending_ranges` are the rows that this call scored.

    Raises:
        StoppedError: The workers keep failing, or the lease was lost.
        WorkerError: A worker hit a bug.
    """
    sample_parts = _find_sample_parts(run, dataset)
    row_ranges = [
        RowRange(
            shard=shard,
            key=run.state.config.compute_score_key(shard, reference.fingerprint),
            rows=range(shard.row_count),
            sample_parts=sample_parts.get(shard.name, ()),
        )
        for shard in dataset.shards
        if shard.row_count
    ]
    part_tracker = PartTracker(row_ranges, run.part_directories, run.inventory)
    if not part_tracker.pending_ranges:
        part_tracker.restore_damaged_parts()  # an interrupted scan may have rescored their rows
        return part_tracker

    context.start_workers(dataset, run.state.config.model, part_tracker.pending_row_count)
    context.lease.ensure_held()
    run.attach_reference(reference)
    run.publish_progress(dataset, part_tracker)
    next_publish_time = 0.0

    def publish_if_due() -> None:
        """Make the finished rows visible to queries. Resuming does not depend on it."""
        nonlocal next_publish_time
        if (start_time := time.monotonic()) >= next_publish_time:
            with suppress(StorageError):
                run.publish_progress(dataset, part_tracker)
            interval = (time.monotonic() - start_time) / MAX_PUBLISH_TIME_FRACTION
            next_publish_time = start_time + max(interval, MIN_PUBLISH_INTERVAL_SECONDS)

    stage = ScoreStage(
        reference_directory=run.scoring_reference_directory,
        sample_directory=run.sample_directory,
        scores_directory=run.scores_directory,
        embeddings_directory=run.embeddings_directory,
        signatures_directory=run.signatures_directory,
        kept_columns=run.state.config.kept_column_names,
        output_names=run.state.config.output_names,
    )
    context.run_row_stage(stage, part_tracker, "Scanning", publish_if_due)
    part_tracker.restore_damaged_parts()
    return part_tracker


def _find_sample_parts(run: Run, dataset: Dataset) -> dict[str, list[Part]]:
    """Return, by shard name, the parts in which the run's own fit has stored features."""
    config = run.state.config
    options = config.fit_options
    if not (options and options.sample_rows and run.sample_directory.list_names()):
        return {}
    sample = Sample(
        dataset,
        select_sample_rows(dataset.row_count, options.sample_rows),
        config.model,
        run.sample_directory,
        input_spec=options.denoiser_input_spec,
        inventory=run.inventory,
    )
    return sample.part_tracker.parts_by_shard
