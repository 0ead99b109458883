"""Progress reporting: a bar on a terminal, and periodic log lines elsewhere."""

import logging
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from scanner.utils.logging import is_verbose

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10


class Progress:
    """Reports the completed count, the throughput and the estimated time remaining."""

    def __init__(
        self, bar: "tqdm[Any]", label: str, *, completed: int, total: int, unit: str
    ) -> None:
        self._bar, self._label = bar, label
        self._initial_count = self._completed = completed
        self._total, self._unit = total, unit
        self._last_log_time = time.monotonic()
        self._start_time: float | None = None
        self._items_per_second = 0.0

    def advance(self, count: int, *, waiting: bool = False) -> None:
        """Add to the completed count and refresh the display.

        Args:
            count: The number of items completed since the previous call. May be 0.
            waiting: Whether no worker is ready. The throughput is measured from the first call
                with `waiting=False`, so it excludes model loading.
        """
        now = time.monotonic()
        self._completed += count
        if self._start_time is None and not waiting:
            self._start_time = now
        elif count and self._start_time is not None:
            elapsed_seconds = max(now - self._start_time, 1e-3)
            self._items_per_second = (self._completed - self._initial_count) / elapsed_seconds

        is_last_update = count > 0 and self._completed == self._total
        if not self._bar.disable:
            self._bar.n = self._completed
            self._bar.set_description_str(self._format_status(waiting))
        elif is_last_update or now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info("%s: %s", self._label, self._format_status(waiting))

    def _format_status(self, waiting: bool) -> str:
        counts = f"{self._completed:,}/{self._total:,} {self._unit}"
        if waiting:
            return f"{counts}, waiting for a worker to start"
        if not (rate := self._items_per_second):
            return counts
        throughput = f"{rate:,.1f} {self._unit}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        remaining_time = tqdm.format_interval((self._total - self._completed) / rate)
        return f"{counts}, {throughput}, {remaining_time} left"


@contextmanager
def track_progress(
    label: str, *, completed: int, total: int, unit: str = "rows"
) -> Iterator[Progress]:
    """Display progress for the duration of the block, unless the command is quiet.

    Args:
        label: The name of the stage, shown at the start of the line.
        completed: The number of items that an earlier run completed.
        total: The number of items in all, including `completed`.
        unit: The plural noun for the items.

    Yields:
        The tracker to advance as items complete.
    """
    terminal_size = shutil.get_terminal_size()  # tqdm draws nothing if a terminal reports size 0
    with tqdm(
        total=total,
        initial=completed,
        file=sys.stderr,
        disable=not (is_verbose() and sys.stderr.isatty()),
        ncols=terminal_size.columns - 1,
        nrows=terminal_size.lines,
        bar_format=f"{label} {{percentage:3.0f}}% |{{bar}}| {{desc}}",
    ) as bar:
        yield Progress(bar, label, completed=completed, total=total, unit=unit)
