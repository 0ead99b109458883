"""Estimates whether a repeated caption describes its images, from the scores that a run stores.

A generic text has a moderate CLIP score with every image, so the score alone cannot tell it from a
class name. A caption's margin is its mean `clip_score`, minus its mean cosine with unrelated
photos. It is near 0 if the caption suits its own images no better than any others.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from scanner.checks.reference.store import Reference
from scanner.models.weights import PINNED_MODELS
from scanner.runs.manifest import list_part_names
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.schema import Floats
from scanner.utils.concurrency import map_in_threads

# By model name, the mean of the unit embeddings of photos of COCO val2017: 200, and 96 for L-14.
MEAN_IMAGES_FILE = Path(__file__).with_name("mean_image_embeddings.safetensors")
# By model name, the margin that separates generic texts from descriptions.
MIN_MARGINS = {"ViT-B-32": 0.025, "ViT-L-14": 0.045}
# The corresponding `clip_score` and its error, for a caption without a stored embedding.
MIN_SCORES = {"ViT-B-32": 0.23, "ViT-L-14": 0.18}
MIN_SCORE_ERROR = 0.01


class CaptionScores(NamedTuple):
    """The `clip_score` statistics of one caption.

    Attributes:
        mean: The mean over its rows.
        standard_error: That of `mean`.
        position: The index of one of those rows, among all rows of the published manifest.
    """

    mean: float
    standard_error: float
    position: int


def classify_captions(run: Run, captions: Sequence[CaptionScores]) -> list[bool | None]:
    """Return whether each caption describes its images.

    Args:
        run: Must have a published manifest.
        captions: The captions to classify.

    Returns:
        None where the margin is within its error of the threshold, and for every caption if the
        run's model is not in `MIN_MARGINS`.

    Raises:
        StorageError: The embeddings cannot be read.
    """
    source = run.state.config.model.source
    name = next((name for name in MIN_MARGINS if PINNED_MODELS[name].source == source), None)
    if name is None or not captions:
        return [None] * len(captions)
    mean_image_D = safetensors.numpy.load_file(MEAN_IMAGES_FILE)[name]
    embeddings = _read_caption_embeddings(run, [caption.position for caption in captions])

    def classify_caption(caption: CaptionScores) -> bool | None:
        if (embedding_D := embeddings.get(caption.position)) is None:
            min_score, error = MIN_SCORES[name], caption.standard_error + MIN_SCORE_ERROR
        else:
            baseline = float(embedding_D @ mean_image_D / np.linalg.norm(embedding_D))
            min_score, error = baseline + MIN_MARGINS[name], caption.standard_error
        excess = caption.mean - min_score
        return None if abs(excess) <= error else excess > 0

    return [*map(classify_caption, captions)]


def _read_caption_embeddings(run: Run, positions: list[int]) -> dict[int, Floats]:
    """Return raw embeddings by position, or none if the run stores none. Each part is read once."""
    directory = run.embeddings_directory
    whitening = directory and Reference.load(run.reference_directory).whitenings.get("caption")
    if not (directory and whitening):
        return {}
    parts = [*filter(None, map(Part.parse, list_part_names(run.read_manifest())))]
    part_starts = np.cumsum([0, *(part.row_count for part in parts)])
    positions_N = np.array(positions)
    part_indices_N = part_starts.searchsorted(positions_N, "right") - 1

    def read_part(index: int) -> dict[int, list[float]]:
        column = (directory / parts[index].name).read_table(["caption_embedding"]).column(0)
        positions_K = positions_N[part_indices_N == index]
        vectors = column.take(positions_K - part_starts[index]).to_pylist()
        return dict(zip(positions_K.tolist(), vectors, strict=True))

    return {
        position: whitening.unwhiten(np.array(vector))
        for vectors in map_in_threads(read_part, np.unique(part_indices_N).tolist())
        for position, vector in vectors.items()
        if vector is not None
    }
