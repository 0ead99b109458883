"""Indexing time for many shards and files, and a worker's peak memory on very large files.

It uses a tiny model instead of CLIP, so that reading dominates both time and memory.
"""

import io
import json
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import scanner
from benchmarks.layouts import Files, write_files
from benchmarks.monitoring import measure_command
from benchmarks.scan_memory import write_shards
from benchmarks.tiny_model import save_tiny_model
from scanner.data.columns import ColumnOptions
from scanner.pipeline.context import open_pipeline
from scanner.pipeline.stages.index import index_dataset

LARGE_FILE_BYTES = 3_000_000_000
ROW_GROUP_COUNT = 3


def generate_images(image_count: int, image_size_bytes: int = 0) -> Iterator[bytes]:
    """Yield small JPEGs, each padded to `image_size_bytes` with incompressible bytes."""
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
    image.save(buffer := io.BytesIO(), "JPEG")
    for _ in range(image_count):
        yield buffer.getvalue() + rng.bytes(max(image_size_bytes - buffer.tell(), 0))


def write_tars(
    directory: Path, tar_count: int, rows_per_tar: int, image_size_bytes: int = 0
) -> None:
    """Write WebDataset tar files with an image, a JSON and a text member per row."""
    for tar_index in range(tar_count):
        with tarfile.open(directory / f"{tar_index:05}.tar", "w") as archive:
            for row, image_bytes in enumerate(generate_images(rows_per_tar, image_size_bytes)):
                members = {"jpg": image_bytes, "json": b"{}", "txt": b"a photo %d" % row}
                for extension, content in members.items():
                    header = tarfile.TarInfo(f"{row:09}.{extension}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))


def write_large_tar(directory: Path, image_size_bytes: int) -> None:
    """Write one tar file of about `LARGE_FILE_BYTES`."""
    write_tars(directory, 1, LARGE_FILE_BYTES // image_size_bytes, image_size_bytes)


def write_large_parquet(directory: Path, image_size_bytes: int) -> None:
    """Write one file of about `LARGE_FILE_BYTES`, with pyarrow's default 1,024 images per page."""
    row_count = LARGE_FILE_BYTES // image_size_bytes // ROW_GROUP_COUNT
    table = pa.table(
        {
            "image": list(generate_images(row_count, image_size_bytes)),
            "caption": [str(row) for row in range(row_count)],
        }
    )
    with pq.ParquetWriter(directory / "large.parquet", table.schema) as writer:
        for _ in range(ROW_GROUP_COUNT):
            writer.write_table(table)


def write_image_directories(
    directory: Path, image_count: int, images_per_directory: int, *, use_jsonl: bool = False
) -> None:
    """Write image files, with captions in sidecar text files or in one `metadata.jsonl`."""
    image_bytes, lines = next(generate_images(1)), []
    for index in range(image_count):
        path = directory / f"{index // images_per_directory}/{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image_bytes)
        if use_jsonl:
            record = {"file_name": str(path.relative_to(directory)), "text": "a cat"}
            lines.append(json.dumps(record))
        else:
            path.with_suffix(".txt").write_text("a cat")
    if use_jsonl:
        (directory / "metadata.jsonl").write_text("\n".join(lines))


def write_coco(directory: Path, image_count: int = 118_287) -> None:
    """Write COCO's training set with five captions per image, and its 860,000 other annotations."""
    image_bytes = next(generate_images(1))
    images = [
        {"license": 1, "file_name": f"{index:012}.jpg", "height": 480, "width": 640, "id": index}
        | dict.fromkeys(["coco_url", "flickr_url"], f"http://images.example/{index:012}.jpg")
        for index in range(image_count)
    ]
    captions = [
        {
            "image_id": index % image_count,
            "id": index,
            "caption": f"Photo {index} of a dog on a sofa.",
        }
        for index in range(5 * image_count)
    ]
    instances = [{"segmentation": [[123.45] * 56], "image_id": 0, "category_id": 1}] * 860_000
    files: Files = {f"train2017/{image['file_name']}": image_bytes for image in images}
    for name, annotations in (("captions", captions), ("instances", instances)):
        document = {"images": images, "annotations": annotations}
        files[f"annotations/{name}_train2017.json"] = json.dumps(document)
    write_files(directory, files)


def write_zipped_coco(directory: Path) -> None:
    """Write the same as two ZIP files, as COCO is downloaded."""
    write_coco(directory)
    for name in ("train2017", "annotations"):
        shutil.make_archive(str(directory / name), "zip", directory, name)
        shutil.rmtree(directory / name)


def write_delta_table(directory: Path, file_count: int = 10_000) -> None:
    """Write a table with column mapping, which has one file of ten rows per partition."""
    import deltalake

    rows = range(10 * file_count)
    table = pa.table(
        {
            "image": list(generate_images(len(rows))),
            "caption": [f"a photo {row}" for row in rows],
            "day": [row // 10 for row in rows],
        }
    )
    configuration = {"delta.columnMapping.mode": "name"}
    for offset in range(0, len(rows), 5_000):  # the writer keeps a file open for each partition
        deltalake.write_deltalake(
            directory,
            table[offset : offset + 5_000],
            mode="append",
            partition_by=["day"],
            configuration=configuration,
        )


DatasetWriter = Callable[[Path], None]
INDEXING_CASES: dict[str, DatasetWriter] = {
    "10,000 Parquet shards": lambda directory: write_shards(directory / "shards", 100_000, 10_000),
    "10,000 tars of 10 rows": partial(write_tars, tar_count=10_000, rows_per_tar=10),
    "200,000 images and captions": partial(
        write_image_directories, image_count=200_000, images_per_directory=200_000
    ),
    "the same in 50,000 directories": partial(
        write_image_directories, image_count=200_000, images_per_directory=4
    ),
    "200,000 images, metadata.jsonl": partial(
        write_image_directories, image_count=200_000, images_per_directory=1_000, use_jsonl=True
    ),
    "COCO, 591,435 captions": write_coco,
    "the same in two ZIP files": write_zipped_coco,
    "Delta table of 10,000 files": write_delta_table,
}
LARGE_FILE_CASES: dict[str, DatasetWriter] = {
    "baseline: a small file": partial(write_tars, tar_count=1, rows_per_tar=600),
    "tar, 160 kB images": partial(write_large_tar, image_size_bytes=160_000),
    "tar, 3 MB images": partial(write_large_tar, image_size_bytes=3_000_000),
    "Parquet, 160 kB images": partial(write_large_parquet, image_size_bytes=160_000),
    "Parquet, 1 MB images": partial(write_large_parquet, image_size_bytes=1_000_000),
}


def measure_indexing_seconds(data_directory: Path, output_directory: Path) -> float:
    """Return the time to list and index a dataset."""
    start_time = time.perf_counter()
    with open_pipeline(
        data_directory, output_directory, metadata_names=[], device="cpu", worker_count=None
    ) as context:
        index_dataset(context, ColumnOptions())
    return time.perf_counter() - start_time


def iter_cases(
    cases: dict[str, DatasetWriter], scratch_directory: Path
) -> Iterator[tuple[str, Path, Path]]:
    """Yield each case's label, data directory and run directory, and delete them afterward."""
    for label, write_dataset in cases.items():
        (data_directory := scratch_directory / "case/data").mkdir(parents=True)
        write_dataset(data_directory)
        yield label, data_directory, scratch_directory / "case/run"
        shutil.rmtree(data_directory.parent)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        print(f"{'Indexing':36} first s cached s  --dry-run s    MB")
        for label, data, run in iter_cases(INDEXING_CASES, scratch_directory):
            first_seconds = measure_indexing_seconds(data, run)
            cached_seconds = measure_indexing_seconds(data, run)
            seconds, megabytes, *_ = measure_command("scan", data, "--dry-run")
            print(
                f"{label:36}{first_seconds:8.1f}{cached_seconds:9.1f}{seconds:13.1f}{megabytes:6}",
                flush=True,
            )

        sample, reference = scratch_directory / "sample", scratch_directory / "reference"
        write_shards(sample, 400, 1)
        model = save_tiny_model(scratch_directory / "model")
        scanner.fit(sample, reference, model=model, device="cpu", quiet=True)
        print(f"\n{'3 GB in one file, on 2 workers':36}  scan s  largest worker MB")
        options = ("--reference", reference, "--device", "cpu", "--no-duplicates", "--quiet")
        for label, data, run in iter_cases(LARGE_FILE_CASES, scratch_directory):
            seconds, _, worker_megabytes, _ = measure_command(
                "scan", data, "--out", run, "--workers", 2, *options
            )
            print(f"{label:36}{seconds:8.0f}{worker_megabytes:19}", flush=True)


if __name__ == "__main__":
    main()
