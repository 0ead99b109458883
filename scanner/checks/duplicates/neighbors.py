"""k-means and nearest-neighbor search by cosine, with faiss. No other module imports it.

Shape suffixes: Q queries, N vectors, D dimensions, K neighbors, R lists that a query probes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Float32Array, Indices

NO_LIST = -1
KMEANS_ITERATIONS = 6
BATCHES_PER_THREAD = 8
# A longer list is searched approximately, so that the cost stays bounded in a dense cluster.
MAX_EXACT_LIST_LENGTH = 8_192
MAX_EXACT_QUERY_COUNT = 1_024
SUBLIST_PROBE_COUNT = 8


class ListNeighbors(NamedTuple):
    """The nearest vectors in one list, for the queries that probe it.

    Attributes:
        probe_indices_Q: Indices into the flattened (Q, R) probes.
        cosines_QK: In descending order.
        indices_QK: Indices into all vectors.
    """

    probe_indices_Q: Indices
    cosines_QK: Float32Array
    indices_QK: Indices


class NeighborSearcher:
    """Runs faiss on a GPU, or on several threads.

    Args:
        use_gpu: Whether to search on a GPU, if faiss finds one.
        thread_count: The number of lists that are searched or clustered at once.
        kmeans_iterations: The number of iterations of `train_centroids`.
    """

    def __init__(
        self, *, use_gpu: bool, thread_count: int, kmeans_iterations: int = KMEANS_ITERATIONS
    ) -> None:
        self.thread_count, self._kmeans_iterations = thread_count, kmeans_iterations
        self._gpu_lock = threading.Lock()
        self._gpu_resources = (
            faiss.StandardGpuResources() if use_gpu and faiss.get_num_gpus() else None
        )
        faiss.cvar.distance_compute_blas_threshold = 0  # BLAS is faster even for few queries

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: list[Item]
    ) -> list[Result]:
        """Call `function` on the searcher's threads, each of which runs faiss serially."""
        with ThreadPoolExecutor(
            self.thread_count, "search", initializer=faiss.omp_set_num_threads, initargs=(1,)
        ) as pool:
            return list(pool.map(function, items))

    def train_centroids(self, vectors_ND: Float32Array, count: int) -> Float32Array:
        """Return the centroids of spherical k-means: `count`, or N if that is fewer."""
        if len(vectors_ND) <= count:
            return vectors_ND
        kmeans = faiss.Kmeans(
            vectors_ND.shape[1],
            count,
            niter=self._kmeans_iterations,
            spherical=True,
            min_points_per_centroid=1,
        )
        kmeans.train(vectors_ND)
        return np.asarray(kmeans.centroids)

    def find_neighbors(
        self, queries_QD: Float32Array, vectors_ND: Float32Array, count: int
    ) -> tuple[Float32Array, Indices]:
        """Return the cosines and the indices of each query's `count` nearest vectors, or of all."""
        count, metric = min(count, len(vectors_ND)), faiss.METRIC_INNER_PRODUCT
        result: Any
        if self._gpu_resources is None:
            result = faiss.knn(queries_QD, vectors_ND, count, metric)
        else:
            with self._gpu_lock:  # StandardGpuResources is not thread-safe
                result = faiss.knn_gpu(
                    self._gpu_resources, queries_QD, vectors_ND, count, metric=metric
                )
        return result[0], result[1]

    def search_lists[Result](
        self,
        queries_QD: Float32Array,
        probes_QR: NDArray[np.integer],
        vectors_ND: Float32Array,
        list_ids_N: NDArray[np.integer],
        count: int,
        reduce: Callable[[ListNeighbors], Result],
    ) -> list[Result]:
        """Search each query in the lists that it probes, with one matrix product for each list.

        Args:
            queries_QD: Unit vectors.
            probes_QR: The ids of the lists to search, or NO_LIST.
            vectors_ND: Unit vectors.
            list_ids_N: The list of each vector, in ascending order.
            count: The number of neighbors for each query and list.
            reduce: Called with each list's result, on the thread that computed it.

        Returns:
            The results of `reduce`.
        """
        probes = probes_QR.ravel()
        (order,) = (probes != NO_LIST).nonzero()
        order = order[probes[order].argsort(stable=True)]
        list_ids, probe_starts = np.unique(probes[order], return_index=True)
        spans = zip(
            np.split(order, probe_starts[1:]) if len(order) else [],
            list_ids_N.searchsorted(list_ids).tolist(),
            list_ids_N.searchsorted(list_ids, "right").tolist(),
            strict=True,
        )

        def search_list(probe_indices_Q: Indices, start: int, stop: int) -> Result:
            queries = queries_QD[probe_indices_Q // probes_QR.shape[1]]
            is_dense = stop - start > MAX_EXACT_LIST_LENGTH and len(queries) > MAX_EXACT_QUERY_COUNT
            search = _search_approximately if is_dense else self.find_neighbors
            cosines_QK, indices_QK = search(queries, vectors_ND[start:stop], count)
            return reduce(ListNeighbors(probe_indices_Q, cosines_QK, start + indices_QK))

        nonempty_spans = [span for span in spans if span[1] < span[2]]
        batch_count = min(BATCHES_PER_THREAD * self.thread_count, len(nonempty_spans))
        results = self.map_items(
            lambda batch: [search_list(*span) for span in batch],
            [nonempty_spans[index::batch_count] for index in range(batch_count)],
        )
        return [result for batch in results for result in batch]


def _search_approximately(
    queries_QD: Float32Array, vectors_ND: Float32Array, count: int
) -> tuple[Float32Array, Indices]:
    """A missing neighbor has the lowest float as its cosine."""
    sublist_count = 2 * int(len(vectors_ND) ** 0.5)
    index: Any = faiss.index_factory(
        vectors_ND.shape[1], f"IVF{sublist_count},Flat", faiss.METRIC_INNER_PRODUCT
    )
    index.cp.niter, index.cp.max_points_per_centroid = KMEANS_ITERATIONS, 40
    index.nprobe, index.max_codes = SUBLIST_PROBE_COUNT, MAX_EXACT_LIST_LENGTH // 2
    index.train(vectors_ND)
    index.add(vectors_ND)
    cosines_QK, indices_QK = index.search(queries_QD, count)
    return cosines_QK, indices_QK
