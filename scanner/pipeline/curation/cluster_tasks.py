"""The worker side of `cluster`: k-means, and the similarities of SemDeDup (arXiv 2303.09540).

The rows are shuffled through files, so that no process holds more than one task's embeddings. A
*segment* is the rows of one `PartsTask`, and a *bucket* a range of clusters.

Shape suffixes: N rows of a segment, M those that have an embedding, R its records, D dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from scanner.checks.duplicates.format import Float32Array, Indices
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.pipeline.curation.embeddings import EmbeddingReader, PartsTask, write_column_file
from scanner.runs.curation.state import ColumnParts
from scanner.runs.manifest import ShardPart
from scanner.schema import CLUSTER_COLUMNS, SCORE_DECIMALS
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads

if TYPE_CHECKING:
    from scanner.checks.duplicates.neighbors import NeighborSearcher

KMEANS_ITERATIONS = 20
CLUSTERS_PER_PARTITION = 512
ASSIGNMENT_BATCH_ROWS = 4_096
COMPARISON_BATCH_ROWS = 256
ABSENT = -1
# For each row of a segment: its cluster, and its index among the segment's records. A row without
# an embedding has neither, and one that repeats an earlier row's embedding has no record.
ROW_DTYPE = np.dtype([("cluster", "<i4"), ("record", "<i4")])
COUNT_DTYPE, SIMILARITY_DTYPE = np.dtype("<i4"), np.dtype("<f4")

type FileSizes = dict[str, int]


class ClusterTask(Protocol):
    """A task of `ClusterStage`, whose length is a row count."""

    def __len__(self) -> int: ...

    def run(self, stage: "ClusterStage", searcher: "NeighborSearcher") -> FileSizes | None:
        """Write the task's files. Return the sizes of those in the run's `columns/`."""


@dataclass(frozen=True, kw_only=True)
class ClusterStage:
    """Runs any `ClusterTask`.

    Attributes:
        work_directory: Has the intermediate files, each of which marks its task as finished.
        key: A digest of the inputs of those files, which prefixes their names.
    """

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    reader: EmbeddingReader
    work_directory: Location
    key: str

    def get_file(self, kind: str, index: int = 0) -> Location:
        """Return an intermediate file."""
        return self.work_directory / f"{self.key}_{index}.{kind}"

    @property
    def record_dtype(self) -> np.dtype[np.void]:
        """A whitened embedding, with what ranks it in its cluster."""
        vector_field = ("vector", "<f2", len(self.reader.inverse.scale_D))
        return np.dtype([("cluster", "<i4"), ("flagged", "<i4"), ("cosine", "<f4"), vector_field])

    def run_task(self, task: ClusterTask, context: WorkerContext) -> FileSizes:
        """Run `task` on the worker's threads."""
        from scanner.checks.duplicates.neighbors import NeighborSearcher  # imports faiss

        searcher = NeighborSearcher(
            use_gpu=context.use_gpu,
            thread_count=context.thread_count,
            kmeans_iterations=KMEANS_ITERATIONS,
        )
        with threadpool_limits(1, "blas"):
            return task.run(self, searcher) or {}


@dataclass(frozen=True, eq=False)
class _SegmentTask:
    segment: PartsTask

    def __len__(self) -> int:
        return len(self.segment)


@dataclass(frozen=True, eq=False)
class SampleTask(_SegmentTask):
    """Writes a random `fraction` of a segment's embeddings as its file `sample`."""

    fraction: float

    def run(self, stage: ClusterStage, searcher: "NeighborSearcher") -> None:
        """See `ClusterTask`."""

        def sample_part(entry: ShardPart) -> bytes:
            whitened_MD, _ = stage.reader.read_part(entry.part.name)
            rng = np.random.default_rng([entry.part.start, *entry.shard.encode(errors="replace")])
            return whitened_MD[rng.random(len(whitened_MD)) < self.fraction].tobytes()

        samples = stage.reader.map_parts(sample_part, self.segment, searcher.thread_count)
        stage.get_file("sample", self.segment.index).write_bytes(b"".join(samples))


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """Writes the file `quantizer`, whose cells are at most `cluster_count` clusters."""

    segment_count: int
    cluster_count: int
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def run(self, stage: ClusterStage, searcher: "NeighborSearcher") -> None:
        """See `ClusterTask`."""
        from scanner.checks.duplicates.quantizer import Quantizer, drop_repeated_rows

        def allocate_clusters(counts_P: Indices) -> NDArray[Any]:
            fractions_P = counts_P.cumsum() / counts_P.sum()
            stops_P = (fractions_P * (self.cluster_count - len(counts_P))).round()
            return np.asarray(1 + np.diff(stops_P, prepend=0))

        files = [stage.get_file("sample", index) for index in range(self.segment_count)]
        inverse = stage.reader.inverse
        whitened = np.frombuffer(b"".join(map_in_threads(Location.read_bytes, files)), np.float16)
        whitened = drop_repeated_rows(whitened.reshape(-1, len(inverse.scale_D)))
        partition_count = -(-self.cluster_count // CLUSTERS_PER_PARTITION)
        quantizer = Quantizer.fit(
            searcher, inverse.to_unit_vectors(whitened), partition_count, allocate_clusters
        )
        stage.get_file("quantizer").write_bytes(quantizer.to_bytes())


@dataclass(frozen=True, eq=False)
class AssignmentTask(_SegmentTask):
    """Writes a segment's `records` in cluster order, its `rows`, and its `counts` per cluster.

    Attributes:
        flagged_indices: The flagged rows, as indices into the segment.
    """

    quantizer_file: Location
    flagged_indices: Indices

    def run(self, stage: ClusterStage, searcher: "NeighborSearcher") -> None:
        """See `ClusterTask`."""
        from scanner.checks.duplicates.quantizer import Quantizer

        quantizer = Quantizer.from_bytes(self.quantizer_file.read_bytes())
        records_M, is_present_N = self._read_records(stage, searcher.thread_count)

        def assign_batch(start: int) -> None:
            batch = records_M[start : start + ASSIGNMENT_BATCH_ROWS]
            vectors_BD = stage.reader.inverse.to_unit_vectors(batch["vector"])
            batch["cluster"] = quantizer.assign(searcher, vectors_BD, 1).cells_NR[:, 0]
            centroids_BD = quantizer.cell_centroids_CD[batch["cluster"]]
            batch["cosine"] = np.vecdot(vectors_BD, centroids_BD)

        searcher.map_items(assign_batch, [*range(0, len(records_M), ASSIGNMENT_BATCH_ROWS)])
        order_M = np.lexsort([records_M[field] for field in ("flagged", "cosine", "cluster")])
        # Copies of a placeholder would make a cluster arbitrarily large, so only one is compared.
        is_repeated_M = np.zeros(len(order_M), bool)
        (ties,) = (np.diff(records_M["cosine"][order_M]) == 0).nonzero()
        bits_MD = records_M["vector"].view(np.uint16)
        is_repeated_M[ties + 1] = (bits_MD[order_M[ties]] == bits_MD[order_M[ties + 1]]).all(1)
        order_R = order_M[~is_repeated_M]

        rows_N, row_indices_M = np.full(len(self), ABSENT, ROW_DTYPE), is_present_N.nonzero()[0]
        rows_N["cluster"][row_indices_M] = records_M["cluster"]
        rows_N["record"][row_indices_M[order_R]] = np.arange(len(order_R))
        cluster_count = len(quantizer.cell_centroids_CD)
        counts_C = np.bincount(records_M["cluster"][order_R], minlength=cluster_count)
        outputs = {
            "records": records_M.take(order_R),
            "rows": rows_N,
            "counts": counts_C.astype(COUNT_DTYPE),  # last, as it marks the task as finished
        }
        for kind, array in outputs.items():
            stage.get_file(kind, self.segment.index).write_bytes(array.tobytes())

    def _read_records(
        self, stage: ClusterStage, thread_count: int
    ) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
        parts = stage.reader.map_parts(
            lambda entry: stage.reader.read_part(entry.part.name), self.segment, thread_count
        )
        is_present_N = np.concatenate([is_present for _, is_present in parts])
        records_M = np.zeros(is_present_N.sum(), stage.record_dtype)
        np.concatenate([whitened for whitened, _ in parts], out=records_M["vector"])
        records_M["flagged"] = np.isin(is_present_N.nonzero()[0], self.flagged_indices)
        return records_M, is_present_N


@dataclass(frozen=True, eq=False)
class ComparisonTask:
    """Writes a bucket's `similarities`: one for each of its records, in segment order.

    Attributes:
        record_spans: The start and stop of the bucket in each segment's records.
    """

    index: int
    record_spans: Sequence[tuple[int, int]]

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.record_spans)

    def run(self, stage: ClusterStage, searcher: "NeighborSearcher") -> None:
        """See `ClusterTask`."""
        records_R = _read_spans(stage, "records", self.record_spans, stage.record_dtype)
        # Unflagged rows come first, so that a row never gives way to one that an export drops.
        order_R = np.lexsort([records_R[field] for field in ("cosine", "flagged", "cluster")])
        similarities_R = np.zeros(len(records_R), SIMILARITY_DTYPE)

        def compare_cluster(indices: Indices) -> None:
            vectors = stage.reader.inverse.to_unit_vectors(records_R["vector"][indices])
            similarities_R[indices] = compute_nearest_similarities(searcher, vectors)

        starts = np.diff(records_R["cluster"][order_R]).nonzero()[0] + 1
        clusters = sorted(np.split(order_R, starts), key=len, reverse=True)
        searcher.map_items(compare_cluster, clusters)
        stage.get_file("similarities", self.index).write_bytes(similarities_R.tobytes())


@dataclass(frozen=True, eq=False)
class OutputTask(_SegmentTask):
    """Writes the columns of a segment's parts.

    Attributes:
        similarity_spans: The start and stop of the segment in each bucket's similarities.
    """

    similarity_spans: Sequence[tuple[int, int]]
    output_directory: Location
    output_parts: ColumnParts

    def run(self, stage: ClusterStage, searcher: "NeighborSearcher") -> FileSizes:
        """See `ClusterTask`."""
        rows_N = np.frombuffer(stage.get_file("rows", self.segment.index).read_bytes(), ROW_DTYPE)
        similarities_R = _read_spans(stage, "similarities", self.similarity_spans, SIMILARITY_DTYPE)
        # ABSENT selects the appended value, which is that of a repeated embedding.
        similarities_N = np.append(similarities_R.astype(np.float64), 1)[rows_N["record"]]
        columns = [
            pa.array(values_N, mask=rows_N["cluster"] == ABSENT)
            for values_N in (rows_N["cluster"].copy(), similarities_N.round(SCORE_DECIMALS))
        ]
        parts = self.segment.parts
        offsets = np.cumsum([0, *(entry.part.row_count for entry in parts)]).tolist()
        spans = dict(zip(parts, pairwise(offsets), strict=True))

        def write_part(entry: ShardPart) -> tuple[str, int]:
            file = self.output_directory / self.output_parts.get_file_name(entry.part.name)
            part_columns = [column[slice(*spans[entry])] for column in columns]
            return file.name, write_column_file(file, entry, CLUSTER_COLUMNS, part_columns)

        return dict(map_in_threads(write_part, parts))


def compute_nearest_similarities(
    searcher: "NeighborSearcher", vectors_ND: Float32Array
) -> Float32Array:
    """Return each unit vector's highest cosine to an earlier one, clipped to [0, 1]."""
    similarities_N = np.zeros(len(vectors_ND), np.float32)
    for start in range(0, len(vectors_ND), COMPARISON_BATCH_ROWS):
        batch_BD = vectors_ND[start : start + COMPARISON_BATCH_ROWS]
        cosines_B = np.tril(batch_BD @ batch_BD.T, -1).max(1)
        if start:
            earlier_cosines_B1, _ = searcher.find_neighbors(batch_BD, vectors_ND[:start], 1)
            cosines_B = np.maximum(cosines_B, earlier_cosines_B1[:, 0])
        similarities_N[start : start + COMPARISON_BATCH_ROWS] = cosines_B
    return similarities_N.clip(0, 1)


def _read_spans(
    stage: ClusterStage, kind: str, spans: Sequence[tuple[int, int]], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Concatenate the items from each start to each stop, of the file with that span's index."""

    def read_span(index: int) -> bytes:
        start, stop = (offset * dtype.itemsize for offset in spans[index])
        return stage.get_file(kind, index).read_ranges([(start, stop)])[0] if start < stop else b""

    return np.frombuffer(b"".join(map_in_threads(read_span, range(len(spans)))), dtype)
