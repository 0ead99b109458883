"""Warnings about the limits of a scan's reference and results."""

import logging

from scanner.checks.coverage import warn_about_unfitted_checks
from scanner.checks.reference.config import MIN_FIT_ROWS
from scanner.checks.reference.store import Reference
from scanner.data.shard import Dataset
from scanner.models.weights import PINNED_MODELS
from scanner.runs.loading import warn_if_undercalibrated
from scanner.runs.parts import PartTracker
from scanner.runs.state import RunState
from scanner.schema import MODALITIES, Status
from scanner.scorers.heads import has_trained_heads
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

STATUS_HINTS = {
    Status.NOT_FOUND: "If the paths are relative to another directory, pass it as --image-root.",
    Status.OUTSIDE_ROOT: "A path may lead out of the data's directory only into --image-root.",
    Status.URL: "A URL in the data is never fetched: download the images first.",
}


def log_reference_warnings(state: RunState, dataset: Dataset, reference: Reference) -> None:
    """Warn about each score or check that `reference` cannot provide reliably for `dataset`."""
    if state.reference.is_built_in and dataset.row_count < MIN_FIT_ROWS:
        logger.warning(
            f"Under {MIN_FIT_ROWS} rows are too few to fit a reference, so this run adapts the "
            "built-in one to its rows. It flags only clear outliers, and the false-alarm rate is "
            "approximate."
        )
    elif state.reference.is_built_in:
        limitation = (
            "misses defects that a fitted one finds"
            if state.config.adaptation
            else "flags rows for being unlike COCO"
        )
        logger.warning(
            f"This run has outgrown the built-in reference, which {limitation}. Scan into a new "
            "--out, which fits a reference on your own rows."
        )
    for modality in MODALITIES:
        if not any(getattr(shard.columns, modality) for shard in dataset.shards):
            continue
        if modality not in reference.whitenings:
            logger.warning(
                f"The reference's sample had too few different {modality}s, so {modality}_norm and "
                f"{modality}_loglik are NULL. To compute them, use a reference fitted on more."
            )
        if not reference.has_statistical_checks(modality):
            logger.warning(
                f"The reference has too few different {modality}s for statistical checks, so "
                f"{modality}s and pairs are checked by fixed rules alone."
            )
    has_images = any(shard.columns.image for shard in dataset.shards)
    if has_images and not has_trained_heads(state.config.model):
        logger.info(
            f"There are no trained scorers for {state.config.model.name}, so its blur, watermark, "
            "generated and content type columns come from prompts. They are less accurate, and "
            f"set no flag. These models have them: {', '.join(PINNED_MODELS)}."
        )
    has_labels = any(shard.columns.label for shard in dataset.shards)
    if reference.classes and has_labels and not reference.has_label_check:
        logger.warning(
            "Labels are not checked: the reference's sample had too few that match a class, or its "
            "images predict them little better than chance."
        )
    warn_about_unfitted_checks(reference)
    warn_if_undercalibrated(state.settings.false_alarm_rate, reference.calibration_rows)


def warn_about_unmatched_labels(reference: Reference, part_tracker: PartTracker) -> None:
    """Count the labels that match no class, among the rows that `part_tracker` has recorded."""
    if reference.classes and (label_count := part_tracker.unmatched_label_count):
        logger.warning(
            f"{format_count(label_count, 'label')} matched no class, such as "
            f"{part_tracker.unmatched_label!r}, in the "
            f"{format_count(part_tracker.pending_row_count, 'row')} scanned. Such a label is not "
            "checked, and its label_class is NULL."
        )


def log_result_warnings(state: RunState) -> None:
    """Explain the statuses that have a remedy, and the duplicate rules that the scan applied."""
    statistics = state.statistics
    for status, hint in STATUS_HINTS.items():
        if row_count := (statistics.status_counts or {}).get(status):
            logger.warning(f"The status is {status} in {format_count(row_count, 'row')}. {hint}")
    if statistics.has_multiple_captions:
        logger.warning(
            "Most images have several captions, so the rows of one image are grouped, and flagged "
            "as duplicates only if they also repeat a caption."
        )
    elif state.config.detects_duplicates:
        logger.info("Duplicates: one row of each image is kept, and the others are flagged.")
    if statistics.captions_are_labels:
        logger.warning(
            "Most captions are shared by different images, as labels are, so a caption is flagged "
            "as boilerplate only if its CLIP scores show that it does not describe its images."
        )
