"""Chooses histogram bins for a run's scores, and bins the reference's distribution to match."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.analysis.report.queries import PROBABILITY_SUFFIXES
from scanner.analysis.report.schema import Distribution
from scanner.checks.reference.store import Reference
from scanner.errors import ShardscanError
from scanner.runs.run import Run
from scanner.runs.state import RunState
from scanner.schema import SCORES

MAX_BIN_COUNT = 40
# Blocks are counted in a range that extends to multiples of this many bins, so that their cached
# histograms remain valid when new rows move a quantile.
COUNTED_BIN_MULTIPLE = 20
PROBABILITY_EDGES = [index / 20 for index in range(1, 20)]
STANDARD_SCORES = (
    "ood_p_value",
    "ood_score",
    "image_norm",
    "caption_norm",
    "clip_score",
    "recon_error",
    "mcm",
    "negative_score",
)


class _SurvivalFunction(NamedTuple):
    """Values of `ood_score`, and the log of the fraction of reference rows above each."""

    knots: NDArray[Any]
    log_p_values: NDArray[Any]


class ScoreBins:
    """The histogram bins of each score that a run has values for.

    Args:
        run: Supplies the reference, whose `ood_score` distribution is used if it can be read.
        score_ranges: A low and a high quantile of each score, or None if it has no values.

    Attributes:
        edges_by_score: Ascending bin edges. The first and last bins are unbounded.
    """

    def __init__(self, run: Run, score_ranges: Mapping[str, list[float] | None]) -> None:
        self._descriptions = describe_plotted_scores(run.state)
        self._survival = _load_survival_function(run)
        self.edges_by_score = {
            score: _select_edges(score, *score_range)
            for score, score_range in score_ranges.items()
            if score_range
        }
        if ood_score_range := score_ranges["ood_score"]:
            self.edges_by_score["ood_p_value"] = PROBABILITY_EDGES
            if self._survival:
                # Corrupted rows score so high that the reference would occupy few bins, so the
                # range is limited to twice the reference's.
                knots, log_p_values = self._survival
                low, high = np.interp(-np.log([0.998, 0.005]), -log_p_values, knots).tolist()
                high = min(max(high, ood_score_range[1]), 2 * high - low)
                self.edges_by_score["ood_score"] = _compute_round_edges(low, high)

    @property
    def counted_edges_by_score(self) -> dict[str, list[float]]:
        """A superset of each score's edges, which seldom changes when rows are added."""
        return {score: _extend_edges(edges) for score, edges in self.edges_by_score.items()}

    def build_distribution(self, score: str, row_counts: Mapping[float, int]) -> Distribution:
        """Combine the run's histogram of `score` with the reference's, if there is one.

        Args:
            score: A key of `edges_by_score`.
            row_counts: DuckDB's histogram for `counted_edges_by_score`, keyed by upper edge.
        """
        edges, survival = self.edges_by_score[score], None
        if score == "ood_p_value":
            survival = 1 - np.array(edges)
        elif score == "ood_score" and self._survival:
            survival = np.exp(np.interp(edges, *self._survival))
        reference_fractions = None
        if survival is not None:
            reference_fractions = (-np.diff([1, *survival, 0])).round(6).tolist()
        bin_counts = [0] * (len(edges) + 1)
        for upper_edge, row_count in row_counts.items():
            bin_counts[bisect_left(edges, upper_edge)] += row_count
        return Distribution(
            score=score,
            description=self._descriptions[score],
            edges=edges,
            rows=bin_counts,
            reference=reference_fractions,
        )


def describe_plotted_scores(state: RunState) -> dict[str, str]:
    """Return the descriptions of STANDARD_SCORES and of the run's float outputs, by view name."""
    config = state.config
    fields = [
        *map(SCORES.field, STANDARD_SCORES),
        *config.output_schema,
        *state.curation.score_schema,
    ]
    return {
        config.output_names.get(field.name, field.name): field.metadata[b"description"].decode()
        for field in fields
        if pa.types.is_floating(field.type)
    }


def _load_survival_function(run: Run) -> _SurvivalFunction | None:
    try:
        params = Reference.load(run.reference_directory).check_params
    except ShardscanError:  # The run's histograms are useful without the reference's.
        return None
    if "p_values.knots" not in params:
        return None
    return _SurvivalFunction(params["p_values.knots"], params["p_values.log_p"])


def _select_edges(score: str, low: float, high: float) -> list[float]:
    """A probability gets its whole range, so that its threshold of 0.5 is always visible."""
    is_probability = score.endswith(PROBABILITY_SUFFIXES) and 0 <= low <= high <= 1
    return PROBABILITY_EDGES if is_probability else _compute_round_edges(low, high)


def _extend_edges(edges: list[float]) -> list[float]:
    """Extend `edges`, which are multiples of a width with one significant digit, at both ends."""
    width = Decimal(f"{(edges[-1] - edges[0]) / (len(edges) - 1):.0e}")
    step = float(width) * COUNTED_BIN_MULTIPLE
    if not step:  # the bins are narrower than the precision of their edges
        return edges
    # The offset keeps the rounding error of a quotient from deciding the range.
    start, stop = math.floor(edges[0] / step - 0.01), math.ceil(edges[-1] / step + 0.01)
    indices = range(start * COUNTED_BIN_MULTIPLE, stop * COUNTED_BIN_MULTIPLE + 1)
    return sorted({*edges, *(float(index * width) for index in indices)})


def _compute_round_edges(low: float, high: float) -> list[float]:
    """Cover `low` to `high` with edges at multiples of 1, 2 or 5 times a power of ten."""
    min_width = ((high - low) or abs(high) or 1) / MAX_BIN_COUNT
    exponent = math.floor(math.log10(min_width))
    widths = (mantissa * 10.0**exponent for mantissa in (1, 2, 5, 10))
    bin_width = next(width for width in widths if width >= min_width)
    first_index = math.floor(low / bin_width)
    last_index = max(math.ceil(high / bin_width), first_index + 1)
    return [round(index * bin_width, -exponent) for index in range(first_index, last_index + 1)]
