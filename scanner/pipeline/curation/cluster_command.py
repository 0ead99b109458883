"""`shardscan cluster`: adds `cluster_id` and `nearest_similarity` to a finished run."""

import time
from dataclasses import dataclass

from scanner.errors import RefusedError
from scanner.pipeline.curation.cluster_stage import MEMORY_LIMIT, ClusterUpdater
from scanner.pipeline.curation.column_names import validate_added_columns
from scanner.pipeline.curation.embeddings import load_image_whitening
from scanner.pipeline.curation.workers import open_run_with_pool
from scanner.runs.curation.cluster_sql import REDUNDANT_COUNTS_SQL, SIMILARITY_THRESHOLDS
from scanner.runs.database import open_database
from scanner.runs.garbage_collection import delete_directory
from scanner.schema import CLUSTER_COLUMNS
from scanner.storage.location import PathLike
from scanner.utils.logging import log_to_stderr


@dataclass(frozen=True, kw_only=True)
class ClusterSummary:
    """The result of `cluster`. The counts are 0 after `remove`.

    Attributes:
        run: The run's directory or URL.
        rows: The number of rows that have a `cluster_id`.
        clusters: The number of clusters that have a row.
        redundant_rows: By threshold, the rows whose `nearest_similarity` is at least that.
        seconds: The duration of this call.
    """

    run: str
    rows: int
    clusters: int
    redundant_rows: dict[float, int]
    seconds: float


def cluster(
    run: PathLike,
    *,
    clusters: int | None = None,
    remove: bool = False,
    workers: int | None = None,
    quiet: bool = False,
) -> ClusterSummary:
    """Cluster a finished run's stored image embeddings, and compare the rows of each cluster.

    Repeating the call resumes it. Later scans assign their rows to the same centroids, and compare
    all rows again.

    Args:
        run: The run directory, as a path or URL.
        clusters: The number of clusters. Defaults to the square root of the number of images.
        remove: Delete the two columns instead, so that later scans no longer update them.
        workers: The number of worker processes. Defaults to enough to use all cores.
        quiet: Print warnings only.

    Returns:
        The number of clusters, and of the rows that semantic deduplication would drop.

    Raises:
        RefusedError: An argument is invalid, or the run is unfinished, is in use, or has no image
            embeddings.
        StoppedError: The command stopped partway, and can be resumed.
    """
    start_time = time.monotonic()
    if remove and clusters is not None:
        raise RefusedError("--clusters cannot be used with --remove.")
    counts = [0] * (2 + len(SIMILARITY_THRESHOLDS))
    with log_to_stderr(quiet=quiet), open_run_with_pool(run, workers) as (opened_run, pool):
        if remove:
            opened_run.publish_curation(clustering=None, cluster_parts=None)
            delete_directory(opened_run.clustering_directory)
        else:
            load_image_whitening(opened_run)
            validate_added_columns(opened_run.state.config, CLUSTER_COLUMNS.names)
            updater = ClusterUpdater(opened_run, pool)
            updater.update_columns(updater.train_centroids(clusters))
            with open_database(
                opened_run, memory_limit=MEMORY_LIMIT, used_sql=REDUNDANT_COUNTS_SQL
            ) as database:
                counts = [*database.fetch_rows(REDUNDANT_COUNTS_SQL)[0]]
    row_count, cluster_count, *redundant_counts = counts
    return ClusterSummary(
        run=opened_run.directory.url,
        rows=row_count,
        clusters=cluster_count,
        redundant_rows=dict(zip(SIMILARITY_THRESHOLDS, redundant_counts, strict=True)),
        seconds=time.monotonic() - start_time,
    )
