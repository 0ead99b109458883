"""Whitens each layer of one modality, with a leave-one-out correction for the fitted rows.

With z the standardized features, S their covariance over n rows, a the shrinkage, and H the mean
outer product of the changes that benign augmentations make to z:

    C = (1 − a)·(S + 15·H) + a·I        y = C^(-1/2) z

Leaving out a fitted row is a rank-one update of C, so by the Sherman-Morrison formula:

    C₋⁻¹ z = C⁻¹ z / (1 − h)        h = (1 − a)·‖y‖² / (n − 1)

This is n-fold cross-fitting at no extra cost. A fitted row is recognized by its content digest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scanner.checks.inputs import ModalityFeatures
from scanner.checks.tensors import TensorDict, select_by_prefix

AUGMENTATION_WEIGHT = 15
MAX_LEVERAGE = 0.999


class WhitenedFeatures(NamedTuple):
    """Whitened features, corrected as if each fitted row had been left out.

    Attributes:
        vectors_NW: y of all layers, concatenated. Valid only in products with a fitted direction.
        distances_NL: The squared Mahalanobis distance ‖y‖² of each layer.
    """

    vectors_NW: Tensor
    distances_NL: Tensor


def compute_mean_and_std(features_NW: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and standard deviation, which is positive even for a constant."""
    std = features_NW.std(0)
    return features_NW.mean(0), std + 1e-3 * std.mean() + 1e-9


def compute_standardized_moments(features_NW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the standard deviation, and the covariance of the standardized features."""
    mean, std = compute_mean_and_std(features_NW)
    z_NW = (features_NW - mean).div_(std)
    return mean, std, z_NW.T @ z_NW / len(z_NW)


def fit_whitening(
    features: ModalityFeatures,
    shrinkage: float,
    augmentation_pairs: Sequence[tuple[ModalityFeatures, ModalityFeatures]] = (),
) -> TensorDict:
    """Fit one whitening per layer.

    Args:
        features: The rows to fit, on the CPU.
        shrinkage: The weight of the identity in the covariance, from 0 to 1.
        augmentation_pairs: Rows with a benign augmentation, each with the same rows unchanged.

    Returns:
        The parameters for `apply_whitening` and `whiten_features`.
    """
    params = {
        "digests": features.digests_N.sort().values,
        "shrinkage": torch.tensor(float(shrinkage)),
    }
    for index, layer in enumerate(features.layers):
        mean, std, covariance = compute_standardized_moments(layer)
        deltas = [
            augmented.layers[index] - original.layers[index]
            for augmented, original in augmentation_pairs
        ]
        deltas_NW = torch.cat([layer[:0], *deltas]) / std
        covariance += AUGMENTATION_WEIGHT * deltas_NW.T @ deltas_NW / max(len(deltas_NW), 1)
        identity = torch.eye(len(mean), dtype=mean.dtype)
        cholesky_factor = torch.linalg.cholesky(torch.lerp(covariance, identity, shrinkage))
        matrix = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T
        params |= {f"{index}.mean": mean, f"{index}.spread": std, f"{index}.matrix": matrix.half()}
    return params


def apply_whitening(params: TensorDict, features: ModalityFeatures) -> list[Tensor]:
    """Return y for each layer, without the leave-one-out correction."""
    whitened_layers = []
    for index, layer in enumerate(features.layers):
        layer_params = select_by_prefix(params, str(index))
        z_NW = (layer - layer_params["mean"]).div_(layer_params["spread"])
        whitened_layers.append(z_NW @ layer_params["matrix"])
    return whitened_layers


def whiten_features(params: TensorDict, features: ModalityFeatures) -> WhitenedFeatures:
    """Whiten `features`, and apply the leave-one-out correction to the rows that were fitted."""
    digests, layers = params["digests"], apply_whitening(params, features)
    fitted_count = len(digests)
    indices_N = torch.searchsorted(digests, features.digests_N).clamp(max=fitted_count - 1)
    was_fitted_N = digests[indices_N] == features.digests_N
    distances_NL = torch.stack([layer.square().sum(1) for layer in layers], dim=1)
    leverage_NL = (
        distances_NL * was_fitted_N[:, None] * (1 - params["shrinkage"]) / (fitted_count - 1)
    )
    gains_NL = 1 / (1 - leverage_NL.clamp(max=MAX_LEVERAGE))
    vectors = [layer.mul_(gains_NL[:, [index]]) for index, layer in enumerate(layers)]
    return WhitenedFeatures(torch.cat(vectors, dim=1), distances_NL * gains_NL)
