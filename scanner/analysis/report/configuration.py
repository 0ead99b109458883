"""Describes a run's configuration for display in its report."""

from scanner.runs.state import RunState
from scanner.runs.thresholds import Thresholds
from scanner.scorers.heads import has_trained_heads
from scanner.utils.text import format_count
from scanner.utils.version import __version__

MAX_LISTED_DATA_ROOTS = 3


def describe_configuration(state: RunState, thresholds: Thresholds) -> dict[str, str]:
    """Return the `recipe` of a report: a label and a description for each setting that applies.

    Args:
        state: The run's state.
        thresholds: The report's, which can differ from the run's.
    """
    config = state.config
    columns = config.column_options.columns_by_role
    descriptions = {
        "Data": _describe_data_roots(state),
        "Columns": ", ".join(f"{role} = {column}" for role, column in columns.items() if column),
        "Kept columns": ", ".join(config.column_options.keep or ()),
        "Model": str(config.model),
        "Image scorers": (
            "Approximated with prompts, since this model has no trained heads. They flag no row"
            if config.output_columns and not has_trained_heads(config.model)
            else ""
        ),
        "Reference": _describe_reference(state),
        "Fit options": _describe_fit_options(state),
        "Denoiser latent": config.latent,
        "False-alarm rate": f"{100 * thresholds.false_alarm_rate:g}%",
        "Paper rule": (
            f"Reconstruction errors above {state.reference.largest_error} are flagged"
            if thresholds.paper_rule
            else ""
        ),
        "Ignored reasons": ", ".join(thresholds.ignore_reasons),
        "Review": "Decisions overrule the flags" if state.curation.review_name else "",
        "Added columns": ", ".join(state.curation.column_names),
        "Duplicates": _describe_duplicate_rule(state),
        "Duplicate threshold": (
            f"A similarity of at least {thresholds.duplicate_threshold:g}"
            if config.detects_duplicates and state.progress.dataset_tables_version
            else ""
        ),
        "Captions": (
            "Treated as labels, so repetition alone is not boilerplate"
            if state.statistics.captions_are_labels
            else ""
        ),
        "Versions": f"Recipe version {config.recipe_version}, reported by shardscan {__version__}",
    }
    return {label: description for label, description in descriptions.items() if description}


def _describe_data_roots(state: RunState) -> str:
    data_roots = state.config.data_roots
    description = ", ".join(data_roots[:MAX_LISTED_DATA_ROOTS])
    omitted_count = len(data_roots) - MAX_LISTED_DATA_ROOTS
    return f"{description} and {omitted_count:,} more" if omitted_count > 0 else description


def _describe_reference(state: RunState) -> str:
    reference = state.reference
    if not reference.fingerprint:
        return "Not fitted yet"
    calibration_rows = format_count(reference.calibration_row_count, "row")
    description = f"{reference.fingerprint}, calibrated on {calibration_rows}"
    if state.config.adaptation:
        return f"{description}, built in and adapted to this data, so the rate is approximate"
    return f"{description}, built in" if reference.is_built_in else description


def _describe_fit_options(state: RunState) -> str:
    if state.config.fit_options is None or state.reference.is_built_in:
        return ""
    options = state.config.fit_options.describe_explicit_options()
    return "; ".join(f"{option} {value}" for option, value in options.items())


def _describe_duplicate_rule(state: RunState) -> str:
    if not state.config.detects_duplicates:
        return "Detection is disabled"
    if state.statistics.has_multiple_captions:
        return "Duplicates that repeat a caption are flagged"
    return "All rows of a group except one are flagged"
