"""Aligns pairs of gray thumbnails under mirroring, and a scale and a shift along each axis.

A grid search finds which thumbnail, the *inner* one, shows a part of the other, and roughly which
part. Gauss-Newton steps (Lucas and Kanade, 1981) refine that *window*. Sampling is separable, so
each warp is two small matrix products.

Shape suffixes: N pairs, S a thumbnail's side, G a sampling grid's side, H intervals of the search.
A window (2, 2) is, for the rows and then the columns, a length and a start, as fractions of the
outer thumbnail.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scanner.checks.duplicates.format import LUMA_SIDE, Float32Array, Indices

# The lengths and starts that the grid search tries on each axis. The first is the whole axis.
INTERVALS_H2 = np.array(
    [
        (length, start)
        for length, count in [(1, 1), (0.9, 3), (0.78, 3), (0.66, 3)]
        for start in np.linspace(0, 1 - length, count)
    ]
    + [(0.55, 0.225)],  # a 16:9 image that is padded to a square
    np.float32,
)
SEARCH_GRID_SIDE = 8
MAX_STEP = 0.06
MIN_LENGTH = 0.3
DAMPING = np.diag(np.array([3e3] * 4 + [1e-2] * 2, np.float32))  # of a window, a gain and a bias
THUMBNAIL_VARIANCE = 0.15  # of the filter that produced a thumbnail, in squared pixels
MIN_BLUR = 0.4
MAX_BORDER_RANGE = 8  # of the levels in one line of a border
MIN_BORDER_EDGE_FRACTION = 0.55  # of a line: a shorter edge is an object on a plain background
CONTRAST_BLUR, CONTRAST_LEVELS, CONTRAST_RANGE = 3, 5, 60


class _Refinement(NamedTuple):
    min_correlation: float  # that a pair needs in the previous phase
    grid_side: int
    blur: float  # in pixels
    step_count: int


# The first works on the local contrast, and the second on the gray levels.
REFINEMENTS = _Refinement(0.65, 12, 1.33, 3), _Refinement(0.75, 20, 0.8, 3)


class Alignment(NamedTuple):
    """How the thumbnails of each pair correspond.

    Attributes:
        is_swapped_N: Whether the first thumbnail is the inner one.
        is_mirrored_N: Whether the inner one is flipped horizontally.
        windows_N22: The part of the outer one that the inner one shows.
    """

    is_swapped_N: NDArray[np.bool_]
    is_mirrored_N: NDArray[np.bool_]
    windows_N22: Float32Array

    @classmethod
    def create_identity(cls, pair_count: int) -> Self:
        """Return the alignment of thumbnails that have the same framing."""
        is_changed_N = np.zeros(pair_count, bool)
        return cls(is_changed_N, is_changed_N, np.tile(INTERVALS_H2[0], (pair_count, 2, 1)))

    def select(self, is_selected_N: NDArray[np.bool_]) -> Self:
        """Return the alignment of some of the pairs."""
        is_swapped_N, is_mirrored_N, windows_N22 = self
        return type(self)(
            is_swapped_N[is_selected_N], is_mirrored_N[is_selected_N], windows_N22[is_selected_N]
        )

    def orient(self, first: Float32Array, second: Float32Array) -> list[Float32Array]:
        """Return the outer images, and the inner ones with any mirroring undone."""
        outer, inner = first.copy(), second.copy()
        outer[self.is_swapped_N] = second[self.is_swapped_N]
        inner[self.is_swapped_N] = first[self.is_swapped_N]
        inner[self.is_mirrored_N] = inner[self.is_mirrored_N, ..., ::-1]
        return [outer, inner]

    def sample(self, first: Float32Array, second: Float32Array, blur: float) -> list[Float32Array]:
        """Return what both (N, channels, side, side) images show, on one grid and equally sharp."""
        outer, inner = self.orient(first, second)
        side, windows = first.shape[-1], self.windows_N22
        if (windows == windows[:1]).all():  # the weights are then broadcast
            windows = windows[:1]
        pairs = (
            (outer, _compute_weights(windows, side, side, blur)[0]),
            (inner, _compute_inner_weights(windows, side, side, blur)),
        )
        return [weights[:, :1] @ image @ weights[:, 1:].mT for image, weights in pairs]


def align_thumbnails(
    first_NSS: Float32Array, second_NSS: Float32Array
) -> tuple[Indices, Alignment]:
    """Return the indices of the pairs that resemble each other, and their alignment."""
    contrasts = _compute_contrast(first_NSS), _compute_contrast(second_NSS)
    correlations_N, alignment = _search_grid(*contrasts)
    indices = np.arange(len(first_NSS))
    for (first, second), refinement in zip(
        (contrasts, (first_NSS, second_NSS)), REFINEMENTS, strict=True
    ):
        is_similar = correlations_N >= refinement.min_correlation
        indices, alignment = indices[is_similar], alignment.select(is_similar)
        if not len(indices):
            break
        outer_NSS, inner_NSS = alignment.orient(first[indices], second[indices])
        correlations_N, windows_N22 = _refine_windows(
            outer_NSS, inner_NSS, alignment.windows_N22, refinement
        )
        alignment = alignment._replace(windows_N22=windows_N22)
    return indices, alignment


@cache
def get_blur_matrix(blur: float) -> Float32Array:
    """Return the (S, S) matrix of a Gaussian filter with a standard deviation of `blur` pixels."""
    return _compute_weights(INTERVALS_H2[0], LUMA_SIDE, LUMA_SIDE, blur)[0]


def filter_images(images_NSS: Float32Array, matrix_GS: Float32Array) -> Float32Array:
    """Apply `matrix_GS` to the rows and to the columns of each image."""
    rows_NSG = images_NSS.reshape(-1, LUMA_SIDE) @ matrix_GS.T
    return np.asarray(matrix_GS @ rows_NSG.reshape(-1, LUMA_SIDE, len(matrix_GS)))


def saturate(values: Float32Array, scale: float) -> Float32Array:
    """Return `values` / `scale` where that is small, and otherwise nearly its sign."""
    return np.asarray(values / np.sqrt(values * values + scale**2))


def fill_borders(images_NSS: Float32Array) -> Float32Array:
    """Replace each uniform border by copies of the first line inside it, which removes its edge."""
    image_indices = np.arange(len(images_NSS))
    for _axis in range(2):
        depths = []
        is_uniform_NS = np.ptp(images_NSS, 2) <= MAX_BORDER_RANGE
        for order in (slice(None), slice(None, None, -1)):
            lines_NSS, widths_N = images_NSS[:, order], is_uniform_NS[:, order].argmin(1)
            depths_N = np.minimum(widths_N + 1, LUMA_SIDE // 2 - 1)  # one line is partly covered
            is_edge_NS = (
                np.abs(lines_NSS[image_indices, depths_N] - lines_NSS[:, 0]) > MAX_BORDER_RANGE
            )
            has_border_N = (widths_N > 0) & (is_edge_NS.mean(1) >= MIN_BORDER_EDGE_FRACTION)
            depths.append((depths_N * has_border_N)[:, None])
        line_indices_NS = np.arange(LUMA_SIDE).clip(depths[0], LUMA_SIDE - 1 - depths[1])
        images_NSS = np.ascontiguousarray(images_NSS[image_indices[:, None], line_indices_NS].mT)
    return images_NSS


def _compute_contrast(images_NSS: Float32Array) -> Float32Array:
    """Saturated local contrast keeps a border or a watermark from dominating the alignment."""
    background_NSS = filter_images(images_NSS, get_blur_matrix(CONTRAST_BLUR))
    return CONTRAST_RANGE * saturate(images_NSS - background_NSS, CONTRAST_LEVELS)


def _compute_weights(
    intervals: Float32Array, grid_side: int, side: int, blur: ArrayLike
) -> tuple[Float32Array, Float32Array]:
    """Return the (..., G, S) Gaussian weights that sample `intervals`, and the pixels' offsets."""
    centers = intervals[..., :1] * _get_grid(grid_side) + intervals[..., 1:]
    centers = (centers * side - 0.5).clip(0, side - 1)
    offsets = np.arange(side, dtype=np.float32) - centers[..., None]
    weights = offsets * offsets
    weights *= -0.5 / np.asarray(blur, np.float32)[..., None, None] ** 2
    np.exp(np.maximum(weights, -30, out=weights), out=weights)  # denormal numbers are slow
    weights /= np.einsum("...s->...", weights)[..., None]
    return weights, offsets


def _compute_inner_weights(
    windows_N22: Float32Array, grid_side: int, side: int, blur: float
) -> Float32Array:
    """The inner thumbnail is magnified, so it needs more blur to look like the outer one."""
    variances_N2 = (blur**2 + THUMBNAIL_VARIANCE) / windows_N22[..., 0] ** 2 - THUMBNAIL_VARIANCE
    blurs_N2 = np.sqrt(variances_N2.clip(MIN_BLUR**2))
    intervals_N22 = np.broadcast_to(INTERVALS_H2[0], windows_N22.shape)
    return _compute_weights(intervals_N22, grid_side, side, blurs_N2)[0]


@cache
def _get_grid(grid_side: int) -> Float32Array:
    return (np.arange(grid_side, dtype=np.float32) + 0.5) / grid_side


@cache
def _get_search_weights() -> Float32Array:
    blurs_H = INTERVALS_H2[:, 0] * LUMA_SIDE / SEARCH_GRID_SIDE / 2
    weights_HGS, _ = _compute_weights(INTERVALS_H2, SEARCH_GRID_SIDE, LUMA_SIDE, blurs_H)
    return weights_HGS


def _search_grid(
    first_NSS: Float32Array, second_NSS: Float32Array
) -> tuple[Float32Array, Alignment]:
    """Return the highest correlation over all windows and orientations, and its alignment."""
    pair_count, interval_count, side = len(first_NSS), len(INTERVALS_H2), SEARCH_GRID_SIDE
    weights_HGS = _get_search_weights()
    # Each thumbnail's patches, one for each interval of the columns and each of the rows.
    patches = [
        (weights_HGS.reshape(-1, LUMA_SIDE) @ (images_NSS[:, None] @ weights_HGS.mT)).reshape(
            pair_count, interval_count**2, side**2
        )
        for images_NSS in (first_NSS, second_NSS)
    ]
    correlations = []
    for outer, inner in (patches, patches[::-1]):
        whole = (inner[:, 0] - inner[:, 0].mean(1, keepdims=True)).reshape(-1, side, side)
        whole /= np.sqrt((whole * whole).sum((1, 2), keepdims=True) + 1)
        templates = np.stack([whole, whole[..., ::-1], np.full_like(whole, 1 / side)], 3)
        products = outer @ templates.reshape(pair_count, side**2, 3)
        energies = np.einsum("nhw,nhw->nh", outer, outer) - products[..., 2] ** 2
        correlations.append(products[..., :2] / np.sqrt(energies.clip(0) + 1)[..., None])
    candidates = np.stack(correlations, 1).reshape(pair_count, 4 * interval_count**2)
    shape = 2, interval_count, interval_count, 2
    is_swapped, columns, rows, is_mirrored = np.unravel_index(candidates.argmax(1), shape)
    windows_N22 = INTERVALS_H2[np.stack([rows, columns], 1)]
    return candidates.max(1), Alignment(is_swapped == 1, is_mirrored == 1, windows_N22)


def _refine_windows(
    outer_NSS: Float32Array,
    inner_NSS: Float32Array,
    windows_N22: Float32Array,
    refinement: _Refinement,
) -> tuple[Float32Array, Float32Array]:
    """Fit outer = gain × inner + bias in the window, with Cauchy weights against outliers.

    Returns:
        The correlations before the last step, and the windows after it.
    """
    _, grid_side, blur, step_count = refinement
    weights = _compute_inner_weights(windows_N22, grid_side, LUMA_SIDE, blur)
    inner_NGG = weights[:, 0] @ inner_NSS @ weights[:, 1].mT
    inner_NGG -= inner_NGG.mean((1, 2), keepdims=True)
    inner_energies = (inner_NGG * inner_NGG).sum((1, 2), keepdims=True) + 1
    grid_G, shape = _get_grid(grid_side), (len(inner_NGG), -1, grid_side**2)
    for _ in range(step_count):
        weights, offsets = _compute_weights(windows_N22, grid_side, LUMA_SIDE, blur)
        offsets -= np.einsum("...s,...s->...", weights, offsets)[..., None]
        derivatives = weights * offsets * (LUMA_SIDE / blur**2)
        rows_NGS = weights[:, 0] @ outer_NSS
        outer_NGG = rows_NGS @ weights[:, 1].mT
        outer_NGG -= outer_NGG.mean((1, 2), keepdims=True)
        dy, dx = derivatives[:, 0] @ outer_NSS @ weights[:, 1].mT, rows_NGS @ derivatives[:, 1].mT
        terms = dy * grid_G[:, None], dy, dx * grid_G, dx, inner_NGG, np.ones_like(dx)
        jacobian = np.stack(terms, 1).reshape(shape)
        gains = np.sqrt((outer_NGG * outer_NGG).sum((1, 2), keepdims=True) / inner_energies)
        errors = (outer_NGG - gains * inner_NGG).reshape(shape)
        errors /= 1.5 * np.abs(errors).mean(2, keepdims=True) + 0.5
        weighted = jacobian / (1 + errors * errors)
        steps = np.linalg.solve(
            weighted @ jacobian.mT + DAMPING, weighted @ outer_NGG.reshape(shape).mT
        )
        windows_N22 = windows_N22 - steps[:, :4].clip(-MAX_STEP, MAX_STEP).reshape(-1, 2, 2)
        windows_N22[..., 0] = windows_N22[..., 0].clip(MIN_LENGTH)
    covariances = (outer_NGG * inner_NGG).sum((1, 2), keepdims=True)
    return (covariances / (gains * inner_energies + 1)).ravel(), windows_N22
