"""Scores watermarks as the highest of three log odds.

One head finds shops' marks on product photos, and another finds overlays on any picture. A small
network reads a photo's corners, which the model's crop may cut off. Other content types have text
in their corners by design.
"""

import math

import pyarrow.compute as pc

from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.heads import (
    compute_log_odds,
    has_trained_heads,
    load_classifier,
    mask_small_images,
)
from scanner.scorers.output_columns import ColumnValues, OutputColumn

PROMPTS = {
    "clean": ["a photo", "a clean photo with no text"],
    "watermarked": ["a watermarked stock photo", "a photo with a logo and a copyright notice"],
}


class WatermarkScorer(Scorer):
    """Computes `watermark_probability`. It reads `content_type`."""

    modality = "image"
    uses_pixels = False
    columns = (OutputColumn("watermark_probability", "How likely the image has a watermark."),)

    def load(self, model: ScorerModel) -> None:
        from scanner.scorers.corner_network import load_corner_network

        self._classify = load_classifier(model, "watermark", PROMPTS)
        self._has_trained_heads = has_trained_heads(model.spec)
        if self._has_trained_heads:
            self._classify_products = load_classifier(model, "shop_watermark", PROMPTS)
            self._network = load_corner_network(model.device)

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        import torch

        from scanner.models.cuda import copy_to_device

        log_odds_N = compute_log_odds(self._classify(batch))
        if self._has_trained_heads:
            log_odds_N = log_odds_N.maximum(compute_log_odds(self._classify_products(batch)))
            is_photo = pc.equal(batch.get_column("content_type"), "photo")
            is_photo_N = copy_to_device(torch.tensor(is_photo.to_numpy(False)), log_odds_N.device)
            corner_log_odds_N = self._network.compute_log_odds(batch.corners)
            log_odds_N = log_odds_N.maximum(corner_log_odds_N.where(is_photo_N, -math.inf))
        return {"watermark_probability": mask_small_images(log_odds_N.sigmoid(), batch)}


SCORERS = [WatermarkScorer()]
