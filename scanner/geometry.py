"""The public W-CLIP API: whitening, log-likelihoods and full-circle SLERP.

For the angle θ between vectors a and b, and t = ω/θ, SLERP is

    (sin((1 − t)θ)·a + sin(tθ)·b) / sin θ  =  cos ω·a + sin ω·(b − cos θ·a) / sin θ

This module computes the right-hand side. It never divides by θ, and it equals −a at ω = 180° for
every b.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from scanner.checks.reference.store import Reference
from scanner.checks.reference.whitening import Whitening, compute_norms
from scanner.errors import RefusedError
from scanner.runs.loading import resolve_reference_directory
from scanner.schema import Floats
from scanner.storage.location import PathLike

# Below this sin θ, rounding error would determine the plane of the circle.
MIN_SINE = 1e-9


def angle(source: ArrayLike, target: ArrayLike) -> float:
    """Return the angle θ between two vectors, in degrees.

    Unlike the arccosine of the cosine similarity, the result is accurate near 0° and 180°.

    Args:
        source: A nonzero vector of shape (D,).
        target: A nonzero vector of shape (D,).

    Raises:
        RefusedError: A vector is zero or not finite, or the shapes are not both (D,).
    """
    source_D, target_D = (
        vector_D / np.linalg.norm(vector_D) for vector_D in _to_vector_pair(source, target)
    )
    half_angle = math.atan2(
        np.linalg.norm(source_D - target_D), np.linalg.norm(source_D + target_D)
    )
    return math.degrees(2 * half_angle)


def circle(source: ArrayLike, target: ArrayLike, degrees: ArrayLike) -> Floats:
    """Return points on the full SLERP circle through two vectors, without whitening.

    Vectors with different norms give an ellipse, which elongates as they approach collinearity.

    Args:
        source: The point at 0°, of shape (D,).
        target: The point at `angle(source, target)`, of shape (D,).
        degrees: The angles ω to evaluate: a scalar, or an array of any shape.

    Returns:
        An array of shape (*degrees.shape, D).

    Raises:
        RefusedError: The vectors are collinear, zero or not both of shape (D,), or an argument is
            not finite.
    """
    source_D, target_D = _to_vector_pair(source, target)
    theta = math.radians(angle(source_D, target_D))
    if math.sin(theta) < MIN_SINE:
        raise RefusedError("source and target are collinear, so they define no unique circle.")
    omega = np.radians(_to_finite_array(degrees, "degrees"))[..., None]
    point_at_90_D = (target_D - math.cos(theta) * source_D) / math.sin(theta)
    return np.asarray(np.cos(omega) * source_D + np.sin(omega) * point_at_90_D)


@dataclass(frozen=True)
class Space:
    """The whitened embedding space of one modality of a reference.

    `embeddings`, `source` and `target` are raw, unnormalized CLIP embeddings. `embeddings` and
    `whitened` have the shape (..., D): one vector or an array of vectors. Every method raises
    RefusedError for values that are not finite, or whose last axis is not `dimensions`.
    """

    whitening: Whitening

    @classmethod
    def load(cls, reference: PathLike | None = None, side: str = "image") -> Self:
        """Load the space of a stored reference.

        Args:
            reference: A reference directory, a run directory, or None for the built-in reference.
            side: The modality: "image" or "caption".

        Raises:
            ShardscanError: The reference cannot be read, or has no whitening for `side`.
        """
        return cls.from_reference(Reference.load(resolve_reference_directory(reference)), side)

    @classmethod
    def from_reference(cls, reference: Reference, modality: str = "image") -> Self:
        """Return the space of a loaded reference.

        Raises:
            RefusedError: `reference` has no whitening for `modality`.
        """
        if modality not in reference.whitenings:
            available_modalities = " and ".join(map(repr, reference.whitenings))
            raise RefusedError(
                f"The reference has no whitening for {modality!r}, only for {available_modalities}."
            )
        return cls(reference.whitenings[modality])

    @property
    def dimensions(self) -> int:
        """The embedding size D."""
        return len(self.whitening.mean)

    def whiten(self, embeddings: ArrayLike) -> Floats:
        """Map raw embeddings to whitened vectors of the same shape."""
        return self.whitening.whiten(self._to_vectors(embeddings))

    def unwhiten(self, whitened: ArrayLike) -> Floats:
        """Map whitened vectors, such as those of the `embeddings` view, to raw embeddings."""
        return self.whitening.unwhiten(self._to_vectors(whitened))

    def norm(self, embeddings: ArrayLike) -> Floats:
        """Return the Euclidean norm of each embedding after whitening."""
        return compute_norms(self.whiten(embeddings))

    def log_likelihood(self, embeddings: ArrayLike) -> Floats:
        """Return the standard normal log-density of each embedding after whitening."""
        return self.whitening.compute_log_likelihood(self.norm(embeddings))

    def rescale(self, embeddings: ArrayLike) -> Floats:
        """Return raw embeddings with the same whitened direction and a whitened norm of √D.

        Raises:
            RefusedError: An embedding equals the mean, whose whitened norm is 0.
        """
        whitened = self.whiten(embeddings)
        norms = compute_norms(whitened)
        if not norms.all():
            raise RefusedError("The mean embedding has no direction, so it cannot be rescaled.")
        return self.unwhiten(whitened * (math.sqrt(self.dimensions) / norms[..., None]))

    def angle(self, source: ArrayLike, target: ArrayLike) -> float:
        """Return the angle between two embeddings after whitening, in degrees."""
        return angle(self.whiten(source), self.whiten(target))

    def slerp(self, source: ArrayLike, target: ArrayLike, degrees: ArrayLike) -> Floats:
        """Interpolate around the full circle through two embeddings, in whitened space.

        Args:
            source: The embedding at 0°, of shape (D,).
            target: The embedding at `self.angle(source, target)`, of shape (D,).
            degrees: The angles to evaluate: a scalar, or an array of any shape.

        Returns:
            Raw embeddings, of shape (*degrees.shape, D).

        Raises:
            RefusedError: `source` and `target` are collinear after whitening.
        """
        return self.unwhiten(circle(self.whiten(source), self.whiten(target), degrees))

    def _to_vectors(self, values: ArrayLike) -> Floats:
        vectors = _to_finite_array(values, "embeddings")
        if vectors.shape[-1:] != (self.dimensions,):
            raise RefusedError(
                f"The reference's embeddings have {self.dimensions} dimensions, "
                f"but the input has the shape {np.shape(vectors)}."
            )
        return vectors


def _to_finite_array(values: ArrayLike, parameter_name: str) -> Floats:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"{parameter_name} must be an array of numbers: {error}") from error
    if not np.isfinite(array).all():
        raise RefusedError(f"{parameter_name} must not contain NaN or infinity.")
    return array


def _to_vector_pair(source: ArrayLike, target: ArrayLike) -> tuple[Floats, Floats]:
    source_D, target_D = _to_finite_array(source, "source"), _to_finite_array(target, "target")
    if source_D.ndim != 1 or source_D.shape != target_D.shape:
        raise RefusedError(
            "source and target must be two vectors of equal size, not of shapes "
            f"{source_D.shape} and {target_D.shape}."
        )
    if not (source_D.any() and target_D.any()):
        raise RefusedError("source and target must be nonzero: a zero vector has no direction.")
    return source_D, target_D
