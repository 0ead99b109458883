"""Runs the image denoiser on selected rows, for `--sd-rows` and `--pictures`."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import pyarrow as pa

from scanner.data.shard import Dataset
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.base import RowStage, find_read_error
from scanner.runs.parts import (
    PartTracker,
    RowRange,
    WrittenPart,
    compute_part_key,
    format_picture_name,
    write_part_file,
)
from scanner.runs.run import Run
from scanner.schema import RECONSTRUCTIONS
from scanner.storage.location import Location
from scanner.utils.text import format_count

if TYPE_CHECKING:
    from scanner.checks.features import RawFeatures
    from scanner.pipeline.worker.model_worker import ModelWorker

logger = logging.getLogger(__name__)

RELATIVE_ROW_COST = 100  # one reconstructed row costs as much as this many scored rows
COMPARISON_NAME_PATTERN = re.compile(r"[0-9A-F]{1,16}\.png")


class _SelectedRow(NamedTuple):
    shard_name: str
    row: int
    image_digest: int


@dataclass(frozen=True, kw_only=True)
class ReconstructionStage(RowStage):
    """Reconstructs images with the reference's denoiser.

    Attributes:
        reference_directory: Holds a reference with an image denoiser.
        part_directory: Receives the parts, which hold the reconstruction errors.
        comparison_directory: If set, it receives an image of each reconstruction beside its
            original, and the errors are NULL.
    """

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    reference_directory: Location
    part_directory: Location
    comparison_directory: Location | None = None

    def prepare_worker(self, worker: "ModelWorker") -> DenoiserInputSpec:
        """Load the reference and its image denoiser."""
        return worker.load_denoiser(self.reference_directory)

    def process_batch(self, worker: "ModelWorker", features: "RawFeatures") -> pa.Table:
        """Compute the reconstruction errors, or write the comparison images."""
        evaluator = worker.load_evaluator(self.reference_directory)
        return evaluator.reconstruct_batch(features.to_table(), self.comparison_directory)

    def write_part(
        self, worker: "ModelWorker", row_range: RowRange, table: pa.Table
    ) -> WrittenPart:
        """Write the part to `part_directory`."""
        read_error = find_read_error(table)
        part = row_range.to_part(has_read_error=read_error is not None)
        size = write_part_file(self.part_directory, part, table.select(RECONSTRUCTIONS.names))
        return WrittenPart(part, read_error, {self.part_directory: size})


def reconstruct_rows(
    context: PipelineContext, run: Run, dataset: Dataset, part_tracker: PartTracker
) -> dict[str, str]:
    """Update the run's Stable Diffusion errors and comparison images, if it has either.

    Args:
        context: The scan's context.
        run: The run, whose scores select the rows.
        dataset: The source of the rows.
        part_tracker: The result of `score_rows`.

    Returns:
        The read error of each shard that this stage could not read, by shard name.

    Raises:
        StoppedError: The workers keep failing, or the lease was lost.
        WorkerError: A worker hit a bug.
    """
    state = run.state
    uses_stable_diffusion = state.config.latent == "stable-diffusion"
    # An earlier scan's images must be deleted even if this scan requests none.
    is_enabled = (
        uses_stable_diffusion or state.settings.picture_count or state.progress.reconstruction_key
    )
    if not is_enabled or run.is_reconstructed(dataset, part_tracker):
        return {}

    context.lease.ensure_held()
    run.begin_reconstruction(dataset, part_tracker)
    file_names: list[str] = []
    read_errors: dict[str, str] = {}
    if uses_stable_diffusion:
        error_parts = _compute_errors(context, run, dataset)
        file_names, read_errors = error_parts.list_file_names(), error_parts.read_errors
    run.record_reconstruction_files(file_names)
    read_errors |= _render_comparisons(context, run, dataset)
    run.finish_reconstruction(is_complete=not read_errors)
    return read_errors


def _compute_errors(context: PipelineContext, run: Run, dataset: Dataset) -> PartTracker:
    """Reconstruct the `--sd-rows` rows that have the highest `ood_score`."""
    condition = "status = 'ok' AND image_digest IS NOT NULL"
    rows = _select_top_rows(run, "ood_score", condition, run.state.settings.sd_row_limit)
    stage = ReconstructionStage(
        reference_directory=run.reference_directory, part_directory=run.reconstructions_directory
    )
    return _run_stage(context, run, dataset, stage, rows, "Reconstructing")


def _render_comparisons(context: PipelineContext, run: Run, dataset: Dataset) -> dict[str, str]:
    """Keep one image for each of the `--pictures` largest errors. Return the read errors."""
    column, directory = run.state.config.error_column, run.pictures_directory
    rows = _select_top_rows(run, column, f"{column} IS NOT NULL", run.state.settings.picture_count)
    stored_names = set(filter(COMPARISON_NAME_PATTERN.fullmatch, directory.list_names()))
    pending_rows = [
        row for row in rows if format_picture_name(row.image_digest) not in stored_names
    ]
    stage = ReconstructionStage(
        reference_directory=run.reference_directory,
        part_directory=context.scratch_directory,
        comparison_directory=directory,
    )
    part_tracker = _run_stage(context, run, dataset, stage, pending_rows, "Rendering")
    context.lease.ensure_held()
    directory.remove_files(stored_names - {format_picture_name(row.image_digest) for row in rows})
    directory.remove_if_empty()
    if rows:
        image_count = format_count(len(directory.list_names()), "image")
        logger.info("Rendered %s in %s.", image_count, directory)
    return part_tracker.read_errors


def _select_top_rows(
    run: Run, column: str, condition: str, limit: int | None
) -> list[_SelectedRow]:
    from scanner.runs.database import open_database

    sql = f"""SELECT shard, "row", image_digest FROM scores WHERE {condition}
              ORDER BY {column} DESC, shard, "row" LIMIT $row_limit"""
    with open_database(run) as database:
        return [_SelectedRow(*values) for values in database.fetch_rows(sql, row_limit=limit)]


def _run_stage(
    context: PipelineContext,
    run: Run,
    dataset: Dataset,
    stage: ReconstructionStage,
    selected_rows: list[_SelectedRow],
    label: str,
) -> PartTracker:
    rows_by_shard = defaultdict(list)
    for shard_name, row, _ in sorted(selected_rows):
        rows_by_shard[shard_name].append(row)
    fingerprint = run.state.reference.fingerprint
    row_ranges = [
        RowRange(shard=shard, key=compute_part_key(shard, fingerprint, rows), rows=rows)
        for shard in dataset.shards
        if (rows := rows_by_shard.get(shard.name))
    ]
    inventory = None if stage.comparison_directory else run.inventory
    part_tracker = PartTracker(row_ranges, [stage.part_directory], inventory)
    if part_tracker.pending_ranges:
        equivalent_row_count = RELATIVE_ROW_COST * part_tracker.pending_row_count
        context.start_workers(dataset, run.state.config.model, equivalent_row_count)
        context.run_row_stage(stage, part_tracker, label)
    part_tracker.restore_damaged_parts()
    return part_tracker
