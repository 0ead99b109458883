"""The signatures of runs from the first release, and the rule by which they match.

One is 192 whitened features and the centered gray levels of an 8×8 thumbnail, as int8.
"""

import numpy as np
import pyarrow as pa

from scanner.checks.duplicates.format import (
    Descriptors,
    Float32Array,
    Indices,
    Vectors,
    to_unit_vectors,
    unpack_binary_column,
)
from scanner.runs.run import Run

LAST_RECIPE_VERSION = 5
FEATURE_COUNT, THUMBNAIL_SIDE = 192, 8
SIGNATURE_DTYPE = np.dtype(
    [("features", "i1", FEATURE_COUNT), ("thumbnail", "i1", THUMBNAIL_SIDE**2)]
)
MIN_COSINE, MIN_COMBINED_SIMILARITY = 0.78, 1.65


def has_first_signatures(run: Run) -> bool:
    """Return whether the run's signatures have this format."""
    return run.state.config.recipe_version <= LAST_RECIPE_VERSION


def unpack_signatures(table: pa.Table) -> tuple[Vectors, Descriptors]:
    """Return the vectors and the descriptors of the non-null rows of a part."""
    descriptors = unpack_binary_column(table["signature"], SIGNATURE_DTYPE)
    return descriptors["features"], descriptors


def compute_similarities(descriptors: Descriptors, pairs_N2: Indices) -> Float32Array:
    """Return 1 for each pair that matches, and 0 for the others."""
    first, second = descriptors[pairs_N2.T]

    def compute_cosines(left: Vectors, right: Vectors) -> Float32Array:
        return np.asarray(np.vecdot(to_unit_vectors(left), to_unit_vectors(right)))

    mirrored = (
        first["thumbnail"].reshape(-1, THUMBNAIL_SIDE)[:, ::-1].reshape(-1, THUMBNAIL_SIDE**2)
    )
    cosines_N = compute_cosines(first["features"], second["features"])
    correlations_N = np.maximum(
        *(compute_cosines(levels, second["thumbnail"]) for levels in (first["thumbnail"], mirrored))
    )
    is_match_N = (cosines_N >= MIN_COSINE) & (cosines_N + correlations_N >= MIN_COMBINED_SIMILARITY)
    return np.asarray(is_match_N, np.float32)
