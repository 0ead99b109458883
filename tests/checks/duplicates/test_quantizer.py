"""The candidate search through the quantizer's cells."""

import numpy as np
import pytest

from scanner.checks.duplicates import neighbors
from scanner.checks.duplicates.format import VECTOR_WIDTH, to_unit_vectors
from scanner.checks.duplicates.neighbors import NeighborSearcher
from scanner.checks.duplicates.quantizer import Quantizer, find_candidates

SEARCHER = NeighborSearcher(use_gpu=False, thread_count=2)


def find_pairs(quantizer, vectors):
    unit_vectors = to_unit_vectors(vectors)
    assignment = quantizer.assign(SEARCHER, unit_vectors)
    order = assignment.cells_NR[:, 0].argsort()
    cells = assignment.cells_NR[order, 0]
    queries, indices, _ = find_candidates(
        SEARCHER, unit_vectors, assignment, unit_vectors[order], cells, 3
    )
    return {pair for pair in zip(queries, order[indices], strict=True) if pair[0] != pair[1]}


def generate_pairs(count):
    rng = np.random.default_rng(0)
    originals = rng.integers(-100, 100, (count, VECTOR_WIDTH))
    vectors = np.r_[originals, originals + rng.integers(-20, 20, originals.shape)].astype(np.int8)
    return vectors, {(index, (index + count) % (2 * count)) for index in range(2 * count)}


def test_candidates_are_the_close_vectors_and_few_others():
    vectors, expected_pairs = generate_pairs(3_000)
    quantizer = Quantizer.from_bytes(Quantizer.train(SEARCHER, vectors, len(vectors), 6).to_bytes())
    assert len(quantizer.partition_centroids_PD) == 6
    actual_pairs = find_pairs(quantizer, vectors)
    assert len(actual_pairs - expected_pairs) <= 0.01 * len(vectors)
    assert len(actual_pairs & expected_pairs) >= 0.99 * len(expected_pairs)


def test_overfull_cell_is_not_searched_exhaustively(monkeypatch):
    vectors, expected_pairs = generate_pairs(5_000)
    quantizer = Quantizer.train(SEARCHER, vectors[:100], 100, 1)
    vector_counts, find_neighbors = [], NeighborSearcher.find_neighbors

    def record_count(searcher, queries, vectors, count):
        vector_counts.append(len(vectors))
        return find_neighbors(searcher, queries, vectors, count)

    monkeypatch.setattr(NeighborSearcher, "find_neighbors", record_count)
    assert len(find_pairs(quantizer, vectors) & expected_pairs) >= 0.99 * len(expected_pairs)
    assert max(vector_counts) <= neighbors.MAX_EXACT_LIST_LENGTH < len(vectors)


@pytest.mark.parametrize("sample_size", [0, 1, 50])
def test_degenerate_sample_gives_a_usable_quantizer(sample_size):
    sample = np.ones((sample_size, VECTOR_WIDTH), np.int8)
    vectors, expected_pairs = generate_pairs(5)
    assert find_pairs(Quantizer.train(SEARCHER, sample, 1_000_000, 8), vectors) == expected_pairs
