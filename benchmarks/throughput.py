"""Time shards to scores: shardscan beside a plain open_clip loop, on full-size images.

Each is timed as a complete command. Its steady rate is the rows that it finishes after a
starting point, over the time from there to its last row. shardscan writes rows in large parts, so
the starting point is the least favorable one between a tenth and a half of the rows. The peer's
batch size is the best of a few, and on a GPU it also runs under torch.compile at that size.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY_ROOT))  # so that it also runs as a script

from benchmarks.baselines import (  # noqa: E402
    DATA_DIRECTORY,
    MISSING_DATA_MESSAGE,
    compute_agreement,
    get_default_reference,
)
from benchmarks.contents import CONTENTS, write_shards  # noqa: E402
from scanner.checks.reference.store import Reference  # noqa: E402
from scanner.storage.location import Location  # noqa: E402

DEFAULT_ROWS = {
    ("cpu", "ViT-B-32"): 1_152,
    ("cpu", "ViT-L-14"): 96,
    ("cuda", "ViT-B-32"): 192_000,
    ("cuda", "ViT-L-14"): 96_000,
}
PEER_BATCHES = {"cpu": [16, 64], "cuda": [128, 512]}
FIRST_NORMS = [("image_norm", "first"), ("caption_norm", "first")]  # ids repeat across shards
VARIANTS = ("unchecked", "float32", "int8", "fp8")
DEFAULT_VARIANTS = {"cpu": ["unchecked", "float32"], "cuda": ["unchecked"]}


class Timing(NamedTuple):
    seconds: float
    steady_rate: float
    scores: pa.Table


def time_command(command: list[str], data: Path) -> Timing:
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        arguments = [sys.executable, "-m", *command, str(data), "--out", output_directory]
        subprocess.run(arguments, check=True, cwd=REPOSITORY_ROOT, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        scores = pa.concat_tables(
            map(read_timed_scores, Path(output_directory, "scores").glob("*.parquet"))
        )
    times, counts = np.unique(scores["finished"], return_counts=True)
    completed_counts = counts.cumsum()
    starts = slice(
        *completed_counts.searchsorted([len(scores) / 10, len(scores) / 2]) + np.array([0, 1])
    )
    rate = ((len(scores) - completed_counts[:-1][starts]) / (times[-1] - times[:-1][starts])).min()
    print(f"{' '.join(command)}: {seconds:.1f} s, {rate:,.1f} rows/s", file=sys.stderr)
    return Timing(
        seconds, rate, scores.group_by("id", use_threads=False).aggregate(FIRST_NORMS).sort_by("id")
    )


def read_timed_scores(part: Path) -> pa.Table:
    """Add each row's finish time: recorded by the peer, and the part's mtime for shardscan."""
    rows = pq.read_table(part)
    if "finished" in rows.column_names:
        return rows
    return rows.append_column("finished", pa.repeat(part.stat().st_mtime, len(rows)))


def get_variant_options(
    variant: str, reference: Location, model: str, references: Path
) -> list[str]:
    if variant in ("float32", "int8"):
        return ["--precision", variant]
    if variant == "fp8":
        return ["--reference", get_default_reference(references, model, "fp8").url]
    unchecked_reference = Location.parse(references / f"{model}-bare")
    replace(Reference.load(reference), check_params={}).save(unchecked_reference)
    return ["--no-duplicates", "--reference", unchecked_reference.url]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["ViT-B-32", "ViT-L-14"], default="ViT-B-32")
    parser.add_argument("--content", choices=CONTENTS, default="photos")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, help="of shardscan, to time too")
    parser.add_argument("--references", type=Path, help="cache directory for fitted references")
    parser.add_argument("--peer-rows", type=int, help="fewer, to compare only the steady rates")
    parser.add_argument("--no-compiled-peer", action="store_true")
    parser.add_argument("--peer-batches", nargs="+", type=int)
    parser.add_argument(
        "--no-duplicates", action="store_true", help="where faiss or DuckDB is absent"
    )
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    device = "cuda" if (on_gpu := torch.cuda.is_available()) else "cpu"
    row_count = options.rows or DEFAULT_ROWS[device, options.model]

    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        write_shards(data := scratch_directory / "data", row_count, options.content)
        references = options.references or scratch_directory
        reference = get_default_reference(references, options.model, "auto")
        common_options = ["--reference", reference.url, "--device", device]
        scan = ["scanner", "scan", "--quiet", "--workers", "1", *common_options]
        scan += ["--no-duplicates"] * options.no_duplicates
        shardscan_timings = {"shardscan": time_command(scan, data)}
        for variant in DEFAULT_VARIANTS[device] if options.variants is None else options.variants:
            command = scan + get_variant_options(variant, reference, options.model, references)
            shardscan_timings[f"shardscan, {variant}"] = time_command(command, data)
        if options.peer_rows:
            write_shards(
                data := scratch_directory / "peer-data", options.peer_rows, options.content
            )

        def time_peer(batch_size: int, *flags: str) -> Timing:
            command = ["benchmarks.plain_loop", "--batch", str(batch_size), *flags, *common_options]
            return time_command(command, data)

        eager_timings = {
            size: time_peer(size) for size in options.peer_batches or PEER_BATCHES[device]
        }
        best_size = max(eager_timings, key=lambda size: eager_timings[size].steady_rate)
        peers = {f"open_clip, batch {size}": timing for size, timing in eager_timings.items()}
        if on_gpu and not options.no_compiled_peer:
            peers[f"compiled, batch {best_size}"] = time_peer(best_size, "--compile")

    hardware = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{options.model} on {hardware}, {torch.get_num_threads()} threads")
    print(f"{f'{options.content}, {row_count:,} rows':26}{'whole command':>20}{'steady':>27}")
    best, min_seconds = (
        eager_timings[best_size],
        min(peer.seconds for peer in eager_timings.values()),
    )
    for name, (seconds, rate, _) in (shardscan_timings | peers).items():
        total_ratio = " " * 8 if options.peer_rows else f"{min_seconds / seconds:6.2f} x"
        steady_ratio = rate / best.steady_rate
        print(f"{name:26}{seconds:10.1f} s{total_ratio}{rate:12,.1f} rows/s{steady_ratio:6.2f} x")
    for column in ("image_norm", "caption_norm"):
        norms = (
            x.scores[f"{column}_first"].to_numpy() for x in (shardscan_timings["shardscan"], best)
        )
        print(f"{column} against the peer's: {compute_agreement(*norms)}")


if __name__ == "__main__":
    main()
