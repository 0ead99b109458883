"""Does the error of Stable Diffusion's autoencoder add to `generated_probability`?

AEROBLADE (Ricker et al., CVPR 2024) finds that it reconstructs generated images better than real
ones. The error here is that of a center crop on the autoencoder's 8-pixel grid, in VGG-16's second
block. It is LPIPS without the learned channel weights. The sum is a cross-validated logistic
regression, over all sets, on the head's log odds, the error and the crop's complexity.
"""

import argparse
import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from PIL import Image
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from torch import Tensor
from torch.nn.functional import normalize

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from benchmarks.ood import Values, read_column
from benchmarks.prior import read_images, write_images
from scanner.models.diffusion.relative_error import compute_complexity

AUTOENCODER, GRID_SIZE = "stabilityai/sd-vae-ft-mse", 8
VGG_LAYER_COUNT = 9  # up to relu2_2
ImagePair = tuple[list[bytes], list[bytes]]  # real and generated


def read_pairs(unresized_directory: Path | None) -> dict[str, ImagePair]:
    web_rows = pq.read_table(DATA_DIRECTORY / "real/web.parquet").to_pylist()
    pairs = {
        "SD 1.5 and SDXL, resized": (
            [row["image"] for row in web_rows if row["truth"] == "web"],
            [row["image"] for row in web_rows if row["truth"] != "web"],
        ),
        "DALL·E 3 and Stable Diffusion, resized": (
            read_images("imagenet-test"),
            read_images("generated"),
        ),
    }
    if unresized_directory:
        files = [path.read_bytes() for path in sorted(unresized_directory.iterdir())]
        pairs["Not resized"] = read_images("coco-full"), files
    return pairs


def crop_on_grid(image_bytes: bytes, size: int) -> Tensor:
    image = Image.open(io.BytesIO(image_bytes)).convert("RGB")
    left, top = ((length - size) // 2 // GRID_SIZE * GRID_SIZE for length in image.size)
    pixels_HWC = np.array(image.crop((left, top, left + size, top + size)))
    return torch.from_numpy(pixels_HWC).permute(2, 0, 1) / 127.5 - 1


@torch.inference_mode()
def compute_log_errors(crops_NCHW: Tensor) -> Values:
    autoencoder = AutoencoderKL.from_pretrained(AUTOENCODER, low_cpu_mem_usage=False)
    vgg = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    mean, std = (torch.tensor(vgg.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    errors, start_time = [], time.process_time()
    for crop_1CHW in crops_NCHW.split(1):
        images = torch.cat([crop_1CHW, autoencoder(crop_1CHW).sample.clamp(-1, 1)])
        features = normalize(vgg.features[:VGG_LAYER_COUNT](((images + 1) / 2 - mean) / std))
        errors.append(features.diff(dim=0).square().sum(1).mean().item())
    print(f"{(time.process_time() - start_time) / len(errors):.1f} CPU seconds per crop")
    return np.log(np.add(errors, 1e-8))


def compute_head_log_odds(images: list[bytes]) -> Values:
    with tempfile.TemporaryDirectory() as directory:
        data, run = write_images(Path(directory, "data.parquet"), images), Path(directory, "run")
        scanner.scan(data, run, model="ViT-B-32", duplicates=False, quiet=True)
        probabilities = read_column(run, "generated_probability").to_numpy()
    return np.asarray(logit(probabilities.astype(np.float64).clip(1e-6, 1 - 1e-6)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unresized", type=Path, help="a directory of a generator's own files")
    parser.add_argument("--rows", type=int, default=40, help="of each kind, in each set")
    parser.add_argument("--crop", type=int, default=96, help="the side, in pixels")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    pairs, generator = read_pairs(options.unresized), np.random.default_rng(0)
    images = [
        files[index]
        for pair in pairs.values()
        for files in pair
        for index in generator.choice(len(files), options.rows, replace=False)
    ]
    set_indices, is_generated = divmod(np.arange(len(images)) // options.rows, 2)
    crops_NCHW = torch.stack([crop_on_grid(image, options.crop) for image in images])
    log_odds, log_errors = compute_head_log_odds(images), compute_log_errors(crops_NCHW)
    inputs = np.column_stack([log_odds, log_errors, compute_complexity(crops_NCHW).numpy()])
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    sums = cross_val_predict(
        LogisticRegression(), inputs, is_generated, cv=folds, method="decision_function"
    )
    print("| AUROC | The autoencoder's error | `generated_probability` | Both |\n|---|---|---|---|")
    masks = {name: set_indices == index for index, name in enumerate(pairs)}
    for name, mask in (masks | {"All": set_indices >= 0}).items():
        aurocs = (roc_auc_score(is_generated[mask], x[mask]) for x in (-log_errors, log_odds, sums))
        print(f"| {name} | {' | '.join(f'{auroc:.3f}' for auroc in aurocs)} |")


if __name__ == "__main__":
    main()
