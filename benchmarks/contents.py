"""Shards of the full-size COCO images, unchanged or converted to other formats and sizes."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.baselines import DATA_DIRECTORY

ROWS_PER_SHARD = 9_600
LARGE_SIZE, TILES_PER_SIDE, LARGE_IMAGE_COUNT = (4_000, 3_000), 6, 8
RowDicts = list[dict[str, Any]]


def _encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    image.convert("RGB").save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def _map_images(transform: Callable[[Image.Image], bytes]) -> Callable[[RowDicts], RowDicts]:
    return lambda rows: [x | {"image": transform(Image.open(io.BytesIO(x["image"])))} for x in rows]


def _build_mosaics(rows: RowDicts) -> RowDicts:
    """Tile images, since an upscaled one would decode faster than a real camera image."""
    converted, (width, height) = [], (length // TILES_PER_SIDE + 1 for length in LARGE_SIZE)
    for start in range(LARGE_IMAGE_COUNT):
        mosaic = Image.new("RGB", LARGE_SIZE)
        for index, row in enumerate(rows[start * TILES_PER_SIDE :][: TILES_PER_SIDE**2]):
            tile = Image.open(io.BytesIO(row["image"])).resize((width, height))
            mosaic.paste(tile, (index % TILES_PER_SIDE * width, index // TILES_PER_SIDE * height))
        converted.append(rows[start] | {"image": _encode_image(mosaic, "JPEG", quality=92)})
    return converted


def _build_long_captions(rows: RowDicts) -> RowDicts:
    captions = [row["caption"] for row in rows] * 2
    return [row | {"caption": " ".join(captions[index:][:30])} for index, row in enumerate(rows)]


CONTENTS: dict[str, Callable[[RowDicts], RowDicts]] = {
    "photos": list,
    "quality-90": _map_images(lambda image: _encode_image(image, "JPEG", quality=90)),
    "tiny": _map_images(lambda image: _encode_image(image.resize((32, 32)), "JPEG")),
    "12-megapixel": _build_mosaics,
    "png": _map_images(lambda image: _encode_image(image, "PNG")),
    "webp": _map_images(lambda image: _encode_image(image, "WEBP", quality=85)),
    "long-captions": _build_long_captions,
}


def write_shards(directory: Path, row_count: int, content: str) -> None:
    """Write `row_count` rows by repetition. Neither shardscan nor the peer caches an image."""
    originals = pq.read_table(
        DATA_DIRECTORY / "coco-full", columns=["image", "caption"]
    ).to_pylist()
    converted = pa.Table.from_pylist(CONTENTS[content](originals))
    directory.mkdir()
    for start in range(0, row_count, ROWS_PER_SHARD):
        size, path = min(ROWS_PER_SHARD, row_count - start), directory / f"{start:09}.parquet"
        if start and size == ROWS_PER_SHARD:  # avoids writing gigabytes, so ids repeat too
            path.hardlink_to(directory / f"{0:09}.parquet")
            continue
        table = pa.concat_tables([converted] * (size // len(converted) + 1)).slice(0, size)
        ids = pa.array([f"{row:09}" for row in range(size)])
        pq.write_table(table.append_column("id", ids), path, len(converted), use_dictionary=False)
