"""Recall and false alarms of `pair_mismatch` on captions in other languages.

Each image is scanned with its caption in each language, and with that of another image.
"""

import argparse
import gzip
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE

# By language, and then by the id of an image in the benchmark data.
Captions = dict[str, dict[str, str]]
DEVELOPMENT_IMAGE_COUNT = 100  # the first Flickr images, on which the check was designed
SQL = """
SELECT split_part(id, '/', 1) AS source, split_part(id, '/', 2) AS language,
       count(*) // 2 AS image_count,
       avg(is_flagged) FILTER (id LIKE '%/wrong') AS recall,
       avg(is_flagged) FILTER (id LIKE '%/right') AS false_alarms
FROM (SELECT id, list_contains(reasons, 'pair_mismatch')::INT AS is_flagged FROM audit)
GROUP BY ALL ORDER BY ALL"""


def read_flickr_captions(multi30k: Path, flickr8kcn: Path) -> Captions:
    """Return Multi30k's captions in four languages, and Flickr8k-CN's first in Chinese."""
    captions: Captions = defaultdict(dict)
    names = (multi30k / "data/task1/image_splits/train.txt").read_text().split()
    for language in ("en", "de", "fr", "cs"):
        data = gzip.decompress((multi30k / f"data/task1/raw/train.{language}.gz").read_bytes())
        lines = data.decode().strip().split("\n")
        captions[language] = dict(zip((Path(name).stem for name in names), lines, strict=True))
    for line in (flickr8kcn / "data/flickr8kzhc.caption.txt").read_text("utf-8-sig").splitlines():
        captions["zh"].setdefault(line.partition("_")[0], line.partition(" ")[2])
    return captions


def read_xtd10_captions(directory: Path) -> Captions:
    """Return XTD10's captions in eleven languages."""
    names = (directory / "XTD10/test_image_names.txt").read_text().split()
    ids = [Path(name).stem.rpartition("_")[2] for name in names]
    return {
        path.stem[-2:].replace("jp", "ja"): dict(
            zip(ids, path.read_text("utf-8").strip().split("\n"), strict=True)
        )
        for path in sorted(directory.glob("*/test_1kcaptions_*.txt"))
    }


def read_images(name: str, captions: Captions) -> dict[str, bytes]:
    """Return, by id, the images of a benchmark set that have a caption in every language."""
    rows = pq.read_table(DATA_DIRECTORY / name, columns=["id", "image"]).to_pylist()
    images = {row["id"].partition("_")[0]: row["image"] for row in rows}
    return {
        image_id: image
        for image_id, image in images.items()
        if all(image_id in texts for texts in captions.values())
    }


def build_rows(
    source: str, images: dict[str, bytes], captions: Captions, indices: slice
) -> list[dict[str, Any]]:
    """Pair each image at `indices` with its own captions, and with those of the previous one."""
    ids = [*images][indices]
    return [
        {
            "id": f"{source}/{language}/{image_id}/{truth}",
            "image": images[image_id],
            "caption": texts[caption_id],
        }
        for language, texts in captions.items()
        for index, image_id in enumerate(ids)
        for truth, caption_id in (("right", image_id), ("wrong", ids[index - 1]))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="a reference that was fitted on English captions")
    parser.add_argument("--multi30k", type=Path, required=True, help="multi30k/dataset")
    parser.add_argument("--flickr8kcn", type=Path, required=True, help="li-xirong/flickr8kcn")
    parser.add_argument("--xtd10", type=Path, required=True, help="the repository of XTD10")
    parser.add_argument("--images", type=int, default=200, help="the number of Flickr images")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    captions = read_flickr_captions(options.multi30k, options.flickr8kcn)
    indices = slice(DEVELOPMENT_IMAGE_COUNT, DEVELOPMENT_IMAGE_COUNT + options.images)
    rows = build_rows("Flickr", read_images("flickr", captions), captions, indices)
    captions = read_xtd10_captions(options.xtd10)
    rows += build_rows("XTD10", read_images("coco", captions), captions, slice(None))
    with tempfile.TemporaryDirectory() as directory:
        data, run = Path(directory, "data.parquet"), Path(directory, "run")
        pq.write_table(pa.Table.from_pylist(rows), data, row_group_size=100)
        scanner.scan(data, run, reference=options.reference, duplicates=False, quiet=True)
        results = scanner.query(run, SQL).to_pylist()
    print(f"{'':12}{'images':>8}{'recall':>8}{'false alarms':>14}")
    for source, language, image_count, recall, false_alarms in map(dict.values, results):
        print(f"{source:8}{language:4}{image_count:8}{recall:8.1%}{false_alarms:14.1%}")


if __name__ == "__main__":
    main()
