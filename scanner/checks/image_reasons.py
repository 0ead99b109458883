"""Decides whether a flagged image gets a specific reason, or only `image_strange`.

The directions are fitted on corrupted photos, and they also respond to content that is no defect:
a product on white resembles overexposure, and a purple object resembles swapped color channels. So
a reason needs a minimum severity, a content type that it holds for, and other evidence that agrees.

Importing this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanner.schema import THUMBNAIL_SIDE

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.checks.inputs import FeatureBatch

type RowMask = NDArray[np.bool_]

GRAPHIC_TYPES = ("screenshot", "chart", "document", "logo", "meme")
NON_PHOTO_TYPES = ("illustration", *GRAPHIC_TYPES)
MIN_SCORER_PROBABILITY = 0.02
WHITE_LEVEL = 245
MAX_WHITE_BORDER_FRACTION = 0.85
MAX_OBJECT_LEVEL, MIN_OBJECT_FRACTION = 200, 0.1
MAX_DARK_LEVEL = 80


def match_content_types(batch: FeatureBatch, content_types: tuple[str, ...]) -> RowMask:
    """Return the rows to which a trained head gave one of `content_types`."""
    is_match = pc.is_in(batch.table["content_type"], pa.array(content_types, pa.string()))
    return np.asarray(pc.and_(is_match, batch.table["has_trained_heads"].fill_null(False)))


def get_thumbnails(batch: FeatureBatch) -> NDArray[np.uint8]:
    """Return the gray thumbnails as an (N, side, side) array. A row without an image has zeros."""
    thumbnails = batch.table["thumbnail"].fill_null(bytes(THUMBNAIL_SIDE**2)).to_pylist()
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def _find_objects_on_white(batch: FeatureBatch) -> RowMask:
    is_border = np.pad(np.zeros((THUMBNAIL_SIDE - 2,) * 2, bool), 1, constant_values=True)
    thumbnails = get_thumbnails(batch)
    white_fractions_N = (thumbnails[:, is_border] >= WHITE_LEVEL).mean(1)
    has_object_N = (thumbnails[:, ~is_border] < MAX_OBJECT_LEVEL).mean(1) > MIN_OBJECT_FRACTION
    return np.asarray(has_object_N & (white_fractions_N > MAX_WHITE_BORDER_FRACTION))


def _find_bright_centers(batch: FeatureBatch) -> RowMask:
    """Ignore the outer cells, which may be padding."""
    return np.asarray(get_thumbnails(batch)[:, 2:-2, 2:-2].max((1, 2)) > MAX_DARK_LEVEL)


def _find_low_probabilities(column_name: str, batch: FeatureBatch) -> RowMask:
    is_low = pc.less(batch.table[column_name], MIN_SCORER_PROBABILITY)
    return np.asarray(pc.and_(is_low, batch.table["has_trained_heads"]).fill_null(False))


class _Requirement(NamedTuple):
    """A row of `confirming_types` needs no `min_severity`."""

    min_severity: float
    excluded_types: tuple[str, ...] = GRAPHIC_TYPES
    find_contradictions: Callable[[FeatureBatch], RowMask] | None = None
    confirming_types: tuple[str, ...] = ()


REQUIREMENTS_BY_REASON = {
    "image_blurred": _Requirement(0.25, (), partial(_find_low_probabilities, "blur_probability")),
    "image_noisy": _Requirement(0.4),
    "image_blocky": _Requirement(0.4, ()),
    "image_upscaled": _Requirement(0.6, ()),
    "image_too_dark": _Requirement(0.4, GRAPHIC_TYPES, _find_bright_centers),
    "image_washed_out": _Requirement(0.45, GRAPHIC_TYPES, _find_objects_on_white),
    "image_watermarked": _Requirement(
        0.25, GRAPHIC_TYPES, partial(_find_low_probabilities, "watermark_probability")
    ),
    "image_placeholder": _Requirement(
        0.65, ("photo", *NON_PHOTO_TYPES), confirming_types=("placeholder",)
    ),
    "image_sideways": _Requirement(0.4, NON_PHOTO_TYPES),
    "image_upside_down": _Requirement(0.4, NON_PHOTO_TYPES),
    "image_false_colours": _Requirement(1.0, NON_PHOTO_TYPES),
    "image_altered": _Requirement(0.9, NON_PHOTO_TYPES),
}


def confirm_image_reason(batch: FeatureBatch, reason: str, severity_N: Tensor) -> Tensor | None:
    """Return the rows whose severity suffices for `reason`, or None for a `--fault` reason."""
    if not (requirement := REQUIREMENTS_BY_REASON.get(reason)):
        return None
    is_confirmed_N = severity_N >= requirement.min_severity
    if content_types := requirement.confirming_types:
        is_confirmed_N |= batch.to_bool_tensor(match_content_types(batch, content_types))
    return is_confirmed_N


def find_contradicted_rows(batch: FeatureBatch, reason: str) -> Tensor | None:
    """Return `Score.is_contradicted_N` for one direction, which is None for a `--fault` reason."""
    if not (requirement := REQUIREMENTS_BY_REASON.get(reason)):
        return None
    mask_N = match_content_types(batch, requirement.excluded_types)
    if requirement.find_contradictions:
        mask_N = mask_N | requirement.find_contradictions(batch)
    return batch.to_bool_tensor(mask_N)
