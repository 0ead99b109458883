"""Render docs/reconstructions.png: python -m scripts.draw_reconstructions REFERENCE

It scans two of scikit-image's sample images, which may be redistributed, and prints their errors.
REFERENCE is that of `python -m benchmarks.prior --prior google/ddpm-cifar10-32 --out DIRECTORY`.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import scanner
from benchmarks.prior import shrink_like_cifar, write_images
from scanner.data.sample_images import read_sample_image

FIGURE_PATH = Path(__file__).resolve().parents[1] / "docs/reconstructions.png"
IMAGE_NAMES = ("chelsea.png", "coins.png")
SQL = "SELECT to_hex(image_digest) || '.png' AS name, recon_error FROM scores ORDER BY row"


def main() -> None:
    images = [shrink_like_cifar(read_sample_image(name)) for name in IMAGE_NAMES]
    with tempfile.TemporaryDirectory() as directory:
        data, run = write_images(Path(directory, "data.parquet"), images), Path(directory, "run")
        scanner.scan(data, run, reference=sys.argv[1], pictures=len(images), quiet=True)
        rows = scanner.query(run, SQL).to_pylist()
        files = [io.BytesIO((run / "pictures" / row["name"]).read_bytes()) for row in rows]
    Image.fromarray(np.concatenate([np.asarray(Image.open(file)) for file in files])).save(
        FIGURE_PATH
    )
    print({name: row["recon_error"] for name, row in zip(IMAGE_NAMES, rows, strict=True)})


if __name__ == "__main__":
    main()
