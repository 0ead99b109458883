"""Times `score` and `cluster` on a synthetic run of ViT-B-32 embeddings, with their peak memory."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import NDArray

import scanner
from benchmarks.baselines import DATA_DIRECTORY
from benchmarks.monitoring import measure_command
from benchmarks.synthetic_run import create_empty_run, track_parts, write_shard_scores
from scanner.models.heads.aesthetic import PUBLISHED_HEADS
from scanner.pipeline.stages.base import VECTOR_FILE_OPTIONS
from scanner.runs.parts import write_part_file
from scanner.schema import EMBEDDINGS, to_vector_column

SHARD_ROWS = 20_000
DIMENSION_COUNT = 512
# Topics have Zipf's distribution, and differ along the first principal axes.
TOPIC_COUNT, TOPIC_DIMENSION_COUNT, TOPIC_VARIANCE = 10_000, 128, 0.7
# The last row of each interval is a noisy copy of the first, at a cosine of about 0.98.
COPY_INTERVAL_ROWS, COPY_NOISE = 100, 0.3
MLP_WIDTHS = (DIMENSION_COUNT, 1024, 128, 64, 16, 1)  # those of the improved aesthetic predictor
COUNT_SQL = "SELECT count(*) FROM audit WHERE NOT flagged"
QUERIES = {
    "`query` without an added column": COUNT_SQL,
    "`query` with one": f"{COUNT_SQL} AND nearest_similarity < 0.95",
}
COPY_RECALL_SQL = f"""
SELECT avg((similarity >= 0.95)::INT) FROM (
  SELECT max(nearest_similarity) AS similarity FROM scores
  WHERE row % {COPY_INTERVAL_ROWS} IN (0, {COPY_INTERVAL_ROWS - 1})
  GROUP BY shard, row // {COPY_INTERVAL_ROWS})"""


def generate_embeddings(shard_index: int, row_count: int) -> NDArray[np.float16]:
    """Return whitened embeddings, whose variance is 1 on every axis."""
    topics = np.random.default_rng(0).standard_normal((TOPIC_COUNT, TOPIC_DIMENSION_COUNT))
    rng, weights = np.random.default_rng([shard_index, 1]), 1 / np.arange(1, TOPIC_COUNT + 1)
    vectors = rng.standard_normal((row_count, DIMENSION_COUNT), np.float32)
    row_topics = topics[rng.choice(TOPIC_COUNT, row_count, p=weights / weights.sum())]
    vectors[:, :TOPIC_DIMENSION_COUNT] *= (1 - TOPIC_VARIANCE) ** 0.5
    vectors[:, :TOPIC_DIMENSION_COUNT] += TOPIC_VARIANCE**0.5 * row_topics
    copies = vectors[COPY_INTERVAL_ROWS - 1 :: COPY_INTERVAL_ROWS]
    copies[:] = vectors[::COPY_INTERVAL_ROWS][: len(copies)]
    copies += COPY_NOISE * rng.standard_normal(copies.shape)
    return vectors.astype(np.float16)


def write_run_with_embeddings(directory: Path, shard_count: int, rows_per_shard: int) -> None:
    """Write a finished run whose embedding parts have the layout of a scan's."""
    run = create_empty_run(directory, stores_embeddings=True, with_output_columns=True)
    assert run.embeddings_directory
    row_ranges = [write_shard_scores(run, index, rows_per_shard) for index in range(shard_count)]
    for index, row_range in enumerate(row_ranges):
        part = row_range.to_part(has_read_error=False)
        keys = (run.scores_directory / part.name).read_table(["shard", "row", "id"])
        is_present = np.ones(rows_per_shard, bool)
        vectors = to_vector_column(generate_embeddings(index, rows_per_shard), is_present)
        table = pa.table([*keys, vectors, vectors], schema=EMBEDDINGS)
        write_part_file(run.embeddings_directory, part, table, **VECTOR_FILE_OPTIONS)
    run.publish_finished(*track_parts(run, row_ranges))


def write_head(file: Path, widths: tuple[int, ...]) -> Path:
    """Write a head with random weights, and return `file`."""
    rng, shapes = np.random.default_rng(0), zip(widths[1:], widths, strict=False)
    tensors = {
        f"{index}.weight": rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
        for index, shape in enumerate(shapes)
    }
    safetensors.numpy.save_file(tensors, file)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--directory", type=Path, help="for the run, which takes 2.2 kB per row")
    parser.add_argument("--only", default="", help="run the cases whose label matches this regex")
    options = parser.parse_args()
    shard_count = max(options.rows // SHARD_ROWS, 1)
    row_count = shard_count * SHARD_ROWS

    def print_usage(label: str, *arguments: object) -> None:
        usage = measure_command(*arguments)
        print(
            f"| {label} | {usage.seconds:.1f} | {row_count / usage.seconds:,.0f} "
            f"| {usage.total_megabytes:,} |",
            flush=True,
        )

    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        directory = Path(name)
        write_run_with_embeddings(run := directory / "run", shard_count, SHARD_ROWS)
        linear_file = write_head(directory / "linear.safetensors", (DIMENSION_COUNT, 1))
        mlp_file = write_head(directory / "mlp.safetensors", MLP_WIDTHS)
        examples_file = directory / "examples.csv"
        lines = [f"{index % shard_count * 10**9 + index},{index % 2}" for index in range(1_000)]
        examples_file.write_text("\n".join(["id,label", *lines]))
        cases: dict[str, list[object]] = {
            "`score --head`, linear": ["--head", f"value={linear_file}"],
            "The same on Ray, `--workers 2`": ["--head", f"value={linear_file}", "--workers", 2],
            "`score --examples`, 1,000": ["--examples", f"value={examples_file}"],
            "`score --prompt`": ["--prompt", "value=a photo of food"],
            "`score --head`, MLP": ["--head", f"value={mlp_file}", "--activation", "relu"],
        }
        if (file := DATA_DIRECTORY / "heads" / PUBLISHED_HEADS["ViT-B-32"].file_name).exists():
            cases["`score --aesthetic`"] = ["--aesthetic", file]
        print(f"| {row_count:,} rows | Seconds | Rows/s | Memory, MB |\n|---|---|---|---|")
        for label, arguments in cases.items():
            if re.search(options.only, label):
                print_usage(label, "score", run, *arguments, "--quiet")
                column_name = "aesthetic_score" if "--aesthetic" in arguments else "value"
                scanner.score(run, remove=column_name, quiet=True)
        if re.search(options.only, "`cluster`"):
            print_usage("`cluster`", "cluster", run, "--quiet")
            for label, sql in QUERIES.items():
                print_usage(label, "query", run, sql)
            recall = scanner.query(run, COPY_RECALL_SQL)[0][0].as_py()
            print(f"Planted copies with nearest_similarity >= 0.95: {recall:.1%}")


if __name__ == "__main__":
    main()
