"""`shardscan nightly`: scans what changed, takes a snapshot, reports, diffs and gates."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from scanner.analysis.diff.schema import DiffSummary, Rows
from scanner.analysis.gate.baseline import has_uncompared_rows, is_upgraded_since
from scanner.analysis.gate.conditions import validate_conditions
from scanner.analysis.gate.evaluation import Verdict
from scanner.analysis.gate.policy import Policy
from scanner.analysis.report.command import write_report
from scanner.checks.reference.config import parse_fault_options
from scanner.errors import (
    ExitCode,
    ShardscanError,
    StoppedError,
    WorkerError,
    describe_error,
)
from scanner.pipeline.config import NightlyConfig
from scanner.pipeline.scan import run_scan
from scanner.pipeline.signature import expand_config
from scanner.runs.garbage_collection import delete_unreferenced_files
from scanner.runs.loading import find_reference_directory, open_run, validate_reasons
from scanner.runs.run import Run
from scanner.runs.snapshots import (
    OUTCOME_FILE_NAME,
    add_snapshot,
    delete_snapshot,
    find_baseline,
    list_complete_snapshots,
)
from scanner.storage.lease import Lease
from scanner.storage.location import Location, PathLike
from scanner.utils.logging import log_to_stderr
from scanner.utils.redaction import redact_credentials
from scanner.workflows.outcome_file import OutcomeFile

DIFF_FILE_NAME = "diff.json"
MAX_LISTED_SHARDS = 10
Outcome = Literal["passed", "policy_failed", "unreadable_shards", "refused", "stopped", "running"]
OUTCOME_EXIT_CODES: dict[Outcome, ExitCode] = {
    "passed": ExitCode.SUCCESS,
    "policy_failed": ExitCode.POLICY_FAILED,
    "unreadable_shards": ExitCode.UNREADABLE_SHARDS,
    "refused": ExitCode.REFUSED,
    "stopped": ExitCode.STOPPED,
}


class NightlySummary(BaseModel):
    """The result of a nightly job. It is stored as nightly.json, in the run and in the snapshot."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    outcome: Outcome = Field(description="Remains `running` if the job is killed.")
    exit_code: int | None = Field(
        default=None, description="The outcome's exit code, which `ray job submit` does not return."
    )
    message: str
    started: datetime
    seconds: float | None = None
    run: str
    night: str | None = Field(
        default=None, description="This job's snapshot, which can be opened as a run."
    )
    previous_night: str | None = None
    scanned_rows: int | None = None
    upgraded_from: int | None = Field(
        default=None,
        description="The previous snapshot's recipe version, if every row has been scored again "
        "because this snapshot's is newer.",
    )
    unreadable_shards: dict[str, str] = {}
    verdict: Verdict | None = None
    rows: Rows | None = Field(default=None, description="Relative to the previous snapshot.")
    worst_shards: dict[str, str] = Field(
        default={}, description="A summary of each shard's changes, most severe first."
    )
    report: str | None = None
    diff: str | None = None
    is_baseline: bool = Field(
        default=False, description="Whether the gate compares later nights with this one."
    )
    changes_accepted: bool = Field(default=False, description="Whether --accept-changes was given.")


@expand_config(NightlyConfig)
def nightly(config: NightlyConfig) -> NightlySummary:
    """Bring the run `out` up to date with `data`, take a snapshot, and evaluate the policy.

    Returns:
        The summary, which is also stored in the run. A refused or stopped job raises no error:
        that is the summary's `outcome`. Only an interrupt or a bug propagates.
    """
    with log_to_stderr(quiet=config.quiet):
        return _NightlyJob(config).run()


def record_refusal(output_directory: PathLike, message: str) -> None:
    """Store the outcome of a job that was refused before its options could be parsed."""
    outcome_file = OutcomeFile(Location.parse(output_directory))
    summary = _finish_summary(_create_summary(outcome_file.directory), "refused", message)
    with outcome_file, suppress(ShardscanError):
        outcome_file.claim(summary)


def _create_summary(directory: Location) -> NightlySummary:
    return NightlySummary(
        outcome="running",
        message="The job has not finished.",
        started=datetime.now(UTC),
        run=directory.url,
    )


def _finish_summary(summary: NightlySummary, outcome: Outcome, message: str) -> NightlySummary:
    return summary.model_copy(
        update={
            "outcome": outcome,
            "exit_code": int(OUTCOME_EXIT_CODES[outcome]),
            "message": redact_credentials(message),
            "seconds": round((datetime.now(UTC) - summary.started).total_seconds(), 1),
        }
    )


class _NightlyJob:
    """Updates a summary after each step, so that a failure records the steps that finished."""

    def __init__(self, config: NightlyConfig) -> None:
        self._config = config
        self._directory = Location.parse(config.out)
        self._outcome_file = OutcomeFile(self._directory)
        self._summary = _create_summary(self._directory)

    def run(self) -> NightlySummary:
        with self._outcome_file:
            try:
                self._outcome_file.claim(self._summary)
                self._config.validate()
                self._validate_policy()
                scan_summary = run_scan(self._config)
                self._update_summary(
                    scanned_rows=scan_summary.scanned_rows,
                    unreadable_shards=scan_summary.unreadable_shards,
                )
                with Lease(self._directory):
                    self._publish_snapshot(open_run(self._config.out))
            except BaseException as error:  # re-raised, unless the outcome reports it
                self._record_failure(error)
                if isinstance(error, WorkerError) or not isinstance(error, ShardscanError):
                    raise
        return self._summary

    def _validate_policy(self) -> None:
        """Reject an invalid policy before the scan, which may take hours."""
        config, run = self._config, Run.find(self._directory)
        policy = Policy.load(None if config.policy is None else Location.parse(config.policy))
        validate_reasons(
            policy.referenced_reasons,
            "--policy",
            find_reference_directory(run, config.reference),
            parse_fault_options(config.faults or {}),
        )
        # The columns are known only if this scan adds none.
        has_columns = run and run.state.is_finished and not (config.keep or config.scorers)
        validate_conditions(policy.conditions, run if has_columns else None)

    def _publish_snapshot(self, run: Run) -> None:
        """Create and evaluate the snapshot, delete expired ones, and store the outcome."""
        if self._config.keep_nights:
            run.set_max_snapshots(self._config.keep_nights)
        previous_snapshots = list_complete_snapshots(run)
        if not run.state.is_finished:
            raise StoppedError(
                f"Another scan began to modify {run.directory} before the policy was evaluated."
            )
        if previous_snapshots and is_upgraded_since(run, previous_snapshots[-1]):
            self._update_summary(upgraded_from=previous_snapshots[-1].state.config.recipe_version)
        accept_changes = self._config.accept_changes
        baseline, snapshot = find_baseline(run), add_snapshot(run)
        verdict = self._write_report(run, snapshot, baseline)

        if not verdict.passed:
            self._set_outcome("policy_failed", verdict.failures[0].message)
        elif self._summary.unreadable_shards:
            message = "The policy passed, but some shards could not be read."
            self._set_outcome("unreadable_shards", message)
        else:
            self._set_outcome("passed", "The policy passed.")
        is_baseline = verdict.passed and (
            accept_changes or not (baseline and has_uncompared_rows(run, baseline))
        )
        self._update_summary(is_baseline=is_baseline, changes_accepted=accept_changes)
        (snapshot.directory / OUTCOME_FILE_NAME).write_model(self._summary)

        retained_directory = baseline.directory if baseline and not is_baseline else None
        expired_count = max(len(previous_snapshots) + 1 - run.state.settings.max_snapshots, 0)
        for expired_snapshot in previous_snapshots[:expired_count]:
            if expired_snapshot.directory != retained_directory:
                delete_snapshot(run, expired_snapshot.directory.name)
        delete_unreferenced_files(run)
        self._outcome_file.write(self._summary)

    def _write_report(self, run: Run, snapshot: Run, baseline: Run | None) -> Verdict:
        report_summary, allowances, diff_summary = write_report(
            snapshot,
            baseline,
            self._config.policy,
            snapshot.state.settings.thresholds,
            accept_changes=self._config.accept_changes,
        )
        allowances.save(snapshot)
        for file in map(Location, (report_summary.html, report_summary.json)):
            (run.directory / file.name).write_bytes(file.read_bytes())
        self._update_summary(
            night=snapshot.directory.url, report=report_summary.html, verdict=report_summary.verdict
        )
        self._write_diff(run, snapshot, diff_summary)
        return report_summary.verdict

    def _write_diff(self, run: Run, snapshot: Run, diff_summary: DiffSummary | None) -> None:
        if diff_summary is None:
            run.directory.remove_files([DIFF_FILE_NAME])  # it describes an earlier night
            return
        for directory in (run.directory, snapshot.directory):
            (directory / DIFF_FILE_NAME).write_model(diff_summary)
        worst_shards = diff_summary.shards[:MAX_LISTED_SHARDS]
        self._update_summary(
            previous_night=diff_summary.old,
            diff=(snapshot.directory / DIFF_FILE_NAME).url,
            rows=diff_summary.rows,
            worst_shards={change.shard: change.summary for change in worst_shards},
        )

    def _record_failure(self, error: BaseException) -> None:
        is_refusal = isinstance(error, ShardscanError) and error.exit_code == ExitCode.REFUSED
        if is_refusal and self._summary.scanned_rows is None:
            self._set_outcome("refused", str(error))
        else:
            self._set_outcome("stopped", describe_error(error))
        with suppress(ShardscanError):
            self._outcome_file.write(self._summary)

    def _set_outcome(self, outcome: Outcome, message: str) -> None:
        self._summary = _finish_summary(self._summary, outcome, message)

    def _update_summary(self, **changes: object) -> None:
        self._summary = self._summary.model_copy(update=changes)
