"""Grades the normality of a modality's whitened features, and recommends how to improve it."""

from dataclasses import dataclass
from typing import Literal

from scanner.checks.reference.diagnostics import TEST_GROUP_SIZE, Diagnostics

Grade = Literal["good", "fair", "poor"]

MIN_GOOD_PASS_RATE = 0.9  # The lowest pass rate in the W-CLIP paper is 90.1%.
MIN_FAIR_PASS_RATE = 0.7
MIN_DISTINCT_FRACTION = 0.8
# After a fit on n normal rows of d dimensions, held-out features have a variance near n / (n − d).
MAX_HELD_OUT_VARIANCE = 1.5
RECOMMENDED_ROWS_PER_DIMENSION = 5
GRADE_DESCRIPTIONS: dict[Grade, str] = {
    "good": "The whitened features are close to standard normal, so the log-likelihood ranks rows "
    "reliably.",
    "fair": "The whitened features are only approximately standard normal, so the log-likelihood "
    "ranks rows approximately.",
    "poor": "The whitened features are far from normal, so the norm is a distance from the mean "
    "and not a likelihood.",
}


@dataclass(frozen=True, kw_only=True)
class NormalityVerdict:
    """The assessment of one modality's whitening.

    Attributes:
        grade: How close the whitened features are to standard normal.
        meaning: What the grade implies for the log-likelihood.
        advice: Recommendations for a better fit. Empty if the grade is "good".
    """

    grade: Grade
    meaning: str
    advice: list[str]


def grade_diagnostics(diagnostics: Diagnostics, modality: str) -> NormalityVerdict:
    """Grade the diagnostics of one modality.

    Returns:
        The grade "poor" if the pass rate of either normality test is below MIN_FAIR_PASS_RATE.
        Otherwise "fair" if there is any advice, and "good" if there is none.
    """
    pass_rate = min(diagnostics.anderson_darling_pass_rate, diagnostics.dagostino_pearson_pass_rate)
    advice = []
    if diagnostics.distinct_rows < MIN_DISTINCT_FRACTION * diagnostics.rows:
        advice.append(
            f"Only {diagnostics.distinct_rows:,} of the {diagnostics.rows:,} {modality}s are "
            "distinct. Fit on deduplicated rows, or ignore this modality if it is generated from "
            "a template."
        )
    elif pass_rate < MIN_GOOD_PASS_RATE:
        advice.append(
            f"{pass_rate:.1%} of the features pass the stricter test, which is below "
            f"{MIN_GOOD_PASS_RATE:.0%}. If the {modality}s form a few distinct clusters, fit a "
            "reference for each cluster. If some are extreme outliers, fit again without the rows "
            "that a scan flags."
        )
    if problem := _describe_sample_size_problem(diagnostics):
        min_row_count = max(
            RECOMMENDED_ROWS_PER_DIMENSION * diagnostics.dimensions, TEST_GROUP_SIZE
        )
        if diagnostics.distinct_rows < min_row_count:
            sample = f"at least {min_row_count:,} distinct {modality}s"
        else:
            sample = f"a larger or more homogeneous sample of {modality}s"
        advice.append(f"{problem} Fit on {sample} (see --sample-rows).")

    grade: Grade = "fair" if advice else "good"
    if pass_rate < MIN_FAIR_PASS_RATE:
        grade = "poor"
    return NormalityVerdict(grade=grade, meaning=GRADE_DESCRIPTIONS[grade], advice=advice)


def _describe_sample_size_problem(diagnostics: Diagnostics) -> str | None:
    if diagnostics.shrinkage:
        return "There are fewer than two rows per dimension, so the covariance was shrunk."
    if diagnostics.held_out is None or diagnostics.rows < TEST_GROUP_SIZE:
        return "There are too few rows for reliable tests."
    if (variance := diagnostics.held_out.variance) > MAX_HELD_OUT_VARIANCE:
        return (
            f"Held-out rows have a variance of {variance:.2f} instead of 1, so new rows will have "
            "lower likelihoods than the fitted rows."
        )
    return None
