"""Models of the JSON files that an export stores."""

from dataclasses import fields
from operator import not_
from typing import Annotated, Any, Literal

from pydantic import Field, RootModel, model_serializer, model_validator

from scanner.runs.state import DuplicateThreshold, IgnoredReasons
from scanner.runs.thresholds import Thresholds
from scanner.schema import DEFAULT_DUPLICATE_THRESHOLD
from scanner.storage.metadata import EXPORT_METADATA_NAME, MetadataFile, StoredModel

ExportFormat = Literal["parquet", "webdataset", "imagefolder"]


def _is_none(value: object) -> bool:
    return value is None


class ExportRequest(StoredModel):
    """The options that, together with a run's content, determine the exported files.

    Attributes:
        where: A SQL condition on the `audit` view.
        false_alarm_rate: The rate at which `audit` flags rows.
        paper_rule: Whether `audit` also flags `image_above_largest_error`.
        duplicate_threshold: The lowest similarity at which `audit` flags a duplicate.
        ignore_reasons: The reasons for which `audit` flags no row.
        format: The format of the output.
        with_scores: Whether each row also has the columns of `audit`.
        tar_rows: The requested number of rows per tar.
    """

    where: str
    false_alarm_rate: float
    paper_rule: bool
    duplicate_threshold: DuplicateThreshold = DEFAULT_DUPLICATE_THRESHOLD
    ignore_reasons: IgnoredReasons = ()
    format: Annotated[ExportFormat, Field(exclude_if=lambda name: name == "parquet")] = "parquet"
    with_scores: Annotated[bool, Field(exclude_if=not_)] = False
    tar_rows: Annotated[int | None, Field(exclude_if=_is_none)] = None

    @property
    def thresholds(self) -> Thresholds:
        """The options that the views apply."""
        return Thresholds(**{field.name: getattr(self, field.name) for field in fields(Thresholds)})


class ExportMetadata(ExportRequest):
    """The content of `_shardscan-export.json`. The last three fields are absent until it finishes.

    Attributes:
        run_url: The run's root directory.
        scan_digest: Identifies the run's content when the rows were selected.
        is_finished: Every task has run, although some may have omitted rows.
        row_count: Number of exported rows.
        shard_errors: An error message for each shard with omitted rows.
        file_sizes: The size in bytes of each output file or directory, by name.
    """

    run_url: Annotated[str, Field(alias="run")]
    scan_digest: Annotated[str, Field(alias="scan")]
    is_finished: Annotated[bool, Field(alias="finished")] = False
    row_count: Annotated[int | None, Field(alias="rows", exclude_if=_is_none)] = None
    shard_errors: Annotated[dict[str, str] | None, Field(alias="lost", exclude_if=_is_none)] = None
    file_sizes: Annotated[dict[str, int] | None, Field(alias="files", exclude_if=_is_none)] = None


EXPORT_METADATA = MetadataFile(EXPORT_METADATA_NAME, ExportMetadata)


class _PositionalModel(StoredModel):
    """A model that is stored as a JSON array, so its field order is part of the format."""

    @model_validator(mode="before")
    @classmethod
    def _parse_array(cls, value: Any) -> Any:
        if isinstance(value, list):
            return dict(zip(cls.model_fields, value, strict=True))
        return value

    @model_serializer
    def _serialize_array(self) -> list[Any]:
        return [value for _, value in self]


class PlannedTask(_PositionalModel):
    """A task that has at least one selected row."""

    task_index: int
    shard_name: str
    row_count: int


class ExportPlan(RootModel[tuple[PlannedTask, ...]], frozen=True):
    """The tasks of an export, in row order, stored so that a resumed export reuses them."""

    @property
    def tasks(self) -> tuple[PlannedTask, ...]:
        """The planned tasks. There are none if no row was selected."""
        return self.root


class ExportTaskResult(_PositionalModel):
    """The completion record of a task, written after its output files.

    Attributes:
        file_sizes: The size in bytes of each output file, by name.
        row_count: Number of rows written.
        read_error: The first row that could not be read, with its error message.
        source_change: How the source differs from what was scanned.
    """

    file_sizes: dict[str, int]
    row_count: int
    read_error: str | None = None
    source_change: str | None = None
