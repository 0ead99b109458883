"""The test that decides whether two descriptors show the same image. It uses no reference.

Two comparisons each give an *error*, scaled so that 1 is the most that a copy has:

- Pixel by pixel, as they are or mirrored. This finds resized and recompressed copies of anything,
  and tells two charts of one template apart.
- By their fine detail after alignment, which also finds crops, borders, watermarks and tone
  changes. Distinct graphics share most of their detail, so the more an image looks like one, the
  smaller is its tolerance.

The lower error decides. Shape suffixes: N pairs, S a thumbnail's side.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from scanner.checks.duplicates.alignment import (
    Alignment,
    align_thumbnails,
    fill_borders,
    filter_images,
    get_blur_matrix,
    saturate,
)
from scanner.checks.duplicates.format import (
    LUMA_SIDE,
    NEUTRAL_CHROMA,
    Descriptors,
    Float32Array,
    Indices,
)
from scanner.schema import DEFAULT_DUPLICATE_THRESHOLD
from scanner.utils.concurrency import map_in_threads

PAIR_BATCH_SIZE = 128  # the intermediate arrays of a batch stay in the CPU's cache
SIMILARITY_DECIMALS = 4
MIN_DETAIL_ERROR = 0.03  # so that only equal thumbnails have a similarity of 1
MAX_ERROR = (1 - DEFAULT_DUPLICATE_THRESHOLD) ** -0.5  # at which the similarity is 0

# The tolerated difference of a pixel, by the range of levels: faint text has faint differences.
LEVEL_RANGES, LEVEL_TOLERANCES = (0, 20, 100), (1, 3, 8)
CHROMA_LEVEL_TOLERANCE = 8
MAX_FINAL_ERROR = 0.5  # a pair that is this close needs no further comparison

CROPPED_AREA_TOLERANCE = 0.6
LUMA_BLUR, CHROMA_BLUR, DETAIL_BLUR = 0.6, 0.5, 1
DETAIL_LEVELS, COLOR_LEVELS = 1.5, 8  # where `saturate` sets in
MAX_GRAY_CHROMA = 2
# Each tolerance goes from a photo's to that of an image with a plain background, by the fraction
# of the thumbnail that has the most frequent level, give or take one.
BACKGROUND_FRACTIONS = (0.12, 0.35)
DETAIL_TOLERANCES = (0.25, 0.12)
TINY_DETAIL_TOLERANCES = (0.42, 0.03)  # resampling changes the detail of a tiny photo
COLOR_TOLERANCES = (0.6, 0.15)
# On a plain background, it falls to nothing if nearly all edges are horizontal or vertical.
OBLIQUENESS_RANGE = (0.14, 0.22)


def compute_similarities(
    descriptors: Descriptors, pairs_N2: Indices, thread_count: int = 1
) -> Float32Array:
    """Return the similarity of each pair, from 0 to 1.

    It is 1 for equal thumbnails, and `DEFAULT_DUPLICATE_THRESHOLD` at an error of 1.

    Args:
        descriptors: The images.
        pairs_N2: Indices into `descriptors`.
        thread_count: The number of batches to compare at once.
    """

    def compute_errors(
        compare: Callable[[Descriptors, Descriptors], Float32Array], pairs_M2: Indices
    ) -> Float32Array:
        batches = [
            pairs_M2[start : start + PAIR_BATCH_SIZE]
            for start in range(0, len(pairs_M2), PAIR_BATCH_SIZE)
        ]
        errors = map_in_threads(lambda batch: compare(*descriptors[batch.T]), batches, thread_count)
        return np.concatenate([np.empty(0, np.float32), *errors])

    errors_N = compute_errors(_compare_pixels, pairs_N2)
    is_open_N = (errors_N > MAX_FINAL_ERROR) & ~descriptors["has_text"][pairs_N2].all(1)
    detail_errors = compute_errors(_compare_details, pairs_N2[is_open_N]).clip(MIN_DETAIL_ERROR)
    errors_N[is_open_N] = np.minimum(errors_N[is_open_N], detail_errors)
    similarities_N = 1 - (1 - DEFAULT_DUPLICATE_THRESHOLD) * errors_N**2
    return np.asarray(similarities_N.clip(0).round(SIMILARITY_DECIMALS))


def _compare_pixels(first_N: Descriptors, second_N: Descriptors) -> Float32Array:
    def compute_differences(field: str) -> Float32Array:
        """Return the largest difference (2, N), of the pairs as they are and mirrored."""
        first, second = first_N[field].astype(np.int16), second_N[field].astype(np.int16)
        differences = np.abs([first - second, first - second[..., ::-1]])
        return np.asarray(differences.max((2, 3, 4)), np.float32)

    level_ranges_N = np.minimum(*(np.ptp(rows["luma"], (1, 2, 3)) for rows in (first_N, second_N)))
    tolerances_N = np.interp(level_ranges_N, LEVEL_RANGES, LEVEL_TOLERANCES)
    errors_2N = np.maximum(
        compute_differences("luma") / tolerances_N,
        compute_differences("chroma") / CHROMA_LEVEL_TOLERANCE,
    )
    return np.asarray(errors_2N.min(0), np.float32)


def _compare_details(first_N: Descriptors, second_N: Descriptors) -> Float32Array:
    pair = [rows["luma"][:, 0].astype(np.float32) for rows in (first_N, second_N)]
    # A border or a watermark makes one image look like a graphic, so the other one counts.
    backgrounds_N = np.minimum(*map(_measure_background, pair))
    obliqueness_N = np.maximum(*map(_measure_obliqueness, pair))
    is_tiny_N1 = (first_N["is_tiny"] | second_N["is_tiny"])[:, None]
    photo_N, graphic_N = np.where(is_tiny_N1, TINY_DETAIL_TOLERANCES, DETAIL_TOLERANCES).T
    graphic_N *= np.interp(obliqueness_N, OBLIQUENESS_RANGE, (0.01, 1))
    plainness_N = np.interp(backgrounds_N, BACKGROUND_FRACTIONS, (0, 1))
    detail_tolerances_N = photo_N + plainness_N * (graphic_N - photo_N)
    color_tolerances_N = np.interp(backgrounds_N, BACKGROUND_FRACTIONS, COLOR_TOLERANCES)
    errors_N = np.full(len(first_N), np.inf, np.float32)

    def update_errors(images: list[Float32Array], indices: Indices, alignment: Alignment) -> None:
        distances = _compute_detail_distances(images[0][indices], images[1][indices], alignment)
        cropped_fractions = 1 - alignment.windows_N22[..., 0].prod(1)
        errors = np.maximum(
            distances / detail_tolerances_N[indices], cropped_fractions / CROPPED_AREA_TOLERANCE
        )
        is_close = errors < MAX_ERROR
        indices, alignment = indices[is_close], alignment.select(is_close)
        distances = _compute_color_distances(first_N[indices], second_N[indices], alignment)
        errors = np.maximum(errors[is_close], distances / color_tolerances_N[indices])
        errors_N[indices] = np.minimum(errors_N[indices], errors)

    def align_remaining_pairs(images: list[Float32Array], is_eligible_N: NDArray[np.bool_]) -> None:
        (indices,) = ((errors_N > MAX_FINAL_ERROR) & is_eligible_N).nonzero()
        if len(indices):
            aligned_indices, alignment = align_thumbnails(images[0][indices], images[1][indices])
            update_errors(images, indices[aligned_indices], alignment)

    update_errors(pair, np.arange(len(first_N)), Alignment.create_identity(len(first_N)))
    align_remaining_pairs(pair, np.ones(len(first_N), bool))
    filled_pair = [*map(fill_borders, pair)]
    has_border_N = (np.stack(pair) != np.stack(filled_pair)).any((0, 2, 3))
    # A chart's bars look like a border's edge, and filling would erase what tells two apart.
    align_remaining_pairs(filled_pair, has_border_N & (obliqueness_N > OBLIQUENESS_RANGE[1]))
    return errors_N


def _compute_detail_distances(
    first_NSS: Float32Array, second_NSS: Float32Array, alignment: Alignment
) -> Float32Array:
    """Return 1 minus the correlation of the aligned images' detail.

    The filter is a high-pass along both axes, so it removes the horizontal and vertical edges that
    unrelated images share. Saturation gives faint texture the weight of a strong outline.
    """
    high_pass = (np.eye(LUMA_SIDE, dtype=np.float32) - get_blur_matrix(DETAIL_BLUR))[1:-1]
    outer, inner = (
        saturate(filter_images(images, high_pass), DETAIL_LEVELS)
        for images in alignment.sample(first_NSS[:, None], second_NSS[:, None], LUMA_BLUR)
    )
    energies = [np.einsum("nhw,nhw->n", detail, detail) + 0.1 for detail in (outer, inner)]
    return np.asarray(1 - np.einsum("nhw,nhw->n", outer, inner) / np.sqrt(np.multiply(*energies)))


def _compute_color_distances(
    first_N: Descriptors, second_N: Descriptors, alignment: Alignment
) -> Float32Array:
    """Return a distance from 0 to 2 that ignores a color cast. It is 0 if either image is gray."""
    first, second = (rows["chroma"] - np.float32(NEUTRAL_CHROMA) for rows in (first_N, second_N))
    # The outermost cells of a window take in the color of a border.
    pair = np.stack(alignment.sample(first, second, CHROMA_BLUR))[..., 1:-1, 1:-1]
    has_color_N = np.abs(pair).max((2, 3, 4)).min(0) > MAX_GRAY_CHROMA
    pair -= pair.mean((3, 4), keepdims=True)
    pair /= np.sqrt((pair * pair).sum(2, keepdims=True) + COLOR_LEVELS**2)
    distances_N = ((pair[0] - pair[1]) ** 2).sum((1, 2, 3)) / ((pair * pair).sum((0, 2, 3, 4)) + 1)
    return np.asarray(distances_N * has_color_N)


def _measure_background(images_NSS: Float32Array) -> Float32Array:
    """Return the largest fraction of an image that lies within three adjacent levels."""
    bins = images_NSS.astype(np.intp) + 256 * np.arange(len(images_NSS))[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=256 * len(images_NSS)).reshape(-1, 256)
    return np.asarray((counts[:, :-2] + counts[:, 1:-1] + counts[:, 2:]).max(1) / LUMA_SIDE**2)


def _measure_obliqueness(images_NSS: Float32Array) -> Float32Array:
    """Return 0 if all edges are horizontal or vertical, and 1 if all are diagonal."""
    dy, dx = np.diff(images_NSS, axis=1), np.diff(images_NSS, axis=2)
    dy, dx = np.abs(dy[:, :, 1:] + dy[:, :, :-1]), np.abs(dx[:, 1:] + dx[:, :-1])
    return np.asarray(np.minimum(dy, dx).sum((1, 2)) / (np.maximum(dy, dx).sum((1, 2)) + 1))
