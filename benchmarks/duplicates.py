"""Duplicates that default scans find, and distinct images that they flag, beside a perceptual hash.

python -m benchmarks.duplicates DIRECTORY [--distinct DATA ...]
"""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps
from scipy.fft import dctn
from scipy.sparse.csgraph import connected_components

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from scanner.checks.corruptions.image import reencode_jpeg
from scripts.train_scorers import overlays

PHOTOS_PER_EDIT = 100
FIRST_PHOTO = 1_000  # the tolerances were chosen on earlier ones
MAX_HASH_DISTANCE = 10  # of 64 bits


def crop_randomly(image: Image.Image, rng: Random) -> Image.Image:
    """Keep 80% of the width and of the height."""
    width, height = (round(0.8 * side) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def add_border(image: Image.Image, rng: Random) -> Image.Image:
    """Add a frame, or pad to a square."""
    color = rng.choice(["white", "black"])
    if rng.random() < 0.5:
        return ImageOps.pad(image, (max(image.size),) * 2, color=color)
    return ImageOps.expand(image, round(rng.uniform(0.04, 0.15) * min(image.size)), color)


def add_watermark(image: Image.Image, rng: Random) -> Image.Image:
    """Add a tiled, central or corner mark, or a footer."""
    marks = overlays.draw_tiled_mark, overlays.draw_central_mark, overlays.draw_corner_mark
    return rng.choice([*marks, overlays.draw_footer])(image, rng)


EDITS: dict[str, Callable[[Image.Image, Random], Image.Image]] = {
    "half size, JPEG quality 30": lambda image, _: reencode_jpeg(image.reduce(2), 30),
    "mirrored and brightened": lambda image, _: ImageOps.mirror(
        ImageEnhance.Brightness(image).enhance(1.15)
    ),
    "cropped to 80%": crop_randomly,
    "border": add_border,
    "watermark": add_watermark,
}


def group_by_scan(files: Sequence[bytes], directory: Path) -> NDArray[np.int64]:
    """Return the row that each image's group keeps."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (data_path := directory / "data.parquet").exists():
        pq.write_table(pa.table({"image": files}), data_path, 100)
    scanner.scan(data_path, directory / "run", quiet=True)
    table = scanner.query(directory / "run", "SELECT row, kept_row FROM duplicates")
    kept_rows = np.arange(len(files))
    kept_rows[table["row"].to_numpy()] = table["kept_row"].to_numpy()
    return kept_rows


def group_by_hash(files: Sequence[bytes]) -> NDArray[np.int64]:
    """Return the first row of each image's connected component under pHash."""
    images = (Image.open(io.BytesIO(file)).convert("L") for file in files)
    pixels = [np.array(image.resize((32, 32), Image.Resampling.LANCZOS), float) for image in images]
    frequencies = dctn(pixels, axes=(1, 2))[:, :8, :8].reshape(len(files), -1)
    signs = np.where(frequencies > np.median(frequencies, 1, keepdims=True), 1.0, -1.0)
    labels = connected_components(signs @ signs.T >= 64 - 2 * MAX_HASH_DISTANCE)[1]
    return np.asarray(np.unique(labels, return_index=True)[1][labels])


def print_case(
    files: Sequence[bytes],
    directory: Path,
    measures: dict[str, Callable[[NDArray[np.int64]], float]],
) -> None:
    """Print each measure of the groups, for a scan and for the hash."""
    groups = group_by_scan(files, directory), group_by_hash(files)
    for name, measure in measures.items():
        print(f"{name:50}" + "".join(f"{measure(rows):11.1%}" for rows in groups), flush=True)


def measure_edits(directory: Path) -> None:
    """Scan COCO photos together with one edited copy of each."""
    photo_count = PHOTOS_PER_EDIT * len(EDITS)
    files = pq.read_table(DATA_DIRECTORY / "coco")["image"][FIRST_PHOTO:][:photo_count].to_pylist()
    edits = [*EDITS.values()]
    for index in range(photo_count):
        original = Image.open(io.BytesIO(files[index])).convert("RGB")
        copy = edits[index % len(edits)](original, Random(index))
        copy.save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())

    def build_measure(offset: int) -> Callable[[NDArray[np.int64]], float]:
        return lambda rows: float(np.equal(*rows.reshape(2, -1))[offset :: len(edits)].mean())

    measures = {f"found: {name}": build_measure(offset) for offset, name in enumerate(EDITS)}
    measures["flagged: distinct COCO photos"] = lambda rows: float(
        (rows[:photo_count] % photo_count != np.arange(photo_count)).mean()
    )
    print_case(files, directory, measures)


def measure_cifair(directory: Path) -> None:
    """Scan the pairs that people judged near-duplicates, among unique CIFAR-10 images."""
    table = pq.read_table(DATA_DIRECTORY / "real" / "duplicates.parquet")
    truths = table["truth"].to_numpy()
    (unique_rows,) = (truths == "unique").nonzero()
    pairs = np.array([(truths == name).nonzero()[0] for name in set(truths) - {"unique"}])
    measures: dict[str, Callable[[NDArray[np.int64]], float]] = {
        "found: ciFAIR pairs": lambda rows: float(np.equal(*rows[pairs.T]).mean()),
        "flagged: unique CIFAR-10 images": lambda rows: float(
            (rows[unique_rows] != unique_rows).mean()
        ),
    }
    print_case(table["image"].to_pylist(), directory, measures)


def measure_distinct(name: str, table: pa.Table, directory: Path) -> None:
    """Scan images that are all distinct. Identical files count once."""
    files = [*dict.fromkeys(table["image"].to_pylist())]
    print_case(
        files,
        directory / name,
        {f"flagged: {len(files)} {name}": lambda rows: float((rows != range(len(rows))).mean())},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the runs; empty it after a change")
    parser.add_argument(
        "--distinct", type=Path, nargs="+", default=[], help="Parquet files of distinct images"
    )
    options = parser.parse_args()
    if not DATA_DIRECTORY.exists():
        sys.exit(MISSING_DATA_MESSAGE)
    print(f"{'':50}{'shardscan':>11}{'pHash':>11}")
    measure_edits(options.directory / "edits")
    measure_cifair(options.directory / "cifair")
    graphics = pq.read_table(
        DATA_DIRECTORY / "real" / "content-types.parquet",
        filters=[("truth", "in", ["chart", "document"])],
    )
    measure_distinct("charts and receipts", graphics, options.directory)
    for path in options.distinct:
        measure_distinct(path.stem, pq.read_table(path), options.directory)


if __name__ == "__main__":
    main()
