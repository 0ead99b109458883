"""Peak memory and time as the row and shard counts grow, and the time of a no-op rescan.

It uses a tiny model and tiny images, so that a million rows take minutes.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.monitoring import measure_command
from benchmarks.tiny_model import save_tiny_model

CASES = ((100_000, 10), (1_000_000, 100), (100_000, 10_000))  # row count, shard count
DISTINCT_IMAGE_COUNT = 500
QUERY_SQL = "SELECT count(*), avg(image_norm) FROM scores"


def write_shards(directory: Path, row_count: int, shard_count: int) -> None:
    """Write Parquet shards of tiny images.

    Every caption has a unique word, so that an unbounded cache would show in the peak memory.

    Args:
        directory: Must not exist.
        row_count: Total for all shards.
        shard_count: Number of equally large shards.
    """
    rng, images = np.random.default_rng(0), []
    for _ in range(DISTINCT_IMAGE_COUNT):
        image = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
        image.save(buffer := io.BytesIO(), "JPEG")
        images.append(buffer.getvalue())
    directory.mkdir()
    rows_per_shard = row_count // shard_count
    for shard_index in range(shard_count):
        words = rng.integers(ord("a"), ord("z") + 1, (rows_per_shard, 8), np.uint8)
        start = shard_index * rows_per_shard
        columns = {
            "image": [images[(start + row) % len(images)] for row in range(rows_per_shard)],
            "caption": [f"a photo of a {word.tobytes().decode()}" for word in words],
        }
        pq.write_table(pa.table(columns), directory / f"{shard_index:05}.parquet")


def main() -> None:
    print("     rows  shards   scan s  driver MB  worker MB  rerun s  query s")
    for row_count, shard_count in CASES:
        with tempfile.TemporaryDirectory() as directory:
            data, run = Path(directory, "data"), Path(directory, "run")
            write_shards(data, row_count, shard_count)
            model = save_tiny_model(Path(directory, "model"))
            command = ("scan", data, "--out", run, "--model", model, "--device", "cpu", "--quiet")
            scan_seconds, driver_megabytes, worker_megabytes, _ = measure_command(
                *command, "--workers", 1
            )
            rerun_seconds = measure_command(*command).seconds
            query_seconds = measure_command("query", run, QUERY_SQL).seconds
        print(
            f"{row_count:9,}{shard_count:8,}{scan_seconds:9.0f}{driver_megabytes:11}"
            f"{worker_megabytes:11}{rerun_seconds:9.1f}{query_seconds:9.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
