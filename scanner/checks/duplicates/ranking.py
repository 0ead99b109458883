"""Selects the best few rows of each group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Indices


def select_top_per_group(
    groups_N: NDArray[Any], sort_keys: Sequence[NDArray[Any]], limit: int
) -> Indices:
    """Return the indices of the first `limit` rows of each group, ordered by group and rank.

    Args:
        groups_N: The group of each row.
        sort_keys: Rank the rows of a group in ascending order, with the most significant key first.
            Ties keep their input order.
        limit: The maximum number of rows per group.
    """
    order_N = np.lexsort([*reversed(sort_keys), groups_N])
    sorted_groups_N = groups_N[order_N]
    ranks_N = np.arange(len(order_N)) - sorted_groups_N.searchsorted(sorted_groups_N)
    return np.asarray(order_N[ranks_N < limit])
