"""Decides which checks a reference can run, from the keys of its tensors. Imports no torch.

A reference omits a check if its sample or options could not support it. That is different from a
check that was added after the fit, which a new fit would enable.
"""

import logging
from collections.abc import Collection

from scanner.checks.base import Check
from scanner.checks.methods import CHECKS
from scanner.checks.metrics.names import METRIC_PARAM_PREFIXES
from scanner.checks.reference.store import Reference

logger = logging.getLogger(__name__)

# A fit stores the key `omitted.NAME` for a check that it tried and could not fit. These checks
# predate that key, so every reference has tried them, and storing it would change fingerprints.
IMPLICITLY_OMITTED_CHECKS = frozenset({"caption_directions", "image_directions", "pair_label"})


def is_check_fitted(check: Check, param_keys: Collection[str]) -> bool:
    """Return whether `param_keys` has the parameters and the calibration that `check` needs."""
    if check.alpha_fraction:
        return f"{check.name}.knots" in param_keys
    if check.has_params and not _has_prefix(param_keys, check.name):
        return False
    needs_calibration = not (check.is_rule or check.scores_are_p_values)
    return not needs_calibration or f"tails.{check.name}.slope" in param_keys


def find_unfitted_checks(param_keys: Collection[str]) -> list[str]:
    """Find the checks that a reference cannot run, although it meets their requirements.

    Args:
        param_keys: The keys of `Reference.check_params`.

    Returns:
        The names of the checks, except those that the fit omitted.
    """
    if not _has_prefix(param_keys, "whitening"):  # the sample was too small to fit any check
        return []
    return [
        check.name
        for check in CHECKS
        if not is_check_fitted(check, param_keys)
        and check.name not in IMPLICITLY_OMITTED_CHECKS
        and f"omitted.{check.name}" not in param_keys
        and _meets_requirements(check, param_keys)
    ]


def warn_about_unfitted_checks(reference: Reference) -> None:
    """Log a warning that names the checks that were added after `reference` was fitted."""
    if check_names := find_unfitted_checks(reference.check_params):
        logger.warning(
            "The reference has no parameters or calibration for these checks, so they are "
            "skipped: %s. To run them, fit a new reference.",
            ", ".join(check_names),
        )


def _meets_requirements(check: Check, param_keys: Collection[str]) -> bool:
    prefixes = [f"whitening.{modality}" for modality in check.required_modalities]
    prefixes += [METRIC_PARAM_PREFIXES[metric] for metric in check.required_metrics]
    return all(_has_prefix(param_keys, prefix) for prefix in prefixes)


def _has_prefix(param_keys: Collection[str], prefix: str) -> bool:
    start = f"{prefix}."
    return any(key.startswith(start) for key in param_keys)
