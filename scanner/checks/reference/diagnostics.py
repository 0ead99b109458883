"""The stored statistics of how close a fit's whitened embeddings are to standard normal."""

from scanner.storage.metadata import StoredModel

TEST_GROUP_SIZE = 250  # rows per normality test
ANDERSON_DARLING_CRITICAL_VALUE = 0.752  # a feature passes with a lower statistic
DAGOSTINO_PEARSON_ALPHA = 0.05  # a feature passes with a higher p-value


class Histogram(StoredModel):
    """A distribution. `counts` has equal bins from `low` to `high`, which exclude outliers."""

    mean: float
    std: float
    low: float
    high: float
    counts: list[int]


class HeldOutDiagnostics(StoredModel):
    """Statistics of rows under a whitening that was fitted without them.

    Attributes:
        rows: The number of held-out rows.
        variance: The mean variance of a whitened feature.
        correlation: The mean absolute correlation between two whitened features.
        chance_correlation: The expected `correlation` of independent features, for `rows` rows.
        norms: The whitened norms.
        raw_cosines: The cosines between pairs of rows, before whitening.
        whitened_cosines: The same, after whitening.
    """

    rows: int
    variance: float
    correlation: float
    chance_correlation: float
    norms: Histogram
    raw_cosines: Histogram
    whitened_cosines: Histogram


class Diagnostics(StoredModel):
    """The normality statistics of one modality.

    A test's results are distributed over the features. Each feature's result is a mean over groups
    of `TEST_GROUP_SIZE` rows, except in the `whole_sample` fields. `chi_mean` and `chi_std` are the
    moments that `norms` would have for standard normal features. `held_out` is None if the sample
    has too few distinct rows to hold any out.
    """

    rows: int
    distinct_rows: int
    dimensions: int
    shrinkage: float
    tested_rows: int
    anderson_darling: Histogram
    anderson_darling_pass_rate: float
    dagostino_pearson: Histogram
    dagostino_pearson_pass_rate: float
    whole_sample_anderson_darling_mean: float
    whole_sample_anderson_darling_pass_rate: float
    whole_sample_dagostino_pearson_mean: float
    whole_sample_dagostino_pearson_pass_rate: float
    norms: Histogram
    chi_mean: float
    chi_std: float
    held_out: HeldOutDiagnostics | None
