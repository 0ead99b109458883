"""Archive the files that a release writes, for the golden tests to open with later releases.

Run it from a checkout of the release, with the archive's path as its argument. Stored files hold
absolute paths and modification times, so they are written to, and restored at, one fixed directory.
"""

import io
import os
import shutil
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image, ImageFilter

import scanner
from benchmarks.tiny_model import save_tiny_model
from scanner.utils.progress import Progress

GOLDEN_DIRECTORY = Path("/tmp/shardscan-golden")
VIEWS = ("audit", "duplicates", "boilerplate", "reconstructions", "shards", "embeddings")
WORDS = ("a", "the", "dog", "cat", "red", "blue", "runs", "sits", "on", "near", "field", "street")
ROWS_PER_SHARD = 160


def write_model(directory: Path) -> Path:
    """Write the tiny model with a periodic token table, which compresses to almost nothing."""
    path = save_tiny_model(directory) / "open_clip_model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    table = weights["token_embedding.weight"]
    weights["token_embedding.weight"] = table[torch.arange(len(table)) % 251]
    safetensors.torch.save_file(weights, path)
    return directory


def write_shard(path: Path, seed: int) -> None:
    """Write random rows, including a truncated file, a blurred image and a duplicate."""
    generator, rows = np.random.default_rng(seed), []
    for index in range(ROWS_PER_SHARD):
        pixels = generator.integers(0, 256, (5, 5, 3), np.uint8)
        image = (
            Image.fromarray(pixels).resize((32, 24)).filter(ImageFilter.BoxBlur(9 * (index == 5)))
        )
        image.save(buffer := io.BytesIO(), "JPEG")
        caption = " ".join(generator.choice(WORDS, 2 + index % 9))
        row = {"id": f"{seed}-{index}", "caption": caption, "label": index % 2, "rank": index}
        rows.append(row | {"image": buffer.getvalue()[: 700 if index == 3 else None]})
    rows[-1]["image"] = rows[0]["image"]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    os.utime(path, (seconds := int(time.time()), seconds))  # tar stores integer seconds exactly


def write_interrupted_scan(run: Path, progress_label: str, model: Path) -> None:
    """Interrupt a scan, as Ctrl-C would, after the first rows of the stage with this label."""
    original_advance = Progress.advance

    def raise_interrupt(progress: Progress, count: int, *, waiting: bool = False) -> None:
        if count and progress._label == progress_label:
            raise KeyboardInterrupt
        original_advance(progress, count, waiting=waiting)

    with patch.object(Progress, "advance", raise_interrupt), suppress(KeyboardInterrupt):
        scanner.scan(GOLDEN_DIRECTORY / "data", run, model=model, sample_rows=300, workers=1)


def write_views(run: Path, name: str) -> None:
    """Store the sorted rows of each view in `expected/NAME/`."""
    (directory := GOLDEN_DIRECTORY / "expected" / name).mkdir(parents=True)
    for view in VIEWS:
        pq.write_table(
            scanner.query(run, f"FROM {view} ORDER BY ALL"), directory / f"{view}.parquet"
        )


def main() -> None:
    shutil.rmtree(GOLDEN_DIRECTORY, ignore_errors=True)
    model, data, run = (
        write_model(GOLDEN_DIRECTORY / "model"),
        GOLDEN_DIRECTORY / "data",
        GOLDEN_DIRECTORY / "run",
    )
    (classes := GOLDEN_DIRECTORY / "classes.txt").write_text("cat\ndog\n")
    for seed in (0, 1):
        write_shard(data / f"{seed}.parquet", seed)
    scanner.fit(data, GOLDEN_DIRECTORY / "reference", model=model, classes=classes, workers=1)
    scanner.nightly(data, run, reference=GOLDEN_DIRECTORY / "reference", keep="rank", workers=1)
    write_shard(data / "2.parquet", 2)
    scanner.nightly(data, run, workers=1)
    scanner.export(run, GOLDEN_DIRECTORY / "export", workers=1)
    write_views(run, "run")
    write_views(min((run / "nights").iterdir()), "first-night")

    write_interrupted_scan(GOLDEN_DIRECTORY / "interrupted-fit", "Fitting", model)
    write_interrupted_scan(GOLDEN_DIRECTORY / "interrupted-scan", "Scanning", model)
    scanner.scan(data, GOLDEN_DIRECTORY / "uninterrupted", model=model, sample_rows=300, workers=1)
    write_views(GOLDEN_DIRECTORY / "uninterrupted", "resumed")
    shutil.rmtree(GOLDEN_DIRECTORY / "uninterrupted")
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        archive.add(GOLDEN_DIRECTORY, ".")


if __name__ == "__main__":
    main()
