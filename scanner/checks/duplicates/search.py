"""Searches one partition of the index for the new images' duplicates, and verifies them."""

import numpy as np

from scanner.checks.duplicates.format import to_unit_vectors
from scanner.checks.duplicates.layout import ADDRESS_SHIFT, EDGE_DTYPE, IndexLayout, normalize_edges
from scanner.checks.duplicates.matching import compute_similarities
from scanner.checks.duplicates.neighbors import NeighborSearcher
from scanner.checks.duplicates.quantizer import Assignment, find_candidates
from scanner.schema import MIN_DUPLICATE_THRESHOLD
from scanner.utils.concurrency import map_in_threads

NEIGHBOR_COUNT = 7  # including the image itself, in its own partition
EDGE_BATCH_SIZE = 500_000  # bounds the descriptors in memory


def search_partition(
    searcher: NeighborSearcher, layout: IndexLayout, partition: int, new_segments: range
) -> None:
    """Write the partition's matches file, which has the edges of at least the lowest threshold."""
    edges = _find_candidate_edges(searcher, layout, partition, new_segments)
    for start in range(0, len(edges), EDGE_BATCH_SIZE):
        batch = edges[start : start + EDGE_BATCH_SIZE]
        addresses, indices_N2 = np.unique(batch["addresses"], return_inverse=True)
        descriptors = layout.read_descriptors(addresses)
        batch["similarity"] = compute_similarities(descriptors, indices_N2, searcher.thread_count)
    layout.get_matches_file(partition).write(edges[edges["similarity"] >= MIN_DUPLICATE_THRESHOLD])


def _find_candidate_edges(
    searcher: NeighborSearcher, layout: IndexLayout, partition: int, new_segments: range
) -> np.ndarray:
    def read_queries(segment: int) -> np.ndarray:
        return layout.get_queries_file(segment).read_partition(partition)[1]

    def read_images(segment: int) -> tuple[np.ndarray, np.ndarray]:
        start, images = layout.get_images_file(segment).read_partition(partition)
        return images, (segment << ADDRESS_SHIFT) + start + np.arange(len(images))

    queries = np.concatenate(map_in_threads(read_queries, new_segments))
    if not len(queries):
        return np.empty(0, EDGE_DTYPE)
    segments = map_in_threads(read_images, range(len(layout.segment_names)))
    images, addresses = map(np.concatenate, zip(*segments, strict=True))
    # An image that is in several segments would fill its neighbors' candidate lists.
    order = np.sort(np.unique(images["key"], return_index=True)[1])
    order = order[images["cell"][order].argsort(stable=True)]
    query_indices, indices, _ = find_candidates(
        searcher,
        to_unit_vectors(queries["vector"]),
        Assignment(queries["cells"], queries["min_cosine"]),
        to_unit_vectors(images["vector"][order]),
        images["cell"][order],
        NEIGHBOR_COUNT,
    )
    is_other = queries["key"][query_indices] != images["key"][order[indices]]
    query_indices, indices = query_indices[is_other], order[indices[is_other]]
    edges = np.zeros(len(indices), EDGE_DTYPE)
    edges["keys"] = np.stack([queries["key"][query_indices], images["key"][indices]], 1)
    edges["addresses"] = np.stack([queries["address"][query_indices], addresses[indices]], 1)
    edges = normalize_edges(edges)
    # In this order, a batch reads adjacent descriptors.
    return np.asarray(edges[edges["addresses"].min(1).argsort()])
