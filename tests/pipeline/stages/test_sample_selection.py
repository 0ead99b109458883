"""Selection of the rows that a reference is fitted on."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scanner.pipeline.stages.sample import select_sample_rows


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 10**9), st.integers(300, 60_000))
def test_sample_indices_are_distinct_and_uniform(total_row_count, sample_size):
    indices = select_sample_rows(total_row_count, sample_size)
    assert len(indices) == min(total_row_count, sample_size)
    assert (np.diff(indices) > 0).all()
    assert 0 <= indices[0] <= indices[-1] < total_row_count
    decile_counts = np.histogram(indices, 10, (0, total_row_count))[0]
    assert np.abs(decile_counts - len(indices) / 10).max() <= 3 + len(indices) / 1000
