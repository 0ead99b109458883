"""The W-CLIP paper's metrics for generated images: naturalness, and drift of the whitened norm."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from scanner.geometry import Space
from scanner.schema import Floats

SATURATION_MARGIN = 0.01 * 255  # A value this close to 0 or 255 counts as saturated.


@dataclass(frozen=True, kw_only=True)
class ImageMetrics:
    """Naturalness metrics, defined so that COCO images reproduce the paper's values.

    Attributes:
        total_variation: The mean difference between horizontally adjacent values plus that between
            vertically adjacent values. Differences wrap around as uint8, so −1 counts as 255: only
            this definition reproduces the paper.
        true_variation: The same sum with absolute differences.
        entropy: The entropy of the grayscale histogram, in bits.
        saturated: The fraction of red, green and blue values that are saturated.
    """

    total_variation: float
    true_variation: float
    entropy: float
    saturated: float


def compute_image_metrics(image: Image.Image) -> ImageMetrics:
    """Compute the naturalness metrics of an image of any mode."""
    pixels_HWC = np.asarray(image.convert("RGB"), np.int16)
    gradients = [np.diff(pixels_HWC, axis=axis) for axis in (0, 1) if pixels_HWC.shape[axis] > 1]
    return ImageMetrics(
        total_variation=float(sum((gradient % 256).mean() for gradient in gradients)),
        true_variation=float(sum(np.abs(gradient).mean() for gradient in gradients)),
        entropy=abs(image.convert("L").entropy()),
        saturated=float((np.minimum(pixels_HWC, 255 - pixels_HWC) <= SATURATION_MARGIN).mean()),
    )


def compute_norm_drift(
    space: Space,
    initial_embedding_D: Floats,
    regenerate_embedding: Callable[[Floats, int], Floats],
    iteration_count: int,
    *,
    rescale: bool,
) -> list[float]:
    """Track the whitened norm while each image is generated from the previous one's embedding.

    Args:
        space: The image space.
        initial_embedding_D: The raw embedding of the first image.
        regenerate_embedding: Maps an embedding and the iteration index to the raw embedding of the
            image that is generated from it.
        iteration_count: The number of images to generate.
        rescale: Whether to rescale each embedding to a whitened norm of √D before generating.

    Returns:
        `iteration_count` + 1 norms, starting with the initial one, each measured before rescaling.
    """
    embeddings = [initial_embedding_D]
    for iteration in range(iteration_count):
        embedding_D = space.rescale(embeddings[-1]) if rescale else embeddings[-1]
        embeddings.append(regenerate_embedding(embedding_D, iteration))
    return [float(norm) for norm in space.norm(embeddings)]
