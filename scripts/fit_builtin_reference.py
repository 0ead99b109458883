"""Fit the built-in reference: python scripts/fit_builtin_reference.py COCO_SHARDS

COCO_SHARDS holds original images of COCO val2017 (Lin et al.), each with its first caption. Half
are downscaled and re-encoded, because users' images come in all sizes. Only statistics are stored:
where a reference would store rows' embeddings, this one stores cluster centroids.
"""

import io
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from scipy.cluster.vq import kmeans2
from torch import Tensor

from scanner.checks.corruptions.benign_augmentations import RESAMPLING_FILTERS
from scanner.checks.reference.config import FitOptions
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.data.columns import ColumnOptions
from scanner.models.weights import DEFAULT_CPU_MODEL, PINNED_MODELS
from scanner.pipeline.context import open_pipeline
from scanner.pipeline.stages.fit_reference import ReferenceFitter
from scanner.pipeline.stages.index import index_dataset
from scanner.utils.logging import log_to_stderr

CLUSTER_COUNT = 300
MIN_CLUSTER_SIZE = 4


def compute_centroids(vectors_NW: Tensor) -> Tensor:
    """Return the normalized k-means centroids of clusters with at least `MIN_CLUSTER_SIZE` rows."""
    centroids, labels = map(
        torch.from_numpy, kmeans2(vectors_NW, CLUSTER_COUNT, minit="points", seed=0)
    )
    is_large = labels.bincount(minlength=CLUSTER_COUNT) >= MIN_CLUSTER_SIZE
    return torch.nn.functional.normalize(centroids[is_large]).half()


def augment_image(image_bytes: bytes, rng: Random) -> bytes:
    """With probability 0.5, downscale the image and encode it in a random format."""
    if rng.random() < 0.5:
        return image_bytes
    size = rng.choice([224, 256, rng.randint(160, 400)])
    original = Image.open(io.BytesIO(image_bytes))
    image = ImageOps.cover(original, (size, size), rng.choice(RESAMPLING_FILTERS))
    image_format = rng.choice(["JPEG", "JPEG", "JPEG", "WEBP", "PNG"])
    image.save(buffer := io.BytesIO(), image_format, quality=rng.randint(70, 95))
    return buffer.getvalue()


def fit_reference(shards_path: str, scratch_directory: Path) -> Reference:
    """Fit a reference on an augmented copy of the shards."""
    rows, rng = pq.read_table(shards_path, columns=["image", "caption"]).to_pylist(), Random(0)
    augmented_rows = [row | {"image": augment_image(row["image"], rng)} for row in rows]
    data_path = scratch_directory / "varied.parquet"
    pq.write_table(pa.Table.from_pylist(augmented_rows), data_path, row_group_size=100)
    with open_pipeline(
        data_path, scratch_directory / "out", metadata_names=[], device="cpu", worker_count=1
    ) as context:
        dataset, model = index_dataset(context, ColumnOptions()), PINNED_MODELS[DEFAULT_CPU_MODEL]
        context.start_workers(dataset, model, dataset.row_count)
        fit_options = FitOptions().apply_defaults(has_gpu=False)
        fitter = ReferenceFitter(
            context, dataset, model, context.output_directory, fit_options, ColumnOptions()
        )
        return replace(fitter.fit(compute_centroids), sample_key="")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with log_to_stderr(), tempfile.TemporaryDirectory() as directory:
        reference = fit_reference(sys.argv[1], Path(directory))
    reference.save(BUILTIN_REFERENCE)
    print(f"Wrote {BUILTIN_REFERENCE}, fingerprint {reference.fingerprint}.")


if __name__ == "__main__":
    main()
