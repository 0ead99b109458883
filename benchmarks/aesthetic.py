"""Compares `aesthetic_score` with LAION's head applied to open_clip's float32 embeddings."""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE, load_paper_reference
from scanner.checks.reference.store import BUILTIN_REFERENCE
from scanner.models.clip.loading import load_open_clip
from scanner.models.heads.aesthetic import PUBLISHED_HEADS
from scanner.models.weights import PINNED_MODELS, Precision
from scanner.schema import Floats
from scanner.storage.location import Location

TOLERANCE = 0.02


def read_images(web_row_count: int) -> pa.Table:
    """Return the original COCO photos, and the first web images."""
    coco = pq.read_table(DATA_DIRECTORY / "coco-full", columns=["image"])
    web = pq.read_table(DATA_DIRECTORY / "real/web.parquet", columns=["image"])
    return pa.concat_tables([coco, web[:web_row_count].cast(coco.schema)])


@torch.inference_mode()
def compute_expected_scores(model_name: str, head_file: Path, images: pa.Table) -> Floats:
    """Apply the head as its README does, after open_clip's own transform and forward pass."""
    model, transform, _ = load_open_clip(PINNED_MODELS[model_name])
    embeddings = torch.cat(
        [
            model.encode_image(
                torch.stack(
                    [transform(Image.open(io.BytesIO(data))) for data in batch[0].to_pylist()]
                ),
                normalize=True,
            )
            for batch in images.to_batches(16)
        ]
    )
    head = torch.nn.Linear(embeddings.shape[1], 1)
    head.load_state_dict(torch.load(head_file, weights_only=True))
    return np.asarray(head(embeddings)[:, 0].double().numpy())


def compute_scores(
    directory: Path, reference: Location, head_file: Path, images: pa.Table, precision: Precision
) -> Floats:
    """Scan `images` into a run in `directory`, and return its `aesthetic_score`."""
    data, run = directory / "images.parquet", directory / f"run-{precision}"
    pq.write_table(images, data)
    scanner.scan(
        data, run, reference=reference.url, precision=precision, duplicates=False, quiet=True
    )
    scanner.score(run, aesthetic=head_file, quiet=True)
    return np.asarray(scanner.query(run, "SELECT aesthetic_score FROM scores ORDER BY row")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["ViT-B-32", "ViT-L-14"], default="ViT-B-32")
    parser.add_argument("--precision", action="append", help="default: auto and float32")
    parser.add_argument("--web-rows", type=int, default=204)
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    head_file = DATA_DIRECTORY / "heads" / PUBLISHED_HEADS[options.model].file_name
    images = read_images(options.web_rows)
    expected = compute_expected_scores(options.model, head_file, images)
    print(f"{len(images)} images, whose scores have a standard deviation of {expected.std():.2f}")
    with tempfile.TemporaryDirectory() as name:
        directory, reference = Path(name), BUILTIN_REFERENCE
        if options.model == "ViT-L-14":
            load_paper_reference().save(reference := Location.parse(directory / "reference"))
        for precision in options.precision or ["auto", "float32"]:
            errors = np.abs(
                compute_scores(directory, reference, head_file, images, precision) - expected
            )
            print(
                f"{precision}: median error {np.median(errors):.4f}, worst {errors.max():.4f}, "
                f"{(errors <= TOLERANCE).mean():.1%} within {TOLERANCE}",
                flush=True,
            )


if __name__ == "__main__":
    main()
