"""The result of `shardscan diff`, which `diff.json` stores.

`schemas/diff.json` is generated from these models, so their class and field names are public.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

ChangeType = Literal["added", "removed", "changed", "unreadable"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Rows(_FrozenModel):
    """Row counts. Rows are matched by shard and id, and compared by image, status and caption."""

    old: int
    new: int
    added: int
    removed: int
    changed: int


class Rate(_FrozenModel):
    """A fraction of the rows of each run. Null for a run without rows."""

    old: float | None
    new: float | None
    change: float = Field(
        description="new minus old. For a shard that had no rows, relative to the old dataset."
    )


class Score(_FrozenModel):
    """The mean of a score in each run."""

    old: float | None
    new: float | None
    shift: float | None = Field(
        description="The change of the mean, in standard deviations of the old dataset."
    )


class Changes(_FrozenModel):
    """The differences between the two runs, for one shard or for the whole dataset."""

    rows: Rows
    flagged: Rate
    drift: Rate = Field(description="Rows that are more anomalous than the reference's.")
    reasons: dict[str, Rate] = Field(description="Ordered by change, largest increase first.")
    scores: dict[str, Score]


class ShardChanges(Changes):
    """The differences in one shard. `reasons` has only the reasons whose rate changed."""

    shard: str
    change: ChangeType
    status: str | None = Field(description="The shard's status in the new run.")
    severity: float = Field(
        description="The increase in the flagged fraction beyond its sampling error."
    )
    summary: str


class DiffSummary(Changes):
    """The differences between two shardscan runs."""

    format_version: Literal[1] = 1
    old: str
    new: str
    reference: str
    recipe_versions: tuple[int, int] = Field(
        description="Of the old and the new run. If they differ, so can an unchanged row's reasons."
    )
    false_alarm_rate: float
    duplicate_threshold: float
    ignore_reasons: tuple[str, ...] = ()
    finished: bool = Field(description="Whether both scans are finished. If not, rows are missing.")
    shards: list[ShardChanges] = Field(description="The shards that differ, most severe first.")
