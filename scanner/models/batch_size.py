"""Adapts a batch size to the free GPU memory, which other processes can allocate at any time."""

import logging
import time
from collections.abc import Callable

import torch

logger = logging.getLogger(__name__)

OUT_OF_MEMORY_WARNING = "A worker ran out of GPU memory, and continues with a smaller batch size."
GROWTH_INTERVAL_SECONDS = 60.0


class AdaptiveBatchSize:
    """A batch size that halves on an out-of-memory error, and doubles periodically after that.

    Args:
        max_size: The initial and largest batch size.
    """

    def __init__(self, max_size: int) -> None:
        self.size = self._max_size = max_size
        self._last_resize_time = 0.0
        self._has_warned = False

    @property
    def is_reduced(self) -> bool:
        """Whether `size` is below `max_size`."""
        return self.size < self._max_size

    def run_with_oom_retry[Result](self, run_batch: Callable[[int], Result]) -> Result:
        """Return `run_batch(batch_size)`, halving `batch_size` on each `torch.OutOfMemoryError`.

        Args:
            run_batch: Processes all of its input, `batch_size` rows at a time. Must be idempotent.

        Raises:
            torch.OutOfMemoryError: `run_batch` raised it with a `batch_size` of 1.
        """
        if self.is_reduced and time.monotonic() - self._last_resize_time >= GROWTH_INTERVAL_SECONDS:
            self._set_size(min(2 * self.size, self._max_size))
        while True:
            try:
                return run_batch(batch_size := self.size)
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
            self._set_size(batch_size // 2)
            # Outside the handler, since the traceback references the failed attempt's tensors.
            torch.cuda.empty_cache()
            if not self._has_warned:
                self._has_warned = True
                logger.warning(OUT_OF_MEMORY_WARNING)

    def _set_size(self, size: int) -> None:
        self.size, self._last_resize_time = size, time.monotonic()
