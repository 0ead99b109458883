"""Two levels of k-means: *partitions* of the vectors, each divided into *cells*.

A partition is the unit of work and a cell the unit of search. Both have a constant expected size,
so the cost of a row does not grow with the row count.

Shape suffixes: N vectors, D dimensions, P partitions, C cells, R cells that a vector probes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Float32Array, Indices, Vectors, to_unit_vectors
from scanner.checks.duplicates.layout import PROBE_COUNT
from scanner.checks.duplicates.neighbors import NO_LIST, ListNeighbors, NeighborSearcher
from scanner.checks.duplicates.ranking import select_top_per_group

CELL_ROWS = 256
MAX_CELL_COUNT = 1 << 20
SAMPLE_ROWS_PER_CELL = 16
MIN_SAMPLE_ROWS = 20_000
PARTITION_PROBE_COUNT = 4
# A candidate's cosine distance is at most this fraction of the query's distance to its centroid.
# That distance shrinks as the data gets denser, which keeps the candidates per row constant.
RADIUS_FRACTION = 0.65
# The lowest radius, by the row count. A small set's few centroids say little about its density.
MIN_RADIUS_ROW_COUNTS, MIN_RADII = (300, 1_000, 100_000), (1, 0.5, 0.1)


class Assignment(NamedTuple):
    """Where each vector is stored and searched.

    Attributes:
        cells_NR: Its nearest cells, padded with NO_LIST. It is stored in the first.
        min_cosines_N: The lowest cosine at which a neighbor is a candidate duplicate.
    """

    cells_NR: NDArray[np.int32]
    min_cosines_N: Float32Array


def count_sample_rows(row_count: int) -> int:
    """Return the size of the sample that `Quantizer.train` needs for `row_count` rows."""
    return max(_count_cells(row_count) * SAMPLE_ROWS_PER_CELL, MIN_SAMPLE_ROWS)


@dataclass(frozen=True)
class Quantizer:
    """The centroids.

    Attributes:
        partition_centroids_PD: There may be fewer than were requested.
        cell_centroids_CD: Ordered by partition. Each partition has at least one.
        cell_partitions_C: The partition of each cell.
        min_radius: A scalar.
    """

    partition_centroids_PD: Float32Array
    cell_centroids_CD: Float32Array
    cell_partitions_C: NDArray[np.int32]
    min_radius: Float32Array

    @classmethod
    def train(
        cls, searcher: NeighborSearcher, sample_ND: Vectors, row_count: int, partition_count: int
    ) -> Self:
        """Cluster a sample of `row_count` vectors into at most `partition_count` partitions."""
        cell_fraction = _count_cells(row_count) / max(len(sample_ND), 1)
        # Copies of a placeholder become one image in the index, so they need no cells.
        vectors_ND = to_unit_vectors(drop_repeated_rows(sample_ND))
        if not len(vectors_ND):
            vectors_ND = np.eye(1, sample_ND.shape[1], dtype=np.float32)
        min_radius = np.interp(np.log1p(row_count), np.log(MIN_RADIUS_ROW_COUNTS), MIN_RADII)
        return cls.fit(
            searcher,
            vectors_ND,
            partition_count,
            lambda counts_P: np.ceil(counts_P * cell_fraction),
            float(min_radius),
        )

    @classmethod
    def fit(
        cls,
        searcher: NeighborSearcher,
        vectors_ND: Float32Array,
        partition_count: int,
        allocate_cells: Callable[[Indices], NDArray[Any]],
        min_radius: float = 0,
    ) -> Self:
        """Cluster unit vectors of any length.

        Args:
            searcher: Runs k-means.
            vectors_ND: At least one vector.
            partition_count: The maximum number of partitions.
            allocate_cells: Maps the partitions' vector counts to their cell counts.
            min_radius: The value of that attribute.
        """
        centroids_PD = searcher.train_centroids(vectors_ND, partition_count)
        partitions_N = searcher.find_neighbors(vectors_ND, centroids_PD, 1)[1][:, 0]
        used_partitions, counts = np.unique(partitions_N, return_counts=True)
        members = np.split(partitions_N.argsort(stable=True), counts.cumsum()[:-1])
        cells = searcher.map_items(
            lambda item: searcher.train_centroids(vectors_ND[item[0]], int(item[1])),
            [*zip(members, allocate_cells(counts), strict=True)],
        )
        return cls(
            centroids_PD[used_partitions],
            np.concatenate(cells),
            np.arange(len(cells), dtype=np.int32).repeat([*map(len, cells)]),
            np.array(min_radius, np.float32),
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Invert `to_bytes`."""
        return cls(**safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        """Return the content of a safetensors file."""
        return safetensors.numpy.save(vars(self))

    def assign(
        self, searcher: NeighborSearcher, vectors_ND: Float32Array, count: int = PROBE_COUNT
    ) -> Assignment:
        """Find the `count` nearest cells of unit vectors, within their nearest partitions."""
        _, partitions = searcher.find_neighbors(
            vectors_ND, self.partition_centroids_PD, PARTITION_PROBE_COUNT
        )
        cosines = np.full((partitions.size, count), -np.inf, np.float32)
        cells = np.full((partitions.size, count), NO_LIST, np.int32)

        def store_neighbors(neighbors: ListNeighbors) -> None:
            probe_indices, cosines_QK, cells_QK = neighbors
            cosines[probe_indices, : cells_QK.shape[1]] = cosines_QK
            cells[probe_indices, : cells_QK.shape[1]] = cells_QK

        searcher.search_lists(
            vectors_ND,
            partitions,
            self.cell_centroids_CD,
            self.cell_partitions_C,
            count,
            store_neighbors,
        )
        shape = len(vectors_ND), partitions.shape[1] * count
        cosines, cells = cosines.reshape(shape), cells.reshape(shape)
        radii_N = np.maximum(RADIUS_FRACTION * (1 - cosines.max(1)), self.min_radius)
        nearest_NR = (-cosines).argsort(1)[:, :count]
        return Assignment(np.take_along_axis(cells, nearest_NR, 1), 1 - radii_N)


def drop_repeated_rows[Value: np.generic](matrix_ND: NDArray[Value]) -> NDArray[Value]:
    """Return the first occurrence of each distinct row, in order."""
    rows = np.ascontiguousarray(matrix_ND).view((np.void, matrix_ND.shape[1] * matrix_ND.itemsize))
    return matrix_ND.take(np.sort(np.unique(rows, return_index=True)[1]), axis=0)


def _count_cells(row_count: int) -> int:
    return min(math.ceil(max(row_count, 1) / CELL_ROWS), MAX_CELL_COUNT)


def find_candidates(
    searcher: NeighborSearcher,
    queries_ND: Float32Array,
    assignment: Assignment,
    vectors_MD: Float32Array,
    cells_M: NDArray[np.int32],
    count: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64], Float32Array]:
    """Find the `count` nearest vectors within each query's radius.

    Args:
        searcher: Runs the search.
        queries_ND: Unit vectors.
        assignment: That of the queries.
        vectors_MD: The unit vectors to search.
        cells_M: Their cells, in ascending order.
        count: The most candidates for one query.

    Returns:
        The index of each pair's query, in ascending order, that of its vector, and their cosine.
    """

    def select_candidates(neighbors: ListNeighbors) -> tuple[NDArray[np.generic], ...]:
        query_indices = neighbors.probe_indices_Q // assignment.cells_NR.shape[1]
        pairs = (neighbors.cosines_QK >= assignment.min_cosines_N[query_indices, None]).nonzero()
        return query_indices[pairs[0]], neighbors.indices_QK[pairs], neighbors.cosines_QK[pairs]

    results = searcher.search_lists(
        queries_ND, assignment.cells_NR, vectors_MD, cells_M, count, select_candidates
    )
    empty = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
    query_indices, indices, cosines = map(np.concatenate, zip(empty, *results, strict=True))
    order = select_top_per_group(query_indices, [-cosines], count)
    return query_indices[order], indices[order], cosines[order]
