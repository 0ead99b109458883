"""The batch size that adapts to free GPU memory."""

import torch

from scanner.models.batch_size import AdaptiveBatchSize


def test_batch_size_doubles_after_each_growth_interval(monkeypatch):
    def run_batch(row_count):
        if row_count > max_row_count:
            raise torch.OutOfMemoryError
        return row_count

    batch_size, max_row_count = AdaptiveBatchSize(16), 2
    assert batch_size.run_with_oom_retry(run_batch) == 2
    max_row_count = 100
    assert batch_size.run_with_oom_retry(run_batch) == 2
    monkeypatch.setattr("scanner.models.batch_size.GROWTH_INTERVAL_SECONDS", 0)
    assert [batch_size.run_with_oom_retry(run_batch) for _ in range(4)] == [4, 8, 16, 16]
