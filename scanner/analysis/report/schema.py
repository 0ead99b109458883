"""The contents of a report, which `report.json` stores.

`schemas/report.json` is generated from these models, so their class and field names are public.
"""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from scanner.analysis.gate.evaluation import Verdict
from scanner.analysis.thumbnails import ImageKey
from scanner.checks.methods.caption_pii import MASK, mask_pii
from scanner.utils.redaction import redact_credentials

MAX_TEXT_LENGTH = 1_000
_TRUNCATION_DESCRIPTION = f"Truncated to {MAX_TEXT_LENGTH:,} characters."
# The start of an email address or a phone number, at the end of a truncated caption.
_TRUNCATED_PII_PATTERN = re.compile(r"([\w.%+-]{1,64}@\S{0,80}|[+(]?\d[\d ().-]{3,20})$")


def _sanitize_text(text: str) -> str:
    """Redact credentials (a caption can be a signed URL), and escape non-UTF-8 bytes of paths."""
    return redact_credentials(text).encode(errors="backslashreplace").decode()


def _sanitize_caption(caption: str) -> str:
    """Also mask email addresses and phone numbers, whichever reason the row is shown for."""
    text = mask_pii(_sanitize_text(caption))
    return _TRUNCATED_PII_PATTERN.sub(MASK, text) if len(caption) >= MAX_TEXT_LENGTH else text


SanitizedText = Annotated[str, BeforeValidator(_sanitize_text)]
SanitizedCaption = Annotated[str, BeforeValidator(_sanitize_caption)]


class _ReportModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, json_schema_serialization_defaults_required=True
    )


class Totals(_ReportModel):
    """Counts for the whole dataset."""

    rows: int
    shards: int
    flagged: int
    unreadable: int = Field(description="Rows whose status is not ok.")
    judged: int = Field(description="Rows that the statistical checks tested.")
    expected: float = Field(
        description="Expected false alarms: false_alarm_rate times judged, and times the rows "
        "that have a label_error_probability."
    )
    drift: float = Field(
        description="A lower bound on the fraction of rows more anomalous than the reference's."
    )


class Reason(_ReportModel):
    """The row count of one reason."""

    reason: SanitizedText
    meaning: str
    rows: int = Field(description="A row counts once for each of its reasons.")
    expected: float | None = Field(
        description="The estimated number of false alarms. 0 for a rule, null if unknown."
    )


class Row(_ReportModel):
    """A row of the scores view."""

    shard: SanitizedText
    row: int
    id: SanitizedText = Field(description=_TRUNCATION_DESCRIPTION)
    caption: SanitizedCaption | None = Field(description=_TRUNCATION_DESCRIPTION)
    status: str
    width: int | None
    height: int | None
    image_digest: int | None = Field(exclude=True)

    @property
    def image_key(self) -> ImageKey:
        """The key of the row's image."""
        return ImageKey(self.shard, self.row, self.image_digest)


class Example(Row):
    """A row that is among the worst for a reason, or closest to its threshold."""

    reason: SanitizedText
    side: Literal["worst", "just flagged", "just passed"]
    p_value: float = Field(
        description="The lowest false-alarm rate at which the row has the reason. 0 for a rule."
    )


class Copy(Row):
    """A row of a duplicate group."""

    kept_shard: SanitizedText
    kept_row: int = Field(description="Identifies the group, together with kept_shard.")
    group_rows: int
    kept: bool
    reason: str | None
    similarity: float | None = Field(
        description="Of the row's image to the kept row's. Null in an earlier release's table."
    )


class Distribution(_ReportModel):
    """The histogram of one score."""

    score: str = Field(description="A column of the scores view.")
    description: SanitizedText
    edges: list[float] = Field(description="A bin excludes its lower edge and includes its upper.")
    rows: list[int] = Field(
        description="One more count than edges: the first and last bins are unbounded."
    )
    reference: list[float] | None = Field(
        description="The reference's fraction in each bin, if it stores this score's distribution."
    )


class Category(_ReportModel):
    """The number of rows with one value of an attribute. Rows without a value are omitted."""

    attribute: Literal["content_type", "language", "generated"]
    value: str = Field(description="For `generated`, likely or unlikely.")
    rows: int


class Rate(_ReportModel):
    """The number of rows that one false-alarm rate flags."""

    false_alarm_rate: float
    flagged: int
    expected: float


class Shard(_ReportModel):
    """The counts of one shard."""

    shard: SanitizedText
    rows: int
    flagged: int
    unreadable: int
    drift: float
    commonest_reason: SanitizedText


class UnreadableShard(_ReportModel):
    """A shard with a read error. Its status is the error message."""

    shard: SanitizedText
    status: SanitizedText


class Cluster(_ReportModel):
    """One of the largest clusters."""

    cluster_id: int
    name: SanitizedText = Field(description="Its distinctive words, or else its content type.")
    rows: int
    content_types: dict[str, int] = Field(description="Row counts, most frequent first.")
    languages: dict[str, int] = Field(description="Row counts, most frequent first.")
    examples: list[Row]


class Clusters(_ReportModel):
    """The result of `shardscan cluster`."""

    count: int
    rows: int = Field(description="Rows that have a cluster_id.")
    redundant_rows: dict[str, int] = Field(
        description="By threshold, the rows whose nearest_similarity is at least that."
    )
    largest: list[Cluster]


class RisenReason(_ReportModel):
    """A reason that more rows have than in the previous night, and a larger fraction of them."""

    reason: SanitizedText
    old: float = Field(description="A fraction of the rows.")
    new: float


class ChangedShard(_ReportModel):
    """A shard that differs from the previous night."""

    shard: SanitizedText
    summary: SanitizedText


class NewRow(Row):
    """A random row of a new or changed shard."""

    reasons: list[SanitizedText]


class NightChanges(_ReportModel):
    """A summary of the diff against the previous night."""

    previous_night: str = Field(description="Its name in RUN/nights.")
    added_rows: int
    removed_rows: int
    changed_rows: int
    old_flagged: float = Field(description="A fraction of the rows.")
    new_flagged: float
    risen_reasons: list[RisenReason] = Field(description="Largest increase first.")
    shard_count: int = Field(description="The number of shards that differ.")
    shards: list[ChangedShard] = Field(description="Most severe first.")
    examples: list[NewRow]


class Night(_ReportModel):
    """The counts of a snapshot, or of the reported run."""

    name: str = Field(description="Its name in RUN/nights, or `this report`.")
    rows: int
    flagged: int
    passed: bool | None = Field(description="Whether it met the policy. Null if that is unknown.")


class Report(_ReportModel):
    """The verdict on a shardscan run, with its evidence. Row and shard lists are truncated."""

    format_version: Literal[1] = 1
    passed: bool
    run: SanitizedText
    created: datetime
    finished: bool = Field(description="Whether the scan is finished.")
    false_alarm_rate: float
    duplicate_threshold: float
    ignore_reasons: tuple[str, ...]
    policy: SanitizedText | None = Field(
        description="The policy file. Null for the default policy."
    )
    verdict: Verdict
    totals: Totals
    changes: NightChanges | None = Field(description="Null without an earlier night.")
    history: list[Night] = Field(description="The earlier nights, oldest first, and this run.")
    reasons: list[Reason] = Field(description="Most frequent first.")
    examples: list[Example]
    duplicates: list[Copy] | None = Field(
        description="Rows of the largest duplicate groups. Null if no duplicate search has run."
    )
    composition: list[Category] = Field(description="By attribute, most frequent value first.")
    clusters: Clusters | None = Field(description="Null if the run has no clusters.")
    distributions: list[Distribution]
    rates: list[Rate]
    worst_shards: list[Shard]
    unreadable_rows: list[Row]
    unreadable_shards: list[UnreadableShard]
    recipe: dict[str, SanitizedText] = Field(
        description="The run's configuration, for display. Its keys may change."
    )
    sql: dict[str, str] = Field(description="The SQL of each section, for shardscan query.")
