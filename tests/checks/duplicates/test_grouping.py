"""The division of a connected component into groups, with images as points on a line."""

from collections import defaultdict

import numpy as np

from scanner.checks.duplicates.grouping import group_component


def group_points(points, edges, ranked_keys):
    """Return each key's kept key, and the number of comparisons. Points within 1 match."""
    graph, kept_keys, comparison_count = defaultdict(dict), {}, 0

    def add_edges(pairs):
        for first, second in pairs:
            similarity = 1 - 0.2 * abs(points[first] - points[second])
            graph[first][second] = graph[second][first] = similarity

    add_edges(edges)
    for pairs in group_component(ranked_keys, graph, kept_keys):
        add_edges(pairs)
        comparison_count += len(pairs)
    return {key: kept_keys[key] for key in ranked_keys}, comparison_count


def test_chain_is_divided_with_a_linear_number_of_comparisons():
    points = np.arange(2_000) * 0.24
    edges = [(key, key + 1) for key in range(len(points) - 1)]
    ranked_keys = np.random.default_rng(0).permutation(len(points)).tolist()
    kept_keys, comparison_count = group_points(points, edges, ranked_keys)
    distances = np.array([abs(points[key] - points[kept]) for key, kept in kept_keys.items()])
    # Only an image that is left alone between two groups may join one at a lower similarity.
    assert distances.max() <= 2.5
    assert (distances > 1).mean() < 0.05
    assert all(ranked_keys.index(kept) <= ranked_keys.index(key) for key, kept in kept_keys.items())
    assert all(kept_keys[kept] == kept for kept in kept_keys.values())
    assert comparison_count < 2 * len(points)


def test_sparsely_connected_copies_form_one_group_around_the_best():
    edges = [(key, key + 1) for key in range(99)]
    kept_keys, _ = group_points(np.zeros(100), edges, [50, *range(50), *range(51, 100)])
    assert set(kept_keys.values()) == {50}


def test_removed_image_connects_its_neighbors_but_is_not_kept():
    assert group_points([0, 0.1, 0.2], [(0, 1), (1, 2)], [2, 0])[0] == {2: 2, 0: 2}


def test_weak_match_neither_splits_a_group_nor_chains():
    points = [0, 2, 2.1, -2, -4]
    edges = [(0, 1), (0, 2), (1, 2), (0, 3), (3, 4)]
    assert group_points(points, edges, range(5))[0] == {0: 0, 1: 1, 2: 1, 3: 0, 4: 4}
