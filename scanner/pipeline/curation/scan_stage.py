"""Brings the columns of `score` and `cluster` up to date at the end of a scan."""

from scanner.data.shard import Dataset
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.curation.cluster_stage import ClusterUpdater
from scanner.pipeline.curation.score_stage import update_scores
from scanner.pipeline.curation.workers import ScanPool
from scanner.runs.manifest import Manifest
from scanner.runs.parts import PartTracker
from scanner.runs.run import Run


def update_added_columns(
    context: PipelineContext, run: Run, dataset: Dataset, part_tracker: PartTracker
) -> None:
    """Score the new rows, and cluster all rows again if any has changed.

    Args:
        context: The scan's context. No worker starts if the columns are current.
        run: The run, whose duplicate search has finished.
        dataset: The run's shards.
        part_tracker: The result of `score_rows`.

    Raises:
        DamagedRunError: The file of a head is missing or altered.
        StoppedError: A task keeps failing, or the lease was lost.
    """
    curation, pool = run.state.curation, ScanPool(context, dataset)
    if not curation.column_sets:
        return
    context.lease.ensure_held()
    is_published = Manifest.build(dataset, part_tracker).name == run.state.progress.manifest_name
    if not is_published or run.find_manifest() is None:
        run.begin_deduplication(dataset, part_tracker)
    if curation.scores:
        update_scores(run, pool, curation.scores)
    if curation.clustering:
        updater = ClusterUpdater(run, pool)
        updater.update_columns(updater.refresh_centroids(curation.clustering))
