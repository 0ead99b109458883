"""The contents of a run's `shardscan-run.json`.

In memory the state has six sections. On disk it is one flat JSON object, whose keys are the
fields' aliases. The keys are part of format version 1 and must not change.
"""

from typing import Annotated, Any, Literal, Self, cast

import pyarrow as pa
from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from scanner.checks.columns import OUTPUT_COLUMNS
from scanner.checks.reference.config import FitOptions
from scanner.data.columns import ColumnOptions
from scanner.data.shard import Shard
from scanner.models.diffusion.config import LatentName
from scanner.models.weights import ModelSpec
from scanner.runs.curation.state import RunCuration
from scanner.runs.parts import RECIPE_VERSION, compute_part_key
from scanner.runs.thresholds import Thresholds
from scanner.schema import (
    DEFAULT_DUPLICATE_THRESHOLD,
    DEFAULT_FALSE_ALARM_RATE,
    define_column,
    get_kept_column_names,
)
from scanner.storage.metadata import RUN_METADATA_NAME, MetadataFile, StoredModel
from scanner.utils.hashing import compute_digest

DEFAULT_SD_ROW_LIMIT = 1_000
DEFAULT_MAX_SNAPSHOTS = 30
# Increment it when the same scores would give another `duplicates` or `boilerplate` table.
DATASET_TABLES_VERSION = 2
RENAMED_OUTPUT_PREFIX = "shardscan_"

ColumnType = Literal["double", "int64", "bool", "string"]  # Arrow's names
# The default is not stored, so a file of the first release is written back unchanged.
DuplicateThreshold = Annotated[
    float, Field(exclude_if=lambda threshold: threshold == DEFAULT_DUPLICATE_THRESHOLD)
]
IgnoredReasons = Annotated[tuple[str, ...], Field(exclude_if=lambda reasons: not reasons)]


class StoredColumn(StoredModel):
    """A column that a scorer or a check has added to the run's score parts."""

    name: str
    description: str
    type: ColumnType

    @classmethod
    def from_schema(cls, schema: pa.Schema) -> tuple[Self, ...]:
        """Convert the fields of `schema`, which `define_column` created."""
        return tuple(
            cls(
                name=field.name,
                description=field.metadata[b"description"].decode(),
                type=cast(ColumnType, str(field.type)),
            )
            for field in schema
        )


class StoredScorer(StoredModel):
    """A custom scorer's MODULE:CLASS and `CustomScorer.digest`. Only a scan imports it."""

    name: str
    digest: str


class Adaptation(StoredModel):
    """The copy of the built-in reference that has been adapted to the run's rows.

    Attributes:
        fingerprint: That of the copy.
        shard_keys: The `compute_part_key` of each shard that it was adapted to. None if they had
            `MIN_FIT_ROWS` rows, in which case it is never adapted again.
    """

    fingerprint: str
    shard_keys: tuple[str, ...] | None


class RunConfig(StoredModel):
    """The input and scoring configuration, which each scan into the run inherits.

    Attributes:
        data_roots: The normalized URLs of DATA.
        output_columns: The scorers' and checks' columns, which every published part has. It is
            not stored if empty, as it is before recipe version 5.
        scorers: The custom scorers, in the order in which they run. It is not stored if empty.
        kept_types_differ: Whether a `--keep` column has different types in different shards.
        fit_options: None unless the run fits its own reference, or adapts the built-in one.
        adaptation: What the rows are scored against, instead of the run's reference. It is not
            stored if None.
    """

    data_roots: Annotated[list[str], Field(alias="data")]
    model: ModelSpec
    recipe_version: int = RECIPE_VERSION
    output_columns: Annotated[
        tuple[StoredColumn, ...], Field(exclude_if=lambda columns: not columns)
    ] = ()
    scorers: Annotated[tuple[StoredScorer, ...], Field(exclude_if=lambda scorers: not scorers)] = ()
    column_options: Annotated[ColumnOptions, Field(alias="choices")] = ColumnOptions()
    kept_types_differ: bool = False
    stores_embeddings: Annotated[bool, Field(alias="embeddings")]
    detects_duplicates: Annotated[bool, Field(alias="duplicates")]
    fit_options: Annotated[FitOptions | None, Field(alias="fit")] = None
    adaptation: Annotated[Adaptation | None, Field(exclude_if=lambda value: not value)] = None
    latent: LatentName = "clip"

    @property
    def error_column(self) -> str:
        """The column of `scores` that has the reconstruction error of the run's latent."""
        return "sd_recon_error" if self.latent == "stable-diffusion" else "recon_error"

    @property
    def kept_column_names(self) -> list[str]:
        """The names that the `--keep` columns have in `scores`."""
        return get_kept_column_names(self.column_options.keep or ())

    @property
    def output_schema(self) -> pa.Schema:
        """The fields of `output_columns`."""
        return pa.schema(
            define_column(column.name, pa.type_for_alias(column.type), column.description)
            for column in self.output_columns
        )

    @property
    def output_names(self) -> dict[str, str]:
        """The name in `scores` of each built-in or stored output column, by its declared name.

        A `--keep` column retains its name, so that a new scorer changes the meaning of no query.
        An output column with the same name gets RENAMED_OUTPUT_PREFIX.
        """
        declared_names = [*OUTPUT_COLUMNS.names, *(column.name for column in self.output_columns)]
        names = {name: name for name in declared_names}
        kept_names = {name.lower() for name in self.kept_column_names}
        for name in sorted(kept_names & names.keys()):
            used_names = {*kept_names, *names.values()}
            while names[name] in used_names:
                names[name] = RENAMED_OUTPUT_PREFIX + names[name]
        return names

    @property
    def recipe(self) -> tuple[object, ...]:
        """What a score part depends on, besides its shard, the reference and `recipe_version`."""
        return (
            *((column.name, column.type) for column in self.output_columns),
            *((scorer.name, scorer.digest) for scorer in self.scorers),
            *([self.adaptation.fingerprint] if self.adaptation else []),
        )

    def compute_score_key(self, shard: Shard, reference_fingerprint: str | None) -> str:
        """Return the key of the shard's score parts under this configuration."""
        return compute_part_key(
            shard, reference_fingerprint, *self.recipe, version=self.recipe_version
        )


class ReferenceInfo(StoredModel):
    """The properties of the run's reference that queries need without loading it.

    Attributes:
        fingerprint: None until the reference is stored in the run.
        largest_error: The largest reconstruction error among the reference's rows.
    """

    fingerprint: Annotated[str | None, Field(alias="reference")] = None
    is_built_in: Annotated[bool, Field(alias="reference_is_built_in")] = False
    calibration_row_count: Annotated[int, Field(alias="calibration_rows")] = 0
    largest_error: float | None = None


class RunSettings(StoredModel):
    """The options that may change between scans, because no part depends on them.

    Attributes:
        sd_row_limit: The number of rows that Stable Diffusion scores, or None for all.
        picture_count: The number of reconstructions to render into `pictures/`.
        max_snapshots: The number of snapshots that `nightly` retains.
    """

    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    paper_rule: bool = False
    duplicate_threshold: DuplicateThreshold = DEFAULT_DUPLICATE_THRESHOLD
    ignore_reasons: IgnoredReasons = ()
    sd_row_limit: Annotated[int | None, Field(alias="sd_rows")] = DEFAULT_SD_ROW_LIMIT
    picture_count: Annotated[int, Field(alias="pictures")] = 0
    max_snapshots: Annotated[int, Field(alias="keep_nights")] = DEFAULT_MAX_SNAPSHOTS

    @property
    def thresholds(self) -> Thresholds:
        """The settings that the views apply."""
        return Thresholds(
            false_alarm_rate=float(self.false_alarm_rate),
            paper_rule=bool(self.paper_rule),
            duplicate_threshold=float(self.duplicate_threshold),
            ignore_reasons=self.ignore_reasons,
        )


class RunProgress(StoredModel):
    """The published manifest, and the manifests that the later stages have processed.

    Attributes:
        manifest_name: The file in `shards/` that queries read. None before the first is published.
        reconstruction_key: The `RunState.compute_reconstruction_key` for which
            `reconstruction_files` and `pictures/` were computed.
        is_reconstruction_complete: Whether that stage finished with no read error.
        deduplicated_manifest_name: The manifest for which `duplicates/` and `boilerplate/` were
            computed.
        dataset_tables_version: Their `DATASET_TABLES_VERSION`. It is not stored if 0.
    """

    manifest_name: Annotated[str | None, Field(alias="manifest")] = None
    reconstruction_key: Annotated[str | None, Field(alias="reconstructed")] = None
    reconstruction_files: Annotated[list[str], Field(alias="sd_files")] = Field(
        default_factory=list
    )
    is_reconstruction_complete: Annotated[bool, Field(alias="stage_is_whole")] = False
    deduplicated_manifest_name: Annotated[str | None, Field(alias="searched")] = None
    dataset_tables_version: Annotated[
        int, Field(alias="boilerplate_version", exclude_if=lambda version: not version)
    ] = 0


class RunStatistics(StoredModel):
    """Aggregates over all rows.

    Attributes:
        status_counts: Row counts by status. None until a scan has finished.
        reason_counts: Flagged row counts by first reason. None until they are counted.
        has_multiple_captions: Whether most images occur with several different captions.
        captions_are_labels: Whether most captions are shared by different images.
    """

    status_counts: Annotated[dict[str, int] | None, Field(alias="statuses")] = None
    reason_counts: Annotated[dict[str, int] | None, Field(alias="reasons")] = None
    has_multiple_captions: Annotated[bool, Field(alias="several_captions")] = False
    captions_are_labels: bool = False


_SECTION_TYPES: dict[str, type[StoredModel]] = {
    "config": RunConfig,
    "reference": ReferenceInfo,
    "settings": RunSettings,
    "progress": RunProgress,
    "statistics": RunStatistics,
    "curation": RunCuration,
}


class RunState(StoredModel):
    """A run's metadata. `model_dump` returns the flat stored form, and `model_validate` reads it.

    Attributes:
        is_snapshot: Whether this is an earlier state of the enclosing run, in `RUN/nights/NAME`.
    """

    model_config = ConfigDict(extra="forbid")  # saving would silently drop an unknown key

    config: RunConfig
    reference: ReferenceInfo = ReferenceInfo()
    settings: RunSettings = RunSettings()
    progress: RunProgress = RunProgress()
    statistics: RunStatistics = RunStatistics()
    curation: RunCuration = RunCuration()
    is_snapshot: Annotated[bool, Field(alias="is_night")] = False

    @property
    def is_finished(self) -> bool:
        """Whether the published manifest is that of a finished scan."""
        return self.statistics.status_counts is not None

    @property
    def row_count(self) -> int:
        """The number of scored rows, or 0 while the scan is unfinished."""
        return sum((self.statistics.status_counts or {}).values())

    def compute_reconstruction_key(self, manifest_name: str | None) -> str:
        """Return a digest of the inputs that select the rows to reconstruct and render."""
        settings = self.settings
        return compute_digest(manifest_name, settings.sd_row_limit, settings.picture_count)

    @model_validator(mode="before")
    @classmethod
    def _group_sections(cls, value: object) -> object:
        if not isinstance(value, dict) or "config" in value:
            return value
        remaining, sections = dict(value), {}
        for section_name, section_type in _SECTION_TYPES.items():
            keys = (field.alias or name for name, field in section_type.model_fields.items())
            sections[section_name] = {key: remaining.pop(key) for key in keys if key in remaining}
        return remaining | sections

    @model_serializer(mode="wrap")
    def _flatten_sections(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        remaining: dict[str, Any] = serialize(self)
        sections = [remaining.pop(section_name) for section_name in _SECTION_TYPES]
        return {key: value for section in sections for key, value in section.items()} | remaining


RUN_METADATA = MetadataFile(RUN_METADATA_NAME, RunState)
