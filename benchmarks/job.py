"""Time each phase of the default job: `ray job submit ... jobs/nightly.py`, with no reference.

It runs on a Ray cluster on this machine, over distinct 640×480 JPEGs. A phase ends when its last
message reaches `ray job submit`, which polls the log every second.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from benchmarks.loopback import build_job_command, restrict_to_loopback, start_ray_cluster
from benchmarks.mosaics import write_mosaics

PHASE_END_PATTERNS = {
    "Submit the job and list the shards": r"Starting \d+ .PU worker",
    "Start the worker": r"Running on .*\(.*\)",
    "Embed the sample": r"Fitting: ([\d,]+)/\1 ",
    "Embed the corrupted examples": r"Learning defects: ([\d,]+)/\1 ",
    "Fit the checks": r"The caption checks were fitted",
    "Save the reference and scan": r"Scanning: ([\d,]+)/\1 ",
    "Search for duplicates": r"Searching for duplicates: ([\d,]+)/\1 ",
    "Group, report and gate": r"Job '.*' (succeeded|failed)",
}
UTILIZATION_COMMAND = (
    "nvidia-smi --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 200"
)
TimedLines = list[tuple[float, str]]


def read_timed_lines(process: subprocess.Popen[str]) -> Iterator[tuple[float, str]]:
    """Yield each line of a process's output with the time of its arrival."""
    assert process.stdout
    return ((time.monotonic(), line.rstrip()) for line in process.stdout)


def start_command(command: list[str]) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )


def print_phases(start_time: float, log: TimedLines, utilization: TimedLines) -> None:
    times = [start_time]
    for name, pattern in PHASE_END_PATTERNS.items():
        matches = [arrival for arrival, line in log if re.search(pattern, line)]
        times.append(max(matches) if matches else sys.exit(f"The job did not reach: {name}."))
    intervals = [*pairwise(times), (times[0], times[-1])]
    print("| Phase | Seconds | GPU utilization |\n|---|---|---|")
    for name, (start, stop) in zip([*PHASE_END_PATTERNS, "All"], intervals, strict=True):
        samples = [float(line) for arrival, line in utilization if start <= arrival <= stop]
        mean = f"{statistics.fmean(samples):.0f}%" if samples else ""
        print(f"| {name} | {stop - start:.0f} | {mean} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--data", type=Path, help="keeps the shards, and reuses any that are there")
    parser.add_argument("--out", type=Path, help="keeps the run")
    options, job_options = parser.parse_known_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    has_gpu = bool(shutil.which("nvidia-smi"))
    node = {"num_cpus": len(os.sched_getaffinity(0)), "num_gpus": int(has_gpu)}
    with tempfile.TemporaryDirectory() as directory:
        restrict_to_loopback(scratch_directory := Path(directory))
        data, run = (
            options.data or scratch_directory / "data",
            options.out or scratch_directory / "run",
        )
        if not data.exists():
            write_mosaics(data, options.rows)
        with start_ray_cluster([node]) as cluster, ThreadPoolExecutor() as threads:
            monitor = start_command(UTILIZATION_COMMAND.split() if has_gpu else ["true"])
            utilization = threads.submit(lambda: list(read_timed_lines(monitor)))
            start_time = time.monotonic()
            arguments = "jobs/nightly.py", data.resolve(), "--out", run.resolve(), *job_options
            log: TimedLines = []
            try:
                job = start_command(build_job_command(cluster, *arguments))
                for arrival, line in read_timed_lines(job):
                    log.append((arrival, line))
                    print(f"{arrival - start_time:6.1f} {line}", flush=True)
            finally:
                monitor.kill()
    print_phases(start_time, log, utilization.result())


if __name__ == "__main__":
    main()
