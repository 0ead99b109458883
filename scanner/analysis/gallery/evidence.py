"""Says why a row has a reason: the measured value, and the threshold that it crossed."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from scanner.analysis.gallery.selection import SelectedRow
from scanner.checks.common_reasons import ABOVE_LARGEST_ERROR, REVIEW_DROPPED
from scanner.checks.methods import scorer_thresholds
from scanner.checks.reference.store import Reference
from scanner.errors import ShardscanError
from scanner.runs.boilerplate import compute_min_image_count
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.schema import POORLY_RECONSTRUCTED

SCORER_COLUMNS = {
    reason: check.name for check in scorer_thresholds.CHECKS for reason in check.reasons
}
# The columns that help to judge a statistical reason, although its threshold is on the p-value.
RELATED_COLUMNS = {
    "pair_mismatch": ["clip_score"],
    "pair_wrong_label": ["label_class", "predicted_class", "label_error_probability"],
    "image_unknown_class": ["predicted_class", "class_probability"],
    "image_strange": ["image_norm"],
    "caption_unlikely": ["caption_norm"],
    POORLY_RECONSTRUCTED: ["recon_error", "sd_recon_error"],
}


class ReasonExplainer:
    """Explains the reasons of a run's rows at `thresholds`."""

    def __init__(self, run: Run, thresholds: Thresholds) -> None:
        self._run, self._thresholds = run, thresholds

    def explain_reason(self, row: SelectedRow, reason: str) -> str:
        """Return a phrase such as "similarity 0.93 ≥ 0.8". `reason` is one of the row's."""
        columns, details = row
        state = self._run.state
        if reason == REVIEW_DROPPED:
            return "a stored decision"
        if reason.startswith("duplicate_"):
            if (similarity := details.get("similarity")) is None:
                return "matches the kept row"
            return f"similarity {similarity:.3g} ≥ {self._thresholds.duplicate_threshold:g}"
        if reason == "caption_boilerplate":
            min_count = compute_min_image_count(state.row_count)
            return f"on {details.get('boilerplate_images', 'many')} distinct images ≥ {min_count}"
        if reason == ABOVE_LARGEST_ERROR:
            name = state.config.error_column
            return f"{name} {columns[name]:.4g} > {state.reference.largest_error:.4g}"
        p_values = [entry["p_value"] for entry in columns["findings"] if entry["reason"] == reason]
        if reason == POORLY_RECONSTRUCTED and details.get("sd_p_value") is not None:
            p_values.append(details["sd_p_value"])
        if p_value := min(p_values):
            return self._explain_p_value(columns, reason, p_value)
        return self._explain_rule(columns, reason)

    def _explain_p_value(self, columns: dict[str, Any], reason: str, p_value: float) -> str:
        rate, view_names = self._thresholds.false_alarm_rate, self._run.state.config.output_names
        phrases = [f"p-value {p_value:.2g} ≤ {rate:g}"]
        if reason in SCORER_COLUMNS:
            name = view_names[SCORER_COLUMNS[reason]]
            threshold = scorer_thresholds.compute_min_probability(rate)
            if (columns[name] or 0) >= threshold:  # otherwise another check has found the defect
                phrases.insert(0, f"{name} {columns[name]:.3g} ≥ {threshold:.3g}")
        for name in RELATED_COLUMNS.get(reason, ()):
            if (value := columns[view_names.get(name, name)]) is not None:
                phrases.append(f"{name} {value if isinstance(value, str) else f'{value:.3g}'}")
        return "; ".join(phrases)

    def _explain_rule(self, columns: dict[str, Any], reason: str) -> str:
        if reason in ("image_too_small", "image_odd_aspect") and self._shape_limits:
            short_side, long_side = sorted([columns["width"], columns["height"]])
            min_side, max_aspect_ratio = self._shape_limits
            if reason == "image_too_small":
                return f"shorter side {short_side} < {min_side:g} pixels"
            return f"aspect ratio {long_side / short_side:.3g} > {max_aspect_ratio:.3g}"
        return "a rule, at any false-alarm rate"

    @cached_property
    def _shape_limits(self) -> tuple[float, float] | None:
        with suppress(ShardscanError, KeyError):  # the gallery is useful without them
            params = Reference.load(self._run.scoring_reference_directory).check_params
            return params["image_shape.shorter"].item(), params["image_shape.aspect"].item()
        return None
