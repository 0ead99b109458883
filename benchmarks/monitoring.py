"""Waits for other processes, and measures their resource usage."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from scanner.errors import ExitCode

POLL_INTERVAL_SECONDS = 0.05
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.2


class ResourceUsage(NamedTuple):
    """A command's wall time and peak resident memory.

    Attributes:
        worker_megabytes: That of its largest worker.
        total_megabytes: That of all its processes together, with shared pages counted in each.
    """

    seconds: float
    driver_megabytes: int
    worker_megabytes: int
    total_megabytes: int


def wait_until[Value](condition: Callable[[], Value], timeout_seconds: float = 300) -> Value:
    """Poll `condition` until it returns a truthy value, and return that value.

    Raises:
        AssertionError: `timeout_seconds` elapsed first.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return value


def measure_command(*arguments: object) -> ResourceUsage:
    """Run `shardscan` with `arguments`, and return its resource usage.

    Raises:
        SystemExit: The command failed. A failed policy does not count as a failure.
    """
    start_time, peak_bytes = time.perf_counter(), [0, 0, 0]
    command = [sys.executable, "-m", "scanner", *map(str, arguments)]
    driver = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    process = psutil.Process(driver.pid)
    while driver.returncode is None:
        with suppress(psutil.NoSuchProcess):
            driver_bytes = process.memory_info().rss
            worker_bytes = [child.memory_info().rss for child in process.children(recursive=True)]
            sizes = driver_bytes, max(worker_bytes, default=0), driver_bytes + sum(worker_bytes)
            peak_bytes = [*map(max, peak_bytes, sizes)]
        with suppress(subprocess.TimeoutExpired):
            driver.wait(MEMORY_SAMPLE_INTERVAL_SECONDS)
    if driver.returncode not in (ExitCode.SUCCESS, ExitCode.POLICY_FAILED):
        sys.exit(f"{command} failed with exit code {driver.returncode}")
    elapsed_seconds = time.perf_counter() - start_time
    return ResourceUsage(elapsed_seconds, *(size >> 20 for size in peak_bytes))
