"""Plots a reference's normality diagnostics. matplotlib and scipy.stats are imported lazily."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from scanner.checks.reference.diagnostics import (
    ANDERSON_DARLING_CRITICAL_VALUE,
    DAGOSTINO_PEARSON_ALPHA,
    Diagnostics,
    Histogram,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_diagnostics(diagnostics_by_modality: Mapping[str, Diagnostics]) -> "Figure":
    """Plot one row per modality: the two normality tests, the norms and the pairwise cosines."""
    from matplotlib.figure import Figure

    modality_count = len(diagnostics_by_modality)
    figure = Figure(figsize=(16, 3.6 * modality_count), layout="constrained")
    axes_grid = figure.subplots(modality_count, 4, squeeze=False)
    for (modality, diagnostics), axes_row in zip(
        diagnostics_by_modality.items(), axes_grid, strict=True
    ):
        _plot_anderson_darling(axes_row[0], diagnostics)
        _plot_dagostino_pearson(axes_row[1], diagnostics)
        _plot_norms(axes_row[2], diagnostics)
        _plot_cosines(axes_row[3], diagnostics)
        axes_row[0].set_ylabel(f"{modality.capitalize()}s", fontsize="x-large")
    for axes in figure.axes:
        axes.set_yticks([])
        if axes.has_data():
            axes.legend(loc="upper right")
    return figure


def _plot_anderson_darling(axes: "Axes", diagnostics: Diagnostics) -> None:
    _plot_histogram(axes, diagnostics.anderson_darling, "features")
    axes.axvline(ANDERSON_DARLING_CRITICAL_VALUE, color="black", label="maximum to pass")
    pass_rate = diagnostics.anderson_darling_pass_rate
    axes.set(title=f"Anderson-Darling: {pass_rate:.1%} pass", xlabel="mean statistic")


def _plot_dagostino_pearson(axes: "Axes", diagnostics: Diagnostics) -> None:
    _plot_histogram(axes, diagnostics.dagostino_pearson, "features")
    axes.axvline(DAGOSTINO_PEARSON_ALPHA, color="black", label="minimum to pass")
    pass_rate = diagnostics.dagostino_pearson_pass_rate
    axes.set(title=f"D'Agostino-Pearson: {pass_rate:.1%} pass", xlabel="mean p-value")


def _plot_norms(axes: "Axes", diagnostics: Diagnostics) -> None:
    from scipy.stats import chi

    _plot_histogram(axes, diagnostics.norms, "fitted rows")
    if diagnostics.held_out:
        _plot_histogram(axes, diagnostics.held_out.norms, "held-out rows")
    # Fix the y range first: the peak of the chi density would flatten the histograms.
    axes.set_ylim(0, 1.6 * axes.get_ylim()[1])
    norms = diagnostics.chi_mean + diagnostics.chi_std * np.linspace(-4, 4, 200)
    densities = chi.pdf(norms, diagnostics.dimensions)
    axes.plot(norms, densities, color="black", label="chi distribution")
    axes.set(title="Whitened norms", xlabel="norm")


def _plot_cosines(axes: "Axes", diagnostics: Diagnostics) -> None:
    if diagnostics.held_out:
        _plot_histogram(axes, diagnostics.held_out.raw_cosines, "raw")
        _plot_histogram(axes, diagnostics.held_out.whitened_cosines, "whitened")
    axes.set(title="Pairs of held-out rows", xlabel="cosine")


def _plot_histogram(axes: "Axes", histogram: Histogram, label: str) -> None:
    edges = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)
    densities = np.array(histogram.counts) / max(sum(histogram.counts), 1) / np.diff(edges)
    axes.stairs(densities, edges, fill=True, alpha=0.6, label=label)
