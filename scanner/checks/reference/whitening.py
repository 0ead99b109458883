"""The whitening of W-CLIP (Betser, Levi and Gilboa, ICML 2025, arXiv 2505.06934).

For raw embeddings x with mean μ and covariance Σ = VΛVᵀ:

    y = Λ^(-1/2) Vᵀ (x − μ)        log-likelihood = −(d·log 2π + ‖y‖²) / 2
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Float32Array, normalize_in_place
from scanner.schema import Floats

# CLIP's last LayerNorm makes Σ singular, so eigenvalues are floored at this times the maximum.
EIGENVALUE_FLOOR = 1e-7
MIN_WHITENING_ROWS = 10
# The embeddings of one input differ by less than this between devices.
MIN_RELATIVE_STD = 5e-3
# Whitened noise of this fraction of √d changes the median norm by less than 0.3%.
MAX_RELATIVE_NOISE = 0.05


class RotatedInverse(NamedTuple):
    """Maps a whitened y to Vᵀx: the raw embedding in the coordinates of the principal axes.

    That takes no matrix product, and preserves norms and cosines.
    """

    shift_D: Float32Array
    scale_D: Float32Array

    def apply(self, whitened_ND: NDArray[Any]) -> Float32Array:
        """Return the rotated raw embeddings."""
        vectors_ND = convert_to_float32(whitened_ND)
        vectors_ND += self.shift_D
        vectors_ND *= self.scale_D
        return vectors_ND

    def to_unit_vectors(self, whitened_ND: NDArray[Any]) -> Float32Array:
        """Return the rotated raw embeddings, with unit length."""
        return normalize_in_place(self.apply(whitened_ND))


@dataclass(frozen=True, kw_only=True, eq=False)
class Whitening:
    """The affine map y = (x − mean) @ matrix.

    Attributes:
        mean: The mean embedding, of size d.
        matrix: A d × d matrix whose columns are in order of decreasing eigenvalue.
        row_count: The number of embeddings that it was fitted on.
        shrinkage: The weight of the scaled identity in the covariance.
    """

    mean: Floats
    matrix: Floats
    row_count: int
    shrinkage: float = 0.0

    @classmethod
    def fit(cls, embeddings_ND: NDArray[Any], *, shrink: bool | None = None) -> Self | None:
        """Fit a whitening, in float64.

        Args:
            embeddings_ND: Raw embeddings.
            shrink: Whether to shrink the covariance. By default, only if N < 2d.

        Returns:
            None if there are fewer than `MIN_WHITENING_ROWS` embeddings, or all are the same.
        """
        row_count, size = embeddings_ND.shape
        if row_count < MIN_WHITENING_ROWS:
            return None
        mean = embeddings_ND.mean(axis=0, dtype=np.float64)
        centered_ND = embeddings_ND - mean
        eigenvalues, eigenvectors = np.linalg.eigh(centered_ND.T @ centered_ND / (row_count - 1))
        if eigenvalues.sum() <= MIN_RELATIVE_STD**2 * (mean @ mean):
            return None
        eigenvalues, eigenvectors = eigenvalues[::-1], eigenvectors[:, ::-1]
        # An eigenvector's sign is arbitrary. Normalize it, so that a fit is reproducible.
        largest_entries = eigenvectors[np.abs(eigenvectors).argmax(axis=0), np.arange(size)]
        eigenvectors = eigenvectors * np.sign(largest_entries)
        shrink = row_count < 2 * size if shrink is None else shrink
        shrinkage = _estimate_shrinkage(eigenvalues, row_count) if shrink else 0.0
        eigenvalues = (1 - shrinkage) * eigenvalues + shrinkage * eigenvalues.mean()
        eigenvalues = np.maximum(eigenvalues, EIGENVALUE_FLOOR * eigenvalues[0])
        matrix = np.ascontiguousarray(eigenvectors / np.sqrt(eigenvalues))
        return cls(mean=mean, matrix=matrix, row_count=row_count, shrinkage=shrinkage)

    def whiten(self, embeddings_ND: NDArray[Any]) -> Floats:
        """Map raw embeddings to the whitened space."""
        return np.asarray((embeddings_ND.astype(np.float64) - self.mean) @ self.matrix)

    def unwhiten(self, whitened_ND: NDArray[Any]) -> Floats:
        """Map whitened vectors back to raw embeddings."""
        return np.asarray(whitened_ND.astype(np.float64) @ self._inverse_matrix + self.mean)

    def compute_norms(self, embeddings_ND: NDArray[Any]) -> Floats:
        """Return the whitened norm of each raw embedding."""
        return compute_norms(self.whiten(embeddings_ND))

    def is_within_tolerance(self, errors_ND: NDArray[Any]) -> bool:
        """Return whether these errors in raw embeddings have a negligible effect on the norms."""
        noise = np.median(compute_norms(errors_ND @ self.matrix))
        return bool(noise <= MAX_RELATIVE_NOISE * math.sqrt(len(self.mean)))

    def compute_log_likelihood(self, norms_N: Floats) -> Floats:
        """Return the standard normal log-density at each whitened norm."""
        return -(len(self.mean) * math.log(2 * math.pi) + norms_N**2) / 2

    @cached_property
    def principal_axes(self) -> Floats:
        """V, whose columns are the unit eigenvectors."""
        return np.asarray(self.matrix / np.linalg.norm(self.matrix, axis=0))

    @cached_property
    def rotated_inverse(self) -> RotatedInverse:
        """The inverse of `whiten`, up to the rotation by `principal_axes`."""
        return RotatedInverse(
            (self.mean @ self.matrix).astype(np.float32),
            (1 / np.linalg.norm(self.matrix, axis=0)).astype(np.float32),
        )

    @cached_property
    def _inverse_matrix(self) -> Floats:
        return np.asarray(np.linalg.inv(self.matrix), np.float64)


def convert_to_float32(values: NDArray[Any]) -> Float32Array:
    """Return a float32 copy of finite values. For float16, this is 5 times as fast as `astype`."""
    if values.dtype != np.float16:
        return values.astype(np.float32)
    bits = values.view(np.int16).astype(np.int32)
    bits <<= 23 - 10  # aligns the mantissas
    bits &= ~(0b111 << 28)  # clears the copies of the sign, in the exponent's 3 further bits
    floats = bits.view(np.float32)
    floats *= 2.0 ** (127 - 15)  # the difference of the exponents' biases
    return floats


def compute_norms(vectors_ND: Floats) -> Floats:
    """Return the Euclidean norms along the last axis."""
    return np.asarray(np.linalg.norm(vectors_ND, axis=-1))


def _estimate_shrinkage(eigenvalues: Floats, row_count: int) -> float:
    """Return the weight of the scaled identity, by oracle approximating shrinkage (OAS)."""
    trace_of_square, squared_trace = np.square(eigenvalues).sum(), eigenvalues.sum() ** 2
    numerator = trace_of_square + squared_trace
    denominator = (row_count + 1) * (trace_of_square - squared_trace / len(eigenvalues))
    return float(numerator / max(denominator, numerator))
