"""Times every command through each interface, on each layout and size, locally and on S3.

It uses a tiny model instead of CLIP, so that the times measure everything except the model.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import scanner
from benchmarks.layouts import LAYOUTS, RowDicts, write_files
from benchmarks.loopback import build_job_command, restrict_to_loopback, start_ray_cluster
from benchmarks.monitoring import measure_command
from benchmarks.s3_server import BUCKET, S3Server
from benchmarks.synthetic_run import WORDS
from benchmarks.tiny_model import save_tiny_model
from scanner.storage.location import Location

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
ALL_STEPS = (
    *("fit", "scan", "rescan", "nightly", "query", "report"),
    *("diff", "export", "similar", "slerp", "inspect"),
)
SOURCE_READING_STEPS = ("scan", "rescan", "report", "export")
QUERY_SQL = "SELECT reasons[1], count(*), avg(image_norm) FROM audit GROUP BY ALL"
# The tiny model's flags are meaningless, so the policy has no effective limit.
PERMISSIVE_POLICY = {
    scope: {"flagged": 1, "drift": 1, "reasons": {"any": 1}} for scope in ("set", "shard")
}
STORAGES = ("local", "S3")
INTERFACES = ("command", "Python", "job")


class Case(NamedTuple):
    """One row of a results table. `row_count` is the total for all shards."""

    layout: str = "plain"
    shard_count: int = 1
    row_count: int = 1_000
    storage: str = "local"
    interface: str = "command"

    def __str__(self) -> str:
        return (
            f"{self.layout}, {self.row_count:,} rows in {self.shard_count:,}, "
            f"{self.storage}, {self.interface}"
        )


class Invocation(NamedTuple):
    """A command with its arguments, for either the Python API or the command line."""

    command: str
    arguments: list[object]
    options: dict[str, object]

    @property
    def argv(self) -> list[object]:
        """The command-line form, in which an option that is True is a flag."""
        argv = [self.command, *self.arguments]
        for name, value in self.options.items():
            argv += [f"--{name}"] if value is True else [f"--{name}", value]
        return argv


class Suite(NamedTuple):
    """A results table, with one column per step and one row per case."""

    steps: tuple[str, ...]
    cases: list[Case]


SUITES = {
    "interfaces": Suite(
        ALL_STEPS,
        [
            Case(storage=storage, interface=interface)
            for storage in STORAGES
            for interface in INTERFACES
        ],
    ),
    "layouts": Suite(
        SOURCE_READING_STEPS,
        [Case(layout, storage=storage) for layout in LAYOUTS for storage in STORAGES],
    ),
    "sizes": Suite(
        ALL_STEPS,
        [
            Case(row_count=5_000),
            Case(row_count=50_000),
            Case(shard_count=100, row_count=500),
            Case(shard_count=1_000, row_count=5_000),
            Case(row_count=5_000, storage="S3"),
            Case(shard_count=100, row_count=500, storage="S3"),
            Case(shard_count=1_000, row_count=5_000, storage="S3"),
        ],
    ),
}


def generate_rows(first_index: int, row_count: int) -> RowDicts:
    """Return rows that each have a distinct small image and a random caption."""
    rng, rows = np.random.default_rng(first_index), []
    for index in range(first_index, first_index + row_count):
        image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        image.resize((48, 40), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG")
        caption = " ".join(WORDS[word_index] for word_index in rng.integers(0, len(WORDS), 9))
        rows.append({"id": f"row{index}", "image": buffer.getvalue(), "caption": caption})
    return rows


class BenchmarkEnvironment(ExitStack):
    """The model and reference that all cases share, and the servers, which start on first use."""

    def __init__(self, scratch_directory: Path) -> None:
        super().__init__()
        self._scratch_directory = scratch_directory
        self._case_count = 0
        self._model = save_tiny_model(scratch_directory / "model")
        self._reference = scratch_directory / "reference"
        sample_files = LAYOUTS["plain"](generate_rows(10**7, 1_000))
        sample = write_files(scratch_directory / "sample", sample_files)
        scanner.fit(sample, self._reference, model=self._model, device="cpu", quiet=True)

    @cached_property
    def s3_server(self) -> S3Server:
        """A local S3 server, whose credentials are added to this process's environment."""
        if not (weed_path := shutil.which("weed")):
            sys.exit("SeaweedFS's `weed` is not on the PATH. `make seaweedfs` installs it.")
        (directory := self._scratch_directory / "s3").mkdir()
        server = S3Server(weed_path, directory)
        self.callback(server.close)
        server.launch()
        os.environ.update(server.environment)
        return server

    @cached_property
    def _cluster(self) -> Any:
        return self.enter_context(start_ray_cluster([{"num_cpus": len(os.sched_getaffinity(0))}]))

    def measure_case(self, case: Case, steps: tuple[str, ...]) -> Iterator[str]:
        """Yield each step's seconds and, on the command line, its largest process's megabytes."""
        invocations = self._build_invocations(*self._write_dataset(case))
        for step in steps:
            invocation = invocations[step]
            if case.interface == "command":
                seconds, *megabytes, _ = measure_command(*invocation.argv)
                yield f"{seconds:.1f} ({max(megabytes)})"
                continue
            if case.interface == "job":
                command = build_job_command(self._cluster, "-m", "scanner", *invocation.argv)
                start_time = time.perf_counter()
                job = subprocess.run(
                    command, cwd=REPOSITORY_ROOT, text=True, stdout=subprocess.PIPE
                )
                if job.returncode:
                    sys.exit(job.stdout)
            else:
                start_time = time.perf_counter()
                getattr(scanner, invocation.command)(*invocation.arguments, **invocation.options)
            yield f"{time.perf_counter() - start_time:.1f}"

    def _write_dataset(self, case: Case) -> tuple[Location, Location]:
        """Return the case's data, and the parent directory for its outputs."""
        self._case_count += 1
        data_directory = self._scratch_directory / f"{self._case_count}/data"
        rows_per_shard = case.row_count // case.shard_count
        for shard_index in range(case.shard_count):
            rows = generate_rows(shard_index * rows_per_shard, rows_per_shard)
            prefix = f"{shard_index:05}" if case.shard_count > 1 else ""
            files = {prefix + name: content for name, content in LAYOUTS[case.layout](rows).items()}
            write_files(data_directory, files, row_group_size=1_000)
        if case.storage == "local":
            return Location.parse(data_directory), Location.parse(data_directory.parent)
        output_root = Location(f"s3://{BUCKET}/{self._case_count}")
        return self.s3_server.upload(data_directory, output_root / "data"), output_root

    def _build_invocations(self, data: Location, output_root: Location) -> dict[str, Invocation]:
        run = (output_root / "run").url
        policy = self._scratch_directory / "policy.json"
        policy.write_text(json.dumps(PERMISSIVE_POLICY))
        common_options = {"device": "cpu", "quiet": True}
        fit_options = {"out": (output_root / "ref").url, "model": self._model, **common_options}
        scan_options = {"out": run, "reference": self._reference, **common_options}
        slerp_options = {"run": run, "out": self._scratch_directory / "strip.png", "quiet": True}
        export_options = {"out": (output_root / "clean").url, "quiet": True}
        return {
            "fit": Invocation("fit", [data.url], fit_options),
            "scan": Invocation("scan", [data.url], scan_options),
            "rescan": Invocation("scan", [data.url], scan_options),
            "nightly": Invocation("nightly", [data.url], {"policy": policy, **scan_options}),
            "query": Invocation("query", [run, QUERY_SQL], {}),
            "report": Invocation("report", [run], {"policy": policy, "quiet": True}),
            "diff": Invocation("diff", [run, run], {}),
            "export": Invocation("export", [run], export_options),
            "similar": Invocation("similar", [run], {"id": "row7"}),
            "slerp": Invocation("slerp", ["row7", "row8"], slerp_options),
            "inspect": Invocation("inspect", [run], {}),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=[*SUITES])
    parser.add_argument("--only", default="", help="run only the cases whose name has this text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (home_directory := Path(directory, "home")).mkdir()
        restrict_to_loopback(home_directory)
        with BenchmarkEnvironment(Path(directory)) as environment:
            _ = environment.s3_server  # first, so that a cluster's workers inherit its credentials
            for suite_name in options.suites:
                steps, cases = SUITES[suite_name]
                print(f"\n| Seconds (MB) | {' | '.join(steps)} |\n|{'---|' * (len(steps) + 1)}")
                for case in (case for case in cases if options.only in str(case)):
                    print(f"| {case} |", end="")
                    for cell in environment.measure_case(case, steps):
                        print(f" {cell} |", end="", flush=True)
                    print()


if __name__ == "__main__":
    main()
