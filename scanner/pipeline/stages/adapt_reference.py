"""Adapts the built-in reference to the rows of a run that is too small to fit its own.

The run's reference stays the built-in one, so the embeddings and norms of all such runs remain
comparable. Only the checks use the adapted copy.
"""

import logging
from contextlib import suppress
from dataclasses import replace

from scanner.checks.reference.config import MIN_FIT_ROWS, FitOptions
from scanner.checks.reference.store import Reference
from scanner.data.shard import Dataset
from scanner.errors import RefusedError, StorageError
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.fit_classes import add_classes
from scanner.pipeline.stages.sample import Sample, select_sample_rows
from scanner.runs.parts import compute_part_key
from scanner.runs.run import Run
from scanner.runs.state import Adaptation

logger = logging.getLogger(__name__)

MAX_SAMPLE_ROWS = 1_000


def adapt_run_reference(
    context: PipelineContext, run: Run, dataset: Dataset, reference: Reference
) -> Reference | None:
    """Load the run's adapted reference, or compute it if it is missing, damaged or outdated.

    Args:
        context: The scan's context.
        run: Receives the adapted reference.
        dataset: The run's rows.
        reference: The run's reference.

    Returns:
        The adapted reference. None unless `reference` is the built-in one, and also for a run that
        reached `MIN_FIT_ROWS` rows without ever being adapted.
    """
    config, is_small = run.state.config, dataset.row_count < MIN_FIT_ROWS
    if not (run.state.reference.is_built_in and (is_small or config.adaptation)):
        return None
    if config.adaptation and _is_current(config.adaptation, dataset):
        with suppress(RefusedError, StorageError):
            adapted = Reference.load(run.adapted_reference_directory)
            if adapted.fingerprint == config.adaptation.fingerprint:
                return adapted
    if not dataset.row_count:
        return None
    if config.adaptation:
        logger.info("Adapting the built-in reference again, and scoring every row with it.")

    context.start_workers(dataset, config.model, dataset.row_count)
    if not run.state.progress.manifest_name:
        run.begin_fit(dataset)
    row_indices = select_sample_rows(dataset.row_count, MAX_SAMPLE_ROWS)
    sample = Sample(
        dataset, row_indices, config.model, run.sample_directory, inventory=run.inventory
    )
    # Scoring verifies a reduced precision under `reference`, so nothing reads these errors.
    rounding_errors_file = context.scratch_directory / f"{sample.key}_rounding.json"
    features = sample.compute_features(context, "Embedding", rounding_errors_file)

    # This imports torch, which `use_driver_cores` configures only if it is already imported.
    from scanner.checks.reference.adaptation import adapt_checks

    with context.executor.use_driver_cores():
        adapted = replace(reference, check_params=adapt_checks(reference.check_params, features))
    adapted = add_classes(context, adapted, features, dataset, config.fit_options or FitOptions())
    context.lease.ensure_held()
    run.attach_adaptation(
        adapted, tuple(map(compute_part_key, dataset.shards)) if is_small else None
    )
    return adapted


def _is_current(adaptation: Adaptation, dataset: Dataset) -> bool:
    """Return whether it is final, or at least half of the rows are in shards that it has seen."""
    if adaptation.shard_keys is None:
        return True
    keys = set(adaptation.shard_keys)
    known_count = sum(
        shard.row_count for shard in dataset.shards if compute_part_key(shard) in keys
    )
    return 2 * known_count >= dataset.row_count
