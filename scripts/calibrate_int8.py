"""Write the activation statistics that INT8 needs for one model, from the shared data.

They are the mean and the standard deviation of each channel after each LayerNorm of the image
tower's blocks, over all tokens of a few images from each dataset.
"""

import argparse
import io
from pathlib import Path

import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from benchmarks.baselines import DATA_DIRECTORY
from scanner.models.clip.int8 import get_calibration_path
from scanner.models.clip.loading import load_open_clip
from scanner.models.weights import PINNED_MODELS

IMAGE_COUNTS = {"imagenet-fit": 32, "real/web": 16, "real/content-types": 8, "scenes": 8}


def read_images(directory: Path, image_count: int) -> list[Image.Image]:
    """Return `image_count` evenly spaced images of a dataset."""
    files = pq.read_table(directory, columns=["image"])["image"].to_pylist()
    return [Image.open(io.BytesIO(file)) for file in files[:: len(files) // image_count]]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=PINNED_MODELS)
    spec = PINNED_MODELS[parser.parse_args().model]
    model, transform, _ = load_open_clip(spec)
    blocks = model.visual.transformer.resblocks
    means: list[Tensor] = []
    stds: list[Tensor] = []

    def record_statistics(_: object, __: object, output_BTW: Tensor) -> None:
        means.append(output_BTW.mean((0, 1)))
        stds.append(output_BTW.std((0, 1)))

    for block in blocks:
        block.ln_1.register_forward_hook(record_statistics)
        block.ln_2.register_forward_hook(record_statistics)
    images = [
        image
        for name, image_count in IMAGE_COUNTS.items()
        for image in read_images(next(DATA_DIRECTORY.glob(f"{name}*")), image_count)
    ]
    model.encode_image(torch.stack([*map(transform, images)]))
    statistics = torch.stack([torch.stack(means), torch.stack(stds)], 1).unflatten(0, (-1, 2))
    safetensors.torch.save_file({"statistics": statistics.half()}, get_calibration_path(spec))


if __name__ == "__main__":
    main()
