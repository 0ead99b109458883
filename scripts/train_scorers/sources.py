"""Reads the labelled sources, and lists the training examples that they give."""

import math
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import pyarrow.parquet as pq
from PIL import Image

from scanner.data.decoding.decoder import decode_image
from scripts.train_scorers.variants import VARIANTS, prepare_for_mark

# The value of a label for which a source has no column. A null in a column is unknown.
DEFAULT_LABELS = {
    "content_type": None,
    "generator": "none",
    "is_blurred": False,
    "is_watermarked": False,
    "is_product": False,
    "weight": 1,  # in the head for generated images
}
PICTORIAL_TYPES = (None, "photo", "illustration")


class ExampleSet(NamedTuple):
    """One variant of a source's rows, in an order of which a smaller set is a prefix."""

    source: str
    variant: str
    rows: list[dict[str, Any]]

    def render_image(self, index: int, *, is_center_crop: bool) -> Image.Image:
        """Return the image of the example at `index`, which is the same in every call."""
        row = self.rows[index]
        image = decode_image(row["image"])
        if not isinstance(image, Image.Image):
            raise ValueError(f"The image {row['id']!r} of {self.source} is {image}.")
        if (variant := VARIANTS[self.variant]).is_marked:
            image = prepare_for_mark(image, is_center_crop=is_center_crop)
        return variant.transform(image, Random(f"{self.variant} {row['id']}"))


def read_source(path: Path) -> list[dict[str, Any]]:
    """Return a source's rows, each with all labels and a `group` that cross-validation keeps."""
    rows = pq.read_table(path).to_pylist()
    return [DEFAULT_LABELS | {"source": path.stem, "group": row["id"]} | row for row in rows]


def list_example_sets(directory: Path, fraction: float) -> Iterator[ExampleSet]:
    """Yield the examples of each Parquet file in `directory`.

    Args:
        directory: The sources.
        fraction: The fraction of the examples to use. A source of real defects or of a rare content
            type gives twice as many.
    """
    for path in sorted(directory.glob("*.parquet")):
        rows = read_source(path)
        has_defects = any(row["is_blurred"] or row["is_watermarked"] for row in rows)
        is_pictorial = all(row["content_type"] in PICTORIAL_TYPES for row in rows)
        for name, variant in VARIANTS.items():
            if name == "plain" or (is_pictorial and not has_defects):
                shuffled = Random(f"{path.stem} {name}").sample(rows, len(rows))
                share = variant.fraction * min(
                    fraction * (1 + (has_defects or not is_pictorial)), 1
                )
                selected = shuffled[: math.floor(len(rows) * share + 0.5)]
                if selected:
                    labels = variant.labels | {"variant": name}
                    yield ExampleSet(path.stem, name, [row | labels for row in selected])
