"""Times `export` and `similar` on synthetic runs, and measures `--against` on real images.

python -m benchmarks.export_similar export|selection|similar|leaks DIRECTORY
"""

import io
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import scanner
from benchmarks.baselines import DATA_DIRECTORY
from benchmarks.synthetic_run import create_empty_run, create_row_range
from benchmarks.synthetic_signatures import generate_signatures
from scanner.checks.reference.store import BUILTIN_REFERENCE
from scanner.data.columns import ColumnOptions
from scanner.data.discovery import discover_shards
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing
from scanner.runs.parts import PartTracker
from scanner.schema import SCORES, to_vector_column
from scanner.storage.location import Location
from scanner.utils.hashing import compute_hash64

IMAGE_COUNT = 20_000
IMAGE_BYTES = 100_000
EMBEDDING_SIZE = 512
IMAGES_PER_EDIT = 20
RNG = np.random.default_rng(0)


class ImageEdit(NamedTuple):
    """A center crop to `crop_fraction` of each side, a resize by `scale`, and a re-encoding."""

    crop_fraction: float
    scale: float
    image_format: str
    quality: int


EDITS = {
    "half size": ImageEdit(1, 0.5, "JPEG", 90),
    "JPEG 30": ImageEdit(1, 1, "JPEG", 30),
    "half size, JPEG 50": ImageEdit(1, 0.5, "JPEG", 50),
    "WebP 60": ImageEdit(1, 1, "WEBP", 60),
    "cropped to 90%": ImageEdit(0.9, 1, "JPEG", 90),
}


def write_synthetic_run(
    data_directory: Path, image_digests: list[int] | None = None, *, with_vectors: bool = False
) -> Path:
    """Write a finished run of real files, with one row in 50 flagged, and return its directory."""
    run_directory = Path(f"{data_directory}-run")
    run = create_empty_run(
        run_directory,
        data_directory,
        stores_embeddings=with_vectors,
        detects_duplicates=with_vectors,
    )
    listing = FileListing((Location.parse(data_directory),), output_directory=run.directory)
    dataset = discover_shards(listing, ColumnOptions(), IndexCache(run.directory))
    row_ranges = [create_row_range(run, shard) for shard in dataset.shards]
    findings = pa.array([[("image_strange", 0.0, True)], []], SCORES.field("findings").type)
    for row_range in row_ranges:
        row_count, part_name = len(row_range.rows), row_range.to_part(has_read_error=False).name
        rows = np.arange(row_count)
        keys = {
            "shard": pa.repeat(row_range.shard.name, row_count),
            "row": rows,
            "id": rows.astype(str),
        }
        columns = {field.name: pa.nulls(row_count, field.type) for field in SCORES} | keys
        columns["status"] = pa.repeat("ok", row_count)
        columns["findings"] = findings.take(np.sign(rows % 50))
        if image_digests:
            columns["image_digest"] = image_digests
        (run.scores_directory / part_name).write_table(pa.table(columns, schema=SCORES))
        if run.embeddings_directory and run.signatures_directory:
            (run.embeddings_directory / part_name).write_table(
                pa.table(keys | _generate_embeddings(row_count)),
                compression="none",
                use_dictionary=False,
            )
            positions = RNG.integers(1 << 40) + rows
            (run.signatures_directory / part_name).write_table(
                generate_signatures(positions, 1 << 40)[0], compression="none"
            )
    run.publish_finished(dataset, PartTracker(row_ranges, run.part_directories))
    return run_directory


def _generate_embeddings(row_count: int) -> dict[str, pa.Array]:
    matrix = RNG.standard_normal((row_count, EMBEDDING_SIZE), np.float32).astype(np.float16)
    return {
        "image_embedding": to_vector_column(matrix, np.ones(row_count, bool)),
        "caption_embedding": pa.nulls(row_count),
    }


def write_caption_shards(directory: Path, shard_count: int, rows_per_shard: int) -> Path:
    """Write Parquet shards with only a caption column, and return `directory`."""
    directory.mkdir(parents=True)
    captions = np.char.add("a photo of thing ", np.arange(rows_per_shard).astype(str))
    table = pa.table({"caption": captions})
    for shard_index in range(shard_count):
        pq.write_table(table, directory / f"{shard_index:04}.parquet")
    return directory


def measure_in_subprocess(label: str, *arguments: object) -> None:
    """Call `print_resource_usage` in a new process: a child inherits its parent's peak memory."""
    command = [sys.executable, "-m", "benchmarks.export_similar", "time", label]
    subprocess.run([*command, *map(str, arguments)], check=True)


def print_resource_usage(label: str, *arguments: str) -> None:
    """Run a shardscan command, and print its time and its largest process's peak memory."""
    start_time = time.monotonic()
    subprocess.run([sys.executable, "-m", "scanner", *arguments], check=True, capture_output=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{label}: {time.monotonic() - start_time:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, "
        f"largest process {usage.ru_maxrss / 1e6:.2f} GB"
    )


def _write_single_row_group(directory: Path, images: list[bytes]) -> None:
    table = pa.table({"image": images, "caption": ["a photo"] * len(images)})
    pq.write_table(table, directory / "a.parquet")


def _write_single_tar(directory: Path, images: list[bytes]) -> None:
    with tarfile.open(directory / "a.tar", "w") as archive:
        for row, image_bytes in enumerate(images):
            for extension, content in (("jpg", image_bytes), ("txt", b"a photo"), ("json", b"{}")):
                header = tarfile.TarInfo(f"{row}.{extension}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def benchmark_export(directory: Path) -> None:
    """Time the export of one large Parquet row group, and of one large tar file."""
    images = [RNG.bytes(IMAGE_BYTES) for _ in range(IMAGE_COUNT)]
    writers = {"one_row_group": _write_single_row_group, "one_tar": _write_single_tar}
    for label, write_data in writers.items():
        (data_directory := directory / label).mkdir(parents=True)
        write_data(data_directory, images)
        run = write_synthetic_run(data_directory, [*map(compute_hash64, images)])
        measure_in_subprocess(label, "export", run, "--out", directory / "out", "--workers", 1)
        shutil.rmtree(directory / "out")


def benchmark_selection(directory: Path) -> None:
    """Time an export of many small rows, in which the selection dominates."""
    run = write_synthetic_run(write_caption_shards(directory / "captions", 200, 100_000))
    measure_in_subprocess(
        "20 million captions", "export", run, "--out", directory / "out", "--workers", 1
    )


def benchmark_similar(directory: Path) -> None:
    """Time `similar` for one row, and for entire runs, against a million rows."""
    large_data = write_caption_shards(directory / "large", 50, 20_000)
    large_run = write_synthetic_run(large_data, with_vectors=True)
    measure_in_subprocess(
        "1 against a million", "similar", large_run, "--shard", "0000.parquet", "--row", 0
    )
    for row_count in (1_000, 50_000):
        small_data = write_caption_shards(directory / str(row_count), 1, row_count)
        small_run = write_synthetic_run(small_data, with_vectors=True)
        measure_in_subprocess(
            f"{row_count:,} against a million", "similar", small_run, "--against", large_run
        )


def apply_edit(image_bytes: bytes, edit: ImageEdit) -> bytes:
    """Return the encoded image after `edit`."""
    image = Image.open(io.BytesIO(image_bytes)).convert("RGB")
    left, top = (round(side * (1 - edit.crop_fraction) / 2) for side in image.size)
    image = image.crop((left, top, image.width - left, image.height - top))
    image = image.resize((round(image.width * edit.scale), round(image.height * edit.scale)))
    image.save(buffer := io.BytesIO(), edit.image_format, quality=edit.quality)
    return buffer.getvalue()


def benchmark_leak_detection(directory: Path) -> None:
    """Count the edited training images that `similar --against` finds in a test set."""
    train_table = pq.read_table(DATA_DIRECTORY / "coco/part-0.parquet")[:400]
    test_table = pq.read_table(DATA_DIRECTORY / "coco/part-1.parquet")[:150]
    test_rows = test_table.select(["id", "image"]).to_pylist()
    for row, edit_name in zip(train_table.to_pylist(), [*EDITS] * IMAGES_PER_EDIT, strict=False):
        image_bytes = apply_edit(row["image"], EDITS[edit_name])
        test_rows.append({"id": f"{edit_name}:{row['id']}", "image": image_bytes})
    for split, table in (("train", train_table), ("test", pa.Table.from_pylist(test_rows))):
        (directory / split).mkdir(parents=True)
        pq.write_table(table, directory / split / "a.parquet")
        scanner.scan(
            directory / split,
            directory / f"{split}-run",
            reference=BUILTIN_REFERENCE.url,
            quiet=True,
        )
    match_counts = Counter[str]()
    pairs = scanner.similar(directory / "test-run", against=directory / "train-run")
    for pair in pairs.to_pylist():
        edit_name, _, original_id = pair["id"].partition(":")
        match_counts[edit_name if original_id == pair["other_id"] else "false pairs"] += 1
    print(
        {name: match_counts[name] for name in (*EDITS, "false pairs")},
        f"of {IMAGES_PER_EDIT} for each edit",
    )


BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "export": benchmark_export,
    "selection": benchmark_selection,
    "similar": benchmark_similar,
    "leaks": benchmark_leak_detection,
}


def main() -> None:
    match sys.argv[1:]:
        case ["time", label, *arguments]:  # from `measure_in_subprocess`
            print_resource_usage(label, *arguments)
        case [name, directory] if name in BENCHMARKS:
            BENCHMARKS[name](Path(directory).absolute())
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
