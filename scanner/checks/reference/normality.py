"""Computes a whitening's diagnostics from its training embeddings, which only a fit has."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr
from scipy.stats import normaltest

from scanner.checks.reference.diagnostics import (
    ANDERSON_DARLING_CRITICAL_VALUE,
    DAGOSTINO_PEARSON_ALPHA,
    TEST_GROUP_SIZE,
    Diagnostics,
    HeldOutDiagnostics,
    Histogram,
)
from scanner.checks.reference.whitening import MIN_WHITENING_ROWS, Whitening, compute_norms
from scanner.schema import Floats

FEATURE_BATCH_SIZE = 32  # bounds memory
FOLD_COUNT = 5  # one fold is held out
# These two bound the time.
MAX_TESTED_ROWS = 10_000
MAX_COSINE_ROWS = 1_000
BIN_COUNT = 30
TRIMMED_FRACTION = 0.002  # at each end of a histogram
DIAGNOSTIC_DECIMALS = 4
# A few coordinates distinguish rows as reliably as all of them.
KEY_DIMENSIONS = 4

NormalityTest = Callable[[Floats], Floats]


def compute_anderson_darling(samples: Floats) -> Floats:
    """Return A² along the last axis: a vectorized equivalent of `scipy.stats.anderson`.

    A² = −n − Σᵢ (2i − 1)/n · (log Φ(zᵢ) + log Φ(−zₙ₊₁₋ᵢ)), for the sorted, standardized z.
    """
    count, z = samples.shape[-1], np.sort(samples)
    z = (z - z.mean(axis=-1, keepdims=True)) / z.std(axis=-1, ddof=1, keepdims=True)
    weights = np.arange(1, 2 * count, 2) / count
    return np.asarray(-count - (log_ndtr(z) + log_ndtr(-z[..., ::-1])) @ weights)


def compute_dagostino_pearson(samples: Floats) -> Floats:
    """Return the p-value of the omnibus test of skewness and kurtosis, along the last axis."""
    return np.asarray(normaltest(samples, axis=-1).pvalue)


def run_test_per_feature(
    test: NormalityTest, vectors_ND: Floats, group_size: int = TEST_GROUP_SIZE
) -> Floats:
    """Run a normality test on each feature, in groups of consecutive rows.

    Args:
        test: Reduces the last axis to a statistic or a p-value.
        vectors_ND: The rows to test.
        group_size: The rows per group, capped at N. The remainder is dropped, because a smaller
            group would pass more easily.

    Returns:
        Each feature's mean result over the groups. NaN if the feature is constant in a group.
    """
    group_size = min(group_size, len(vectors_ND))
    grouped_ND = vectors_ND[: len(vectors_ND) // group_size * group_size]
    results = []
    for start in range(0, vectors_ND.shape[1], FEATURE_BATCH_SIZE):
        features_FN = np.ascontiguousarray(grouped_ND[:, start : start + FEATURE_BATCH_SIZE].T)
        with warnings.catch_warnings(action="ignore"):  # about constant features and small samples
            results.append(test(features_FN.reshape(len(features_FN), -1, group_size)).mean(axis=1))
    return np.concatenate(results)


def compute_diagnostics(embeddings_ND: NDArray[Any], whitening: Whitening) -> Diagnostics:
    """Measure how close `whitening` brings its raw training embeddings to standard normal."""
    # Shuffle, or each group of a sorted dataset would contain a single kind of row.
    embeddings_ND = np.random.default_rng(0).permutation(embeddings_ND)
    whitened_ND = whitening.whiten(embeddings_ND)
    row_count, size = whitened_ND.shape
    statistics_D, ungrouped_statistics_D, p_values_D, ungrouped_p_values_D = (
        run_test_per_feature(test, whitened_ND[:MAX_TESTED_ROWS], group_size)
        for test in (compute_anderson_darling, compute_dagostino_pearson)
        for group_size in (TEST_GROUP_SIZE, row_count)
    )
    keys = embeddings_ND[:, :KEY_DIMENSIONS]
    distinct_ids_N = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    chi_mean = math.sqrt(2) * math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
    critical_value, alpha = ANDERSON_DARLING_CRITICAL_VALUE, DAGOSTINO_PEARSON_ALPHA
    return Diagnostics(
        rows=row_count,
        distinct_rows=int(distinct_ids_N.max()) + 1,
        dimensions=size,
        shrinkage=_round_mean(whitening.shrinkage),
        tested_rows=min(row_count, MAX_TESTED_ROWS),
        anderson_darling=_build_histogram(statistics_D),
        anderson_darling_pass_rate=_round_mean(statistics_D < critical_value),
        dagostino_pearson=_build_histogram(p_values_D),
        dagostino_pearson_pass_rate=_round_mean(p_values_D > alpha),
        whole_sample_anderson_darling_mean=_round_mean(ungrouped_statistics_D),
        whole_sample_anderson_darling_pass_rate=_round_mean(
            ungrouped_statistics_D < critical_value
        ),
        whole_sample_dagostino_pearson_mean=_round_mean(ungrouped_p_values_D),
        whole_sample_dagostino_pearson_pass_rate=_round_mean(ungrouped_p_values_D > alpha),
        norms=_build_histogram(compute_norms(whitened_ND)),
        chi_mean=_round_mean(chi_mean),
        chi_std=_round_mean(math.sqrt(size - chi_mean**2)),
        # Duplicates share a fold, or a held-out row would leak into the training rows.
        held_out=_evaluate_held_out(
            embeddings_ND, distinct_ids_N % FOLD_COUNT == 0, shrink=whitening.shrinkage > 0
        ),
    )


def _evaluate_held_out(
    embeddings_ND: NDArray[Any], is_held_out_N: NDArray[Any], *, shrink: bool
) -> HeldOutDiagnostics | None:
    whitening = Whitening.fit(embeddings_ND[~is_held_out_N], shrink=shrink)
    raw_ND = embeddings_ND[is_held_out_N]
    if whitening is None or len(np.unique(raw_ND[:, :KEY_DIMENSIONS], axis=0)) < MIN_WHITENING_ROWS:
        return None
    whitened_ND = whitening.whiten(raw_ND)
    centered_ND = whitened_ND - whitened_ND.mean(axis=0)
    raw_cosines = _compute_pairwise_cosines(raw_ND[:MAX_COSINE_ROWS].astype(np.float64))
    return HeldOutDiagnostics(
        rows=len(raw_ND),
        variance=_round_mean(whitened_ND.var(axis=0, ddof=1)),
        correlation=_round_mean(np.abs(_compute_pairwise_cosines(centered_ND.T))),
        chance_correlation=_round_mean(math.sqrt(2 / (math.pi * (len(raw_ND) - 1)))),
        norms=_build_histogram(compute_norms(whitened_ND)),
        raw_cosines=_build_histogram(raw_cosines),
        whitened_cosines=_build_histogram(_compute_pairwise_cosines(whitened_ND[:MAX_COSINE_ROWS])),
    )


def _compute_pairwise_cosines(vectors_ND: Floats) -> Floats:
    unit_vectors_ND = vectors_ND / compute_norms(vectors_ND)[:, None].clip(np.finfo(float).tiny)
    return np.asarray((unit_vectors_ND @ unit_vectors_ND.T)[np.triu_indices(len(vectors_ND), 1)])


def _round_mean(values: NDArray[Any] | float) -> float:
    return round(float(_select_finite(values).mean()), DIAGNOSTIC_DECIMALS)


def _build_histogram(values: Floats) -> Histogram:
    values = _select_finite(values)
    quantiles = np.quantile(values, [TRIMMED_FRACTION, 1 - TRIMMED_FRACTION])
    low, high = quantiles.round(DIAGNOSTIC_DECIMALS)
    counts, edges = np.histogram(values, BIN_COUNT, (low, high))
    return Histogram(
        mean=_round_mean(values),
        std=_round_mean(float(values.std())),
        low=float(edges[0]),
        high=float(edges[-1]),
        counts=counts.tolist(),
    )


def _select_finite(values: NDArray[Any] | float) -> Floats:
    """Drop the NaN of a constant feature, which fails its test but is excluded from means."""
    array = np.asarray(values, np.float64)
    finite_values = array[np.isfinite(array)]
    return finite_values if finite_values.size else np.zeros(1)
