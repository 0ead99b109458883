"""Writes any number of distinct 640×480 JPEGs, each a mosaic of four of the COCO images."""

import io
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from benchmarks.baselines import DATA_DIRECTORY

TILE_WIDTH, TILE_HEIGHT = 320, 240
SHARD_ROWS, ROW_GROUP_ROWS = 2_500, 100
JPEG_QUALITY = 90


def write_mosaics(directory: Path, row_count: int) -> None:
    """Write `row_count` rows as Parquet shards. A caption joins those of the top two tiles."""
    directory.mkdir(parents=True)
    shards = [range(row_count)[start:][:SHARD_ROWS] for start in range(0, row_count, SHARD_ROWS)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write_shard, directory), shards))


@cache
def _load_tiles() -> list[tuple[Image.Image, str]]:
    return [
        (
            ImageOps.fit(Image.open(io.BytesIO(row["image"])), (TILE_WIDTH, TILE_HEIGHT)),
            row["caption"],
        )
        for row in pq.read_table(DATA_DIRECTORY / "coco", columns=["image", "caption"]).to_pylist()
    ]


def _write_shard(directory: Path, row_indices: range) -> None:
    rows, mosaic = [], Image.new("RGB", (2 * TILE_WIDTH, 2 * TILE_HEIGHT))
    for row_index in row_indices:
        tiles, captions = zip(*Random(row_index).sample(_load_tiles(), 4), strict=True)
        for index, tile in enumerate(tiles):
            mosaic.paste(tile, (index % 2 * TILE_WIDTH, index // 2 * TILE_HEIGHT))
        mosaic.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        caption = " ".join(captions[:2])
        rows.append({"id": f"{row_index:09}", "image": file.getvalue(), "caption": caption})
    path = directory / f"{row_indices.start:09}.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path, ROW_GROUP_ROWS, use_dictionary=False)
