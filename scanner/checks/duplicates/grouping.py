"""Divides each connected component into groups, in which every image matches the kept one directly.

The best image that has no group yet is kept, and takes every ungrouped image that matches it. The
edges only say where to look: the kept image is compared with the neighbors of its members, and with
nothing else, so the cost is linear in the edges. Afterwards, each image that is still alone joins a
better kept image that it resembles, for queries with a lower threshold than the default.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from scanner.checks.duplicates.layout import EDGE_DTYPE, IndexLayout
from scanner.checks.duplicates.matching import compute_similarities
from scanner.schema import DEFAULT_DUPLICATE_THRESHOLD, MIN_DUPLICATE_THRESHOLD
from scanner.utils.concurrency import pack_items

IMAGE_BATCH_SIZE = 100_000  # bounds the descriptors in memory, unless a component is larger

type Pairs = list[tuple[int, int]]
# By image key, the known similarity to each other image.
type Graph = Mapping[int, dict[int, float]]


def write_groups(layout: IndexLayout, task: int, thread_count: int) -> None:
    """Write a task's groups file and comparisons file, from its ranks file and its edges."""
    edges = layout.edges_file.read_partition(task)[1]
    graph = defaultdict[int, dict[int, float]](dict)
    _add_edges(graph, edges)
    ranks = layout.get_ranks_file(task).read_table()
    components = defaultdict[int, list[int]](list)
    for component, key in zip(*(column.to_numpy().tolist() for column in ranks), strict=True):
        components[component].append(key)

    kept_keys: dict[int, int] = {}
    comparer = _Comparer(layout, edges, thread_count)
    for batch in pack_items(components.values(), len, IMAGE_BATCH_SIZE):
        # Each search runs until it needs comparisons, which are then computed for all at once.
        searches = [(group_component(keys, graph, kept_keys), keys) for keys in batch]
        requests = [(search, keys, next(search, None)) for search, keys in searches]
        comparer.prefetch(key for _, keys, pairs in requests if pairs for key in keys)
        pending = [(search, pairs) for search, _, pairs in requests if pairs]
        while pending:
            _add_edges(graph, comparer.compare([pair for _, pairs in pending for pair in pairs]))
            pending = [(search, pairs) for search, _ in pending if (pairs := next(search, None))]

    members = [(key, kept_key) for key, kept_key in kept_keys.items() if key != kept_key]
    keys_N2 = np.array(members, np.int64).reshape(-1, 2)
    similarities = pa.array([graph[key][kept_key] for key, kept_key in members], pa.float64())
    layout.get_comparisons_file(task).write(np.concatenate(comparer.new_edges))
    layout.get_groups_file(task).write_table(
        pa.table([*keys_N2.T, similarities], ["image_key", "kept_key", "similarity"])
    )


def group_component(
    ranked_keys: Sequence[int], graph: Graph, kept_keys: dict[int, int]
) -> Generator[Pairs]:
    """Group the images of one component.

    Args:
        ranked_keys: The images that the run has, best first.
        graph: It may also have removed images, which still connect their neighbors.
        kept_keys: Receives the kept image of each image's group.

    Yields:
        Pairs whose similarity the caller must add to `graph` before it resumes.
    """
    lone_keys = []
    for kept_key in ranked_keys:
        if kept_key in kept_keys:
            continue
        kept_keys[kept_key] = kept_key
        similarities, frontier, is_alone = graph[kept_key], [kept_key], True
        while frontier:
            candidates = {
                neighbor
                for key in frontier
                for neighbor, similarity in graph[key].items()
                if similarity >= MIN_DUPLICATE_THRESHOLD and neighbor not in kept_keys
            }
            if pairs := [(kept_key, key) for key in candidates if key not in similarities]:
                yield pairs
            frontier = [
                key for key in candidates if similarities[key] >= DEFAULT_DUPLICATE_THRESHOLD
            ]
            kept_keys.update(dict.fromkeys(frontier, kept_key))
            is_alone &= not frontier
        if is_alone:
            lone_keys.append(kept_key)

    unvisited_keys, lone_key_set = set(ranked_keys), set(lone_keys)
    for key in ranked_keys if lone_keys else ():
        if key in lone_key_set:
            matches = [
                (similarity, other)
                for other, similarity in graph[key].items()
                if similarity >= MIN_DUPLICATE_THRESHOLD
                and kept_keys.get(other) == other
                and other not in unvisited_keys
            ]
            kept_keys[key] = max(matches, default=(0, key))[1]
        unvisited_keys.remove(key)


def _add_edges(graph: Graph, edges: np.ndarray) -> None:
    # Rounding undoes float32's error, so that a similarity at a threshold equals it.
    similarities = edges["similarity"].astype(np.float64).round(6).tolist()
    for (first, second), similarity in zip(edges["keys"].tolist(), similarities, strict=True):
        graph[first][second] = graph[second][first] = similarity


class _Comparer:
    """Compares images by their keys, and collects the results as edges."""

    def __init__(self, layout: IndexLayout, edges: np.ndarray, thread_count: int) -> None:
        self._layout, self._thread_count = layout, thread_count
        self._keys, indices = np.unique(edges["keys"], return_index=True)
        self._addresses = edges["addresses"].ravel()[indices]
        self.new_edges = [np.empty(0, EDGE_DTYPE)]
        self.prefetch([])

    def prefetch(self, keys: Iterable[int]) -> None:
        """Hold the descriptors of `keys`, instead of any earlier ones."""
        self._loaded_addresses = np.unique(self._find_addresses(np.fromiter(keys, np.int64)))
        self._descriptors = self._layout.read_descriptors(self._loaded_addresses)

    def compare(self, pairs: Pairs) -> np.ndarray:
        """Return an edge for each pair."""
        edges = np.empty(len(pairs), EDGE_DTYPE)
        edges["keys"] = np.sort(pairs, 1)
        edges["addresses"] = self._find_addresses(edges["keys"])
        addresses, indices_N2 = np.unique(edges["addresses"], return_inverse=True)
        loaded_indices = self._loaded_addresses.searchsorted(addresses)
        descriptors = self._descriptors.take(loaded_indices, mode="clip")
        is_missing = self._loaded_addresses.take(loaded_indices, mode="clip") != addresses
        descriptors[is_missing] = self._layout.read_descriptors(addresses[is_missing])
        edges["similarity"] = compute_similarities(descriptors, indices_N2, self._thread_count)
        self.new_edges.append(edges)
        return edges

    def _find_addresses(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(self._addresses[self._keys.searchsorted(keys)])
