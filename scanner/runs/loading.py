"""Resolves and validates the run, reference and thresholds that a command receives."""

import logging
import math
from collections.abc import Collection, Iterable, Sequence

from scanner.checks.reasons import REASON_CATALOG
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.errors import RefusedError
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds, parse_threshold_options
from scanner.schema import MAX_FALSE_ALARM_RATE, MIN_DUPLICATE_THRESHOLD
from scanner.storage.location import Location, PathLike
from scanner.storage.metadata import RUN_METADATA_NAME
from scanner.utils.text import format_suggestion

logger = logging.getLogger(__name__)

# With fewer calibration rows beyond a threshold, sampling noise dominates its value.
MIN_EXPECTED_FALSE_ALARMS = 5


def validate_false_alarm_rate(false_alarm_rate: float | None) -> None:
    """Raise RefusedError unless `false_alarm_rate` is None or in [0, MAX_FALSE_ALARM_RATE]."""
    if false_alarm_rate is not None and not 0 <= false_alarm_rate <= MAX_FALSE_ALARM_RATE:
        raise RefusedError(
            f"--false-alarm-rate must be a fraction from 0 to {MAX_FALSE_ALARM_RATE}, such as 0.02 "
            f"for 2%, not {false_alarm_rate:g}."
        )


def validate_duplicate_threshold(duplicate_threshold: float | None) -> None:
    """Raise RefusedError unless the threshold is None or in [MIN_DUPLICATE_THRESHOLD, 1]."""
    if duplicate_threshold is not None and not MIN_DUPLICATE_THRESHOLD <= duplicate_threshold <= 1:
        raise RefusedError(
            f"--duplicate-threshold must be a similarity from {MIN_DUPLICATE_THRESHOLD} to 1, "
            f"not {duplicate_threshold:g}."
        )


def validate_reasons(
    reasons: Collection[str],
    option: str,
    reference_directory: Location | None,
    custom_reasons: Iterable[str] = (),
) -> None:
    """Reject an unknown reason, because an option that names one would have no effect.

    Args:
        reasons: The names to validate.
        option: The option that has them, for the error message.
        reference_directory: The reference, whose custom defects are also valid reasons. It is read
            only if a reason is otherwise unknown.
        custom_reasons: The reasons of `--fault` options that are not fitted yet.

    Raises:
        RefusedError: A reason is unknown.
    """
    known_reasons = {*REASON_CATALOG, *custom_reasons}
    if reference_directory and not known_reasons.issuperset(reasons):
        known_reasons.update(Reference.load(reference_directory).faults)
    for reason in reasons:
        if reason not in known_reasons:
            raise RefusedError(
                f"Unknown reason {reason!r} in {option}. {format_suggestion(reason, known_reasons)}"
            )


def find_reference_directory(run: Run | None, reference: PathLike | None = None) -> Location | None:
    """Return the reference that `run` stores, or else that of `--reference`, if there is one."""
    if run and run.state.reference.fingerprint:
        return run.reference_directory
    return None if reference is None else Location.parse(reference)


def resolve_thresholds(
    run: Run,
    *,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
) -> Thresholds:
    """Return the thresholds of one call, with the run's setting in place of each None.

    It warns if the reference has too few calibration rows for `false_alarm_rate`.

    Raises:
        RefusedError: A value is out of range, or a reason is unknown.
    """
    validate_false_alarm_rate(false_alarm_rate)
    validate_duplicate_threshold(duplicate_threshold)
    if false_alarm_rate is not None:
        warn_if_undercalibrated(false_alarm_rate, run.state.reference.calibration_row_count)
    overrides = parse_threshold_options(
        false_alarm_rate=false_alarm_rate,
        paper_rule=paper_rule,
        duplicate_threshold=duplicate_threshold,
        ignore_reasons=ignore_reasons,
    )
    reasons = overrides.get("ignore_reasons", ())
    validate_reasons(reasons, "--ignore-reason", find_reference_directory(run))
    return run.state.settings.model_copy(update=overrides).thresholds


def warn_if_undercalibrated(false_alarm_rate: float, calibration_row_count: int) -> None:
    """Log a warning if the reference has too few calibration rows for `false_alarm_rate`."""
    if 0 < false_alarm_rate * calibration_row_count < MIN_EXPECTED_FALSE_ALARMS:
        required_row_count = math.ceil(MIN_EXPECTED_FALSE_ALARMS / false_alarm_rate)
        logger.warning(
            f"The reference's {calibration_row_count:,} rows are too few to hold a false-alarm "
            f"rate of {false_alarm_rate:g}, so the actual rate may be several times higher or "
            f"lower. That rate requires {required_row_count:,} rows: fit with a larger "
            "--sample-rows."
        )


def warn_if_unfinished(run: Run) -> None:
    """Warn that rows are missing, unless the run's scan has finished."""
    if not run.state.is_finished:
        logger.warning("The scan of %s is unfinished, so rows are missing.", run.directory)


def resolve_reference_directory(path: PathLike | None) -> Location:
    """Return the directory of a reference.

    Args:
        path: A reference, a run that uses one, or None for the built-in reference.

    Raises:
        RefusedError: `path` is a run that has no reference yet.
    """
    if path is None:
        return BUILTIN_REFERENCE
    directory = Location.parse(path)
    if (run := Run.find(directory)) is None:
        return directory
    if run.state.reference.fingerprint is None:
        raise RefusedError(f"The run {directory} has no reference yet. Finish its scan first.")
    return run.reference_directory


def require_embeddings(run: Run) -> Location:
    """Return the run's embeddings directory.

    Raises:
        RefusedError: The run was scanned with --no-embeddings.
    """
    if run.embeddings_directory is None:
        raise RefusedError(
            f"{run.directory} was scanned with --no-embeddings, so it has no embeddings to read. "
            f"Scan into a new --out without that option; --reference {run.reference_directory} "
            "gives the same scores."
        )
    return run.embeddings_directory


def open_run(path: PathLike) -> Run:
    """Open the existing run or snapshot in the directory or URL `path`.

    Raises:
        RefusedError: `path` is not a run, or is a snapshot outside its run.
    """
    directory = Location.parse(path)
    run = Run.find(directory)
    if run is None:
        raise RefusedError(
            f"{directory} is not a run: it has no {RUN_METADATA_NAME}. Pass the --out of a scan."
        )
    if run.state.is_snapshot and Run.find(run.root_directory) is None:
        raise RefusedError(
            f"{directory} is a nightly snapshot. It can be opened only inside its run, as "
            "RUN/nights/NAME."
        )
    return run
