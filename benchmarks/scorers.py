"""Accuracy of the image scorers of one model, on images that no head was trained on.

It runs the encoder and the scorers alone, so it needs no reference.
"""

import argparse
import io
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from scanner.checks.corruptions.image import reencode_jpeg
from scanner.checks.methods.scorer_thresholds import CHECKS
from scanner.models.clip.embedder import Embedder
from scanner.models.weights import PINNED_MODELS, ModelSpec
from scanner.scorers.base import ScorerModel
from scanner.scorers.batch import MaskedTensor
from scanner.scorers.methods import SCORERS
from scanner.scorers.runner import ScorerRunner
from scripts.train_scorers import overlays

BATCH_SIZE = 20
OVERLAYS = {
    "Stock-agency overlays": overlays.draw_tiled_mark,
    "Corner logos": overlays.draw_corner_mark,
    "Footers": overlays.draw_footer,
}
MIN_OVERLAY_ASPECT_RATIO = 1.3


class ImageScorer:
    """Runs a model and the built-in image scorers.

    Attributes:
        seconds: The CPU time spent in the encoder and in the scorers.
    """

    def __init__(self, spec: ModelSpec) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._embedder = Embedder(spec, device, torch.get_num_threads())
        model = ScorerModel(device=device, spec=spec, embed_prompts=self._embed_prompts)
        self._runners = [ScorerRunner(s, model) for s in SCORERS if s.modality == "image"]
        self.seconds = {"encoder": 0.0, "scorers": 0.0}

    def score_images(self, images: Iterable[Image.Image]) -> pa.Table:
        """Return the scorers' columns for RGB `images`."""
        return pa.concat_tables(map(self._score_batch, batched(images, BATCH_SIZE)))

    def _embed_prompts(self, texts: Sequence[str]) -> torch.Tensor:
        outputs = self._embedder.encoder.encode_captions(self._embedder.tokenizer(texts))()
        return self._embedder.split_outputs(outputs)[0]

    def _score_batch(self, images: Sequence[Image.Image]) -> pa.Table:
        embedder, present_N = self._embedder, np.ones(len(images), bool)
        views = torch.from_numpy(np.stack([*map(embedder.cropper.extract_views, images)]))
        pixels, corners, _ = views.to(embedder.device).split(embedder.cropper.view_heights, 1)
        start = time.process_time()
        outputs = embedder.split_outputs(embedder.encoder.encode_images(pixels.contiguous())())
        self.seconds["encoder"] += (middle := time.process_time()) - start
        names = "corners", "image_embeddings", "hidden_features"
        tensors = {
            name: MaskedTensor(present_N, values)
            for name, values in zip(names, (corners, *outputs), strict=True)
        }
        tensors["caption_embeddings"] = MaskedTensor(~present_N, torch.empty(0))
        table = pa.Table.from_pylist(
            [
                {"shard": "", "row": index, "width": image.width, "height": image.height}
                for index, image in enumerate(images)
            ]
        )
        for runner in self._runners:
            table = runner.append_columns(table, tensors)
        self.seconds["scorers"] += time.process_time() - middle
        return table


def read_images(name: str, row_count: int, *truths: str) -> list[Image.Image]:
    """Return up to `row_count` random images of a set, among those with one of `truths`."""
    rows = pq.read_table(DATA_DIRECTORY / name).to_pylist()
    rows = [row for row in rows if not truths or row["truth"] in truths]
    rows = Random(0).sample(rows, len(rows))[:row_count]
    return [Image.open(io.BytesIO(row["image"])).convert("RGB") for row in rows]


def format_flagged(table: pa.Table, column_name: str) -> str:
    """Return the share of rows that the scorer's check flags at the default false-alarm rate."""
    (check,) = (check for check in CHECKS if check.name == column_name)
    flagged_count = sum(
        (row[column_name] or 0) >= 0.5 and row["content_type"] not in check.exempt_content_types
        for row in table.to_pylist()
    )
    return f"{flagged_count / len(table):.1%} of {len(table)}"


def measure_scorers(scorer: ImageScorer, row_count: int) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each figure, from up to `row_count` images of each kind."""

    def score_set(name: str, *truths: str) -> pa.Table:
        return scorer.score_images(read_images(name, row_count, *truths))

    blur, watermark = "blur_probability", "watermark_probability"
    coco, web = score_set("coco"), score_set("real/web.parquet", "web")
    for name, column_name, table in (
        ("Camera blur", blur, score_set("real/blur.parquet", "defocus", "motion")),
        ("  sharp photos of those scenes", blur, score_set("real/blur.parquet", "sharp")),
        ("  web images", blur, web),
        ("  COCO", blur, coco),
        ("Shop watermarks", watermark, score_set("real/watermarks.parquet", "watermarked")),
        ("  clean product photos", watermark, score_set("real/watermarks.parquet", "clean")),
        ("  web images, some of them watermarked", watermark, web),
        ("  COCO", watermark, coco),
    ):
        yield name, format_flagged(table, column_name)

    photos = [
        image
        for image in read_images("coco", row_count)
        if max(image.size) > MIN_OVERLAY_ASPECT_RATIO * min(image.size)
    ][: row_count // 4]
    for name, draw in OVERLAYS.items():
        marked = (reencode_jpeg(draw(p, Random(index)), 85) for index, p in enumerate(photos))
        yield f"{name}, synthetic", format_flagged(scorer.score_images(marked), watermark)

    generated = score_set("real/web.parquet", "sdxl", "sd-1.5")
    scores = pa.concat_tables([web, generated])["generated_probability"].to_numpy()
    yield (
        "Generated against web, AUROC",
        f"{roc_auc_score(np.arange(len(scores)) >= len(web), scores):.3f}",
    )
    for name, table in (("generated", generated), ("web", web), ("COCO", coco)):
        yield (
            f"  {name} above 0.5",
            f"{(table['generated_probability'].to_numpy() > 0.5).mean():.1%}",
        )

    counts = Counter[bool]()
    for name in ("screenshot", "chart", "document", "logo", "meme"):
        images = read_images("real/content-types.parquet", row_count // 5, name)
        counts.update(scorer.score_images(images)["content_type"].to_numpy() == name)
    yield "Content type", f"{counts[True] / counts.total():.1%} of {counts.total()}"
    yield "  COCO called a photo", f"{(coco['content_type'].to_numpy() == 'photo').mean():.1%}"
    for name, table in (("web", web), ("COCO", coco)):
        yield (
            f"nsfw_score above 0.5, {name}",
            f"{(table['nsfw_score'].to_numpy() > 0.5).mean():.1%}",
        )
    yield (
        "Scorers' CPU time",
        f"{scorer.seconds['scorers'] / scorer.seconds['encoder']:.1%} of the encoder's",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PINNED_MODELS, default="ViT-B-32")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rows", type=int, default=500, help="the most images of each kind")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    scorer = ImageScorer(PINNED_MODELS[options.model].with_precision(options.precision))
    for name, value in measure_scorers(scorer, options.rows):
        print(f"{name:<44}{value}", flush=True)


if __name__ == "__main__":
    main()
