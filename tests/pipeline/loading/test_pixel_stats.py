"""The brightness extremes and the thumbnails of an image."""

import numpy as np
import torch
from PIL import Image

from scanner.pipeline.loading.pixel_stats import compute_pixel_stats
from tests.data.decoding.jpeg_samples import SAMPLE_IMAGES


def test_pixel_stats_match_pillow():
    images = [image.resize((224, 224)) for image in SAMPLE_IMAGES]
    overviews = [image.resize((224, 32)) for image in images]
    rows = compute_pixel_stats(*(torch.from_numpy(np.stack(view)) for view in (images, overviews)))
    for image, overview, stats in zip(images, overviews, rows.tolist(), strict=True):
        gray = image.convert("L")
        extremes = np.quantile(np.array(gray), [0.005, 0.995], method="inverted_cdf")
        thumbnail = np.array(gray.resize((8, 8), Image.Resampling.BOX)).ravel()
        np.testing.assert_allclose(stats[:66], [*extremes, *thumbnail], atol=1)
        luma, *chroma = overview.convert("YCbCr").split()
        planes = luma.resize((32, 32)), *(c.resize((8, 8), Image.Resampling.BOX) for c in chroma)
        expected = np.concatenate([np.ravel(plane) for plane in planes])
        np.testing.assert_allclose(stats[66:], expected, atol=2)
