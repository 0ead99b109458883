"""The driver side of `cluster`: plans the tasks of `cluster_tasks`, and publishes the columns.

Shape suffixes: S segments, C clusters, B buckets.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.errors import RefusedError
from scanner.pipeline.curation import cluster_tasks, embeddings
from scanner.pipeline.curation.cluster_tasks import ClusterStage, ClusterTask
from scanner.pipeline.curation.embeddings import EmbeddingReader
from scanner.pipeline.curation.workers import WorkerPool
from scanner.runs.curation.files import read_named_by_content, write_named_by_content
from scanner.runs.curation.state import Clustering, ColumnParts
from scanner.runs.garbage_collection import delete_directory
from scanner.runs.loading import require_embeddings
from scanner.runs.manifest import list_parts
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads, pack_items
from scanner.utils.hashing import compute_digest
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_CLUSTER_COUNT = 50_000
# The comparison takes time in proportion to the rows times this mean.
MAX_MEAN_CLUSTER_ROWS = 100_000
SAMPLE_ROWS_PER_CLUSTER, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 64, 20_000, 300_000
# A scan trains new centroids when the rows have grown by this factor, unless `--clusters` is set.
RETRAINING_GROWTH_FACTOR = 4
MEMORY_LIMIT = "1GB"
_FLAGGED_POSITIONS_SQL = """
SELECT shard_start + "row" AS position
FROM (SELECT shard, "row" FROM audit WHERE flagged) JOIN shard_starts USING (shard)
ORDER BY position"""


class ClusterUpdater:
    """Computes the cluster columns of the run's published manifest. An interrupted update resumes.

    Its methods raise StoppedError if a task keeps failing, or if the lease was lost.
    """

    def __init__(self, run: Run, pool: WorkerPool) -> None:
        self._run, self._pool = run, pool
        self._manifest = run.read_manifest()
        self._manifest_name = str(run.state.progress.manifest_name)
        self._parts = list_parts(self._manifest)
        self._segments = embeddings.pack_parts(self._parts)
        self._row_count = sum(map(len, self._segments))

    def train_centroids(self, requested_count: int | None) -> Clustering:
        """Run k-means on a sample, unless the run has the centroids of these rows and this count.

        Raises:
            RefusedError: `requested_count` does not suit the number of images.
        """
        stored = self._run.state.curation.clustering
        if (
            stored
            and (stored.manifest_name, stored.requested_count)
            == (self._manifest_name, requested_count)
            and self._has_centroids(stored)
        ):
            return stored
        _validate_cluster_count(requested_count, self._image_count)
        return self._train(requested_count)

    def refresh_centroids(self, clustering: Clustering) -> Clustering:
        """Return `clustering`, or new centroids if it is damaged or the run has outgrown it."""
        max_row_count = RETRAINING_GROWTH_FACTOR * clustering.row_count
        if not self._has_centroids(clustering):
            cause = f"{self._run.heads_directory / clustering.file_name} is missing or truncated"
        elif clustering.requested_count is None and self._row_count > max_row_count:
            if self._image_count <= max_row_count:
                return clustering
            cause = (
                f"The run has over {RETRAINING_GROWTH_FACTOR} times the rows that were clustered"
            )
        else:
            return clustering
        logger.warning(f"{cause}. Training new centroids, which changes every cluster_id.")
        return self._train(clustering.requested_count)

    def update_columns(self, clustering: Clustering) -> None:
        """Assign and compare every row, unless the columns are current, and publish them."""
        run = self._run
        output_parts = ColumnParts(
            key=self._compute_key(clustering), manifest_name=self._manifest_name
        )
        if missing_names := embeddings.find_missing_parts(
            run, self._parts, output_parts.get_file_name
        ):
            stage = self._create_stage(output_parts.key)
            counts_SB = self._assign_rows(stage, run.heads_directory / clustering.file_name)
            comparisons = [
                cluster_tasks.ComparisonTask(index, spans)
                for index, spans in enumerate(_compute_spans(counts_SB))
            ]
            self._run_unfinished(stage, comparisons, "similarities", "Comparing rows")
            outputs = [
                cluster_tasks.OutputTask(segment, spans, run.columns_directory, output_parts)
                for segment, spans in zip(self._segments, _compute_spans(counts_SB.T), strict=True)
                if any(entry.part.name in missing_names for entry in segment.parts)
            ]
            record_sizes = partial(embeddings.record_file_sizes, run)
            self._pool.run_tasks(stage, outputs, "Writing clusters", self._row_count, record_sizes)
        self._pool.lease.ensure_held()
        run.publish_curation(clustering=clustering, cluster_parts=output_parts)
        delete_directory(run.clustering_directory)

    @cached_property
    def _image_count(self) -> int:
        from scanner.runs.database import open_database  # a scan with nothing to do needs no DuckDB

        with open_database(self._run, used_sql="") as database:
            return int(database.fetch_value("SELECT count(image_norm) FROM scores"))

    @cached_property
    def _reader(self) -> EmbeddingReader:
        inverse = embeddings.load_image_whitening(self._run).rotated_inverse
        return EmbeddingReader(require_embeddings(self._run), inverse)

    def _has_centroids(self, clustering: Clustering) -> bool:
        return read_named_by_content(self._run.heads_directory / clustering.file_name) is not None

    def _create_stage(self, key: str) -> ClusterStage:
        directory = self._run.clustering_directory
        return ClusterStage(reader=self._reader, work_directory=directory, key=key)

    def _compute_key(self, clustering: Clustering) -> str:
        """Return a digest of the centroids, the rows, and all that decides which are flagged."""
        run, state = self._run, self._run.state
        # A scan replaces a part that has a read error under the same name.
        retried_names = [entry.part.name for entry in self._parts if entry.part.has_read_error]
        return compute_digest(
            clustering.file_name,
            self._manifest_name,
            [(run.scores_directory / name).get_version().size for name in retried_names],
            asdict(state.settings.thresholds),
            state.progress.dataset_tables_version,
            state.progress.reconstruction_files,
            state.curation.review_name,
        )

    def _train(self, requested_count: int | None) -> Clustering:
        image_count = self._image_count
        if not image_count:
            raise RefusedError(f"{self._run.directory} has no usable image to cluster.")
        cluster_count = requested_count or min(round(math.sqrt(image_count)), MAX_CLUSTER_COUNT)
        logger.info(
            f"Dividing {format_count(image_count, 'image')} into "
            f"{format_count(cluster_count, 'cluster')}."
        )
        stage = self._create_stage(compute_digest(self._manifest_name, cluster_count))
        sample_size = cluster_count * SAMPLE_ROWS_PER_CLUSTER
        fraction = min(max(sample_size, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS) / image_count
        samples = [cluster_tasks.SampleTask(segment, fraction) for segment in self._segments]
        self._run_unfinished(stage, samples, "sample", "Sampling embeddings")
        training = cluster_tasks.TrainingTask(len(samples), cluster_count, self._row_count)
        self._run_unfinished(stage, [training], "quantizer", "Training centroids")
        content = stage.get_file("quantizer").read_bytes()
        return Clustering(
            file_name=write_named_by_content(self._run.heads_directory, content, "safetensors"),
            requested_count=requested_count,
            manifest_name=self._manifest_name,
            row_count=image_count,
        )

    def _assign_rows(self, stage: ClusterStage, quantizer_file: Location) -> NDArray[np.int64]:
        """Write the segments, and return the number of records in each of them and each bucket."""
        positions = self._find_flagged_positions()
        offsets = np.cumsum([0, *map(len, self._segments)])
        flagged_positions = np.split(positions, positions.searchsorted(offsets[1:-1]))
        tasks = [
            cluster_tasks.AssignmentTask(
                segment, quantizer_file, flagged_positions[segment.index] - offsets[segment.index]
            )
            for segment in self._segments
        ]
        self._run_unfinished(stage, tasks, "counts", "Assigning clusters")
        files = [stage.get_file("counts", segment.index) for segment in self._segments]
        contents = map_in_threads(Location.read_bytes, files)
        counts_SC = np.stack([np.frombuffer(data, cluster_tasks.COUNT_DTYPE) for data in contents])
        buckets = pack_items(counts_SC.sum(0).tolist(), int, embeddings.TASK_ROWS)
        bucket_starts = np.cumsum([0, *map(len, buckets)])[:-1]
        return np.add.reduceat(counts_SC, bucket_starts, axis=1, dtype=np.int64)

    def _find_flagged_positions(self) -> NDArray[np.int64]:
        """Return the ascending indices of the flagged rows among all rows of the run."""
        from scanner.runs.database import open_database

        row_counts = self._manifest["scored_rows"].to_numpy()
        starts = {"shard": self._manifest["shard"], "shard_start": row_counts.cumsum() - row_counts}
        with open_database(self._run, memory_limit=MEMORY_LIMIT, used_sql="") as database:
            database.register_table("shard_starts", pa.table(starts))
            return np.asarray(database.fetch_table(_FLAGGED_POSITIONS_SQL)["position"].to_numpy())

    def _run_unfinished(
        self, stage: ClusterStage, tasks: Sequence[ClusterTask], output_kind: str, label: str
    ) -> None:
        stored_names = set(stage.work_directory.list_names())
        pending_tasks = [
            task
            for index, task in enumerate(tasks)
            if stage.get_file(output_kind, index).name not in stored_names
        ]
        self._pool.run_tasks(stage, pending_tasks, label, sum(map(len, tasks)))


def _compute_spans(counts: NDArray[np.int64]) -> Iterable[list[tuple[int, int]]]:
    """Yield the start and stop of each column's items in each row, which stores them in order."""
    offsets = np.pad(counts.cumsum(1), [(0, 0), (1, 0)]).T.tolist()
    return ([*zip(starts, stops, strict=True)] for starts, stops in pairwise(offsets))


def _validate_cluster_count(requested_count: int | None, image_count: int) -> None:
    min_count = max(math.ceil(image_count / MAX_MEAN_CLUSTER_ROWS), 1)
    max_count = min(image_count, MAX_CLUSTER_COUNT)
    if (
        image_count
        and requested_count is not None
        and not min_count <= requested_count <= max_count
    ):
        raise RefusedError(
            f"--clusters must be from {min_count:,} to {max_count:,} for "
            f"{format_count(image_count, 'image')}, not {requested_count:,}."
        )
