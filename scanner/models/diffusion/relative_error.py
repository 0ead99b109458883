"""The error of the `pixels` latent, relative to that of the reference's held-out images.

The mean squared error of pixels mostly measures how much detail an image has. So it is divided by
the error that the image's complexity c predicts, and combined with an error in CLIP's features f:

    p = log mean (x̂ − x)² − (a + b·min(c, C))
    q = log mean ((f(x) − f(x̂) − m) / s)² − q₀        error = exp(w·p + (1 − w)·q)

a and b are fitted by least squares. C is the reference's largest c, so that the error of pure noise
is not predicted. m and s are each feature's mean and standard deviation, so the blur that every
reconstruction has does not count. q₀ centers q, and w gives both terms the same standard
deviation. A typical image of the reference has an error of 1.

Shapes in names: N rows, W features.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

FOLD_COUNT = 10
MIN_ERROR = 1e-8  # keeps the logarithm of an exact reconstruction finite
MIN_STD = 1e-6


class Measurements(NamedTuple):
    """What the error is computed from, on the CPU.

    Attributes:
        complexities_N: The result of `compute_complexity`.
        pixel_errors_N: The mean of (x̂ − x)².
        feature_errors_NW: f(x) − f(x̂).
    """

    complexities_N: Tensor
    pixel_errors_N: Tensor
    feature_errors_NW: Tensor

    def select_rows(self, indices: Tensor) -> Self:
        """Return the rows at `indices`, which may be a mask."""
        return type(self)(*(tensor[indices] for tensor in self))


def compute_complexity(images_NCHW: Tensor) -> Tensor:
    """Estimate the bits per value that a lossless codec needs, for images from −1 to 1.

    A value is predicted by its left or upper neighbor, whichever is closer, so a straight edge
    costs little.
    """
    levels = 127.5 * images_NCHW.double()
    vertical, horizontal = levels.diff(dim=2)[..., 1:], levels.diff(dim=3)[..., 1:, :]
    return torch.log2(1 + torch.minimum(vertical.abs(), horizontal.abs())).flatten(1).mean(1)


class ErrorModel(NamedTuple):
    """The fitted values of the formula, in float64. References store them under these names.

    Attributes:
        intercept: a.
        slope: b.
        max_complexity: C.
        feature_mean: m.
        feature_std: s.
        feature_offset: q₀.
        pixel_weight: w.
    """

    intercept: Tensor
    slope: Tensor
    max_complexity: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    feature_offset: Tensor
    pixel_weight: Tensor

    @classmethod
    def fit(cls, rows: Measurements) -> Self:
        """Fit the values on at least three images that the denoiser was not trained on."""
        complexities_N, log_errors_N = rows.complexities_N, _compute_log(rows.pixel_errors_N)
        covariance = torch.stack([complexities_N, log_errors_N]).cov()
        slope = covariance[0, 1] / (covariance[0, 0] + MIN_STD)
        feature_std, feature_mean = torch.std_mean(rows.feature_errors_NW.double(), dim=0)
        model = cls(
            intercept=(log_errors_N - slope * complexities_N).mean(),
            slope=slope,
            max_complexity=complexities_N.max(),
            feature_mean=feature_mean,
            feature_std=feature_std + 1e-3 * feature_std.mean() + MIN_STD,
            feature_offset=torch.zeros_like(slope),
            pixel_weight=torch.zeros_like(slope),
        )
        pixel_terms_N, feature_terms_N = model.compute_terms(rows)
        pixel_std, feature_term_std = pixel_terms_N.std() + MIN_STD, feature_terms_N.std() + MIN_STD
        return model._replace(
            feature_offset=feature_terms_N.mean(),
            pixel_weight=feature_term_std / (pixel_std + feature_term_std),
        )

    def predict_pixel_errors(self, complexities_N: Tensor) -> Tensor:
        """Return the mean squared error of a typical image of each complexity."""
        return (self.intercept + self.slope * complexities_N.minimum(self.max_complexity)).exp()

    def compute_terms(self, rows: Measurements) -> tuple[Tensor, Tensor]:
        """Return p and q."""
        expected_N = self.predict_pixel_errors(rows.complexities_N)
        standardized_NW = (rows.feature_errors_NW - self.feature_mean) / self.feature_std
        return (
            _compute_log(rows.pixel_errors_N) - expected_N.log(),
            _compute_log(standardized_NW.square().mean(1)) - self.feature_offset,
        )

    def compute_errors(self, rows: Measurements) -> Tensor:
        """Return each row's error."""
        pixel_terms_N, feature_terms_N = self.compute_terms(rows)
        return torch.lerp(feature_terms_N, pixel_terms_N, self.pixel_weight).exp()


def compute_cross_fitted_errors(rows: Measurements) -> Tensor:
    """Return each row's error under a model that was fitted without it, as a new row's would be."""
    errors_N = torch.empty_like(rows.pixel_errors_N)
    folds_N = torch.arange(len(errors_N)) % FOLD_COUNT
    for fold in folds_N.unique():
        model = ErrorModel.fit(rows.select_rows(folds_N != fold))
        errors_N[folds_N == fold] = model.compute_errors(rows.select_rows(folds_N == fold))
    return errors_N


def _compute_log(errors_N: Tensor) -> Tensor:
    return (errors_N + MIN_ERROR).log()
