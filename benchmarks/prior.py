"""The AUROC of the `pixels` latent's error, beside its two terms, raw error and the `clip` latent.

The design was chosen on the even rows of each test set, so the odd rows are scored.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image, ImageOps

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from benchmarks.ood import METRICS, Values, read_column, read_raw_embeddings
from scanner.checks.reference.store import Reference
from scanner.models.clip.embedder import Embedder
from scanner.models.diffusion.factory import build_reconstructor
from scanner.models.diffusion.pixel_reconstructor import PixelReconstructor
from scanner.schema import to_vector_column
from scanner.storage.location import Location

OOD_SETS = ("textures", "plants", "scenes", "renditions")
CIFAR_FIT_ROWS, CIFAR_SIZE, CIFAR_JPEG_QUALITY = 600, 32, 75
TEST_ROWS = 300


def read_images(name: str) -> list[bytes]:
    images: list[bytes] = pq.read_table(DATA_DIRECTORY / name)["image"].to_pylist()
    return images


def shrink_like_cifar(image_bytes: bytes) -> bytes:
    image = ImageOps.fit(Image.open(io.BytesIO(image_bytes)), (CIFAR_SIZE, CIFAR_SIZE))
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=CIFAR_JPEG_QUALITY)
    return buffer.getvalue()


def read_sets(name: str) -> tuple[list[bytes], list[list[bytes]]]:
    """Return the images to fit on, and the in-distribution test set followed by `OOD_SETS`."""
    ood_sets = [*map(read_images, OOD_SETS)]
    if name == "imagenet":
        test_images = read_images("imagenet-test")
        indices = np.linspace(0, len(test_images) - 1, TEST_ROWS).astype(int)  # all classes
        return read_images("imagenet-fit"), [[test_images[index] for index in indices], *ood_sets]
    images = read_images("real/labels.parquet")
    shrunk_sets = [[*map(shrink_like_cifar, ood_set)] for ood_set in ood_sets]
    return images[:CIFAR_FIT_ROWS], [images[CIFAR_FIT_ROWS:][:TEST_ROWS], *shrunk_sets]


def write_images(path: Path, images: list[bytes]) -> Path:
    if not path.exists():  # a rewritten shard would be scanned again
        pq.write_table(pa.table({"image": images}), path)
    return path


def compute_scores(directory: Path, images: list[bytes]) -> dict[str, Values]:
    """Score `images` against the reference in `directory`. A scan would store only their sum."""
    reference = Reference.load(Location.parse(directory / "reference"))
    stored = reference.denoiser
    assert stored
    replace(reference, denoiser=None).save(clip_reference := Location.parse(directory / "clip"))
    data, run = write_images(directory / "test.parquet", images), directory / "run"
    scanner.scan(data, run, reference=clip_reference.url, duplicates=False, device="cpu")

    thread_count, embeddings_ND = len(os.sched_getaffinity(0)), read_raw_embeddings(run)
    embedder = Embedder(reference.model, torch.device("cpu"), thread_count)
    embedder.verify_path(reference.whitenings)
    reconstructor = build_reconstructor(
        stored.config, embedder, embeddings_ND.shape[1], thread_count, for_training=False
    )
    assert isinstance(reconstructor, PixelReconstructor)
    reconstructor.load_weights(safetensors.torch.load(stored.read_weights()))
    encode_image = stored.config.input_spec.encode_image
    columns = {
        "picture": [encode_image(Image.open(io.BytesIO(image))) for image in images],
        "image_embedding": to_vector_column(embeddings_ND, np.ones(len(images), bool)),
        "image_digest": read_column(run, "image_digest"),
    }
    start_time = time.process_time()
    rows = reconstructor.measure_rows(pa.table(columns))
    print(f"{(time.process_time() - start_time) / len(images):.2f} CPU seconds per row")
    pixel_terms, feature_terms = reconstructor.error_model.compute_terms(rows)
    return {
        "Raw error": rows.pixel_errors_N.numpy(),
        "Error given complexity": pixel_terms.numpy(),
        "Error in CLIP's features": feature_terms.numpy(),
        "`recon_error`": reconstructor.error_model.compute_errors(rows).numpy(),
        "The `clip` latent": read_column(run, "recon_error").to_numpy(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=["cifar", "imagenet"], default="cifar")
    parser.add_argument("--prior", help="without it, the denoiser is trained from scratch")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--out", type=Path, help="keeps the reference, and reuses one in it")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    fit_images, test_sets = read_sets(options.set)
    test_sets = [images[1::2] for images in test_sets]
    with tempfile.TemporaryDirectory() as scratch_directory:
        (directory := options.out or Path(scratch_directory)).mkdir(exist_ok=True)
        scanner.fit(
            write_images(directory / "fit.parquet", fit_images),
            directory / "reference",
            model="ViT-B-32",
            latent="pixels",
            prior=options.prior,
            epochs=options.epochs,
        )
        scores = compute_scores(directory, [image for images in test_sets for image in images])
    print(f"| AUROC | {' | '.join(OOD_SETS)} | mean |\n{'|---' * (len(OOD_SETS) + 2)}|")
    for name, values in scores.items():
        in_distribution, *ood_sets = np.split(values, np.cumsum([*map(len, test_sets)])[:-1])
        aurocs = [METRICS["AUROC"](in_distribution, ood_set) for ood_set in ood_sets]
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in [*aurocs, np.mean(aurocs)])} |")


if __name__ == "__main__":
    main()
