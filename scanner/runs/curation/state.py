"""The section of a run's state that `score`, `cluster` and `review` write."""

import re
from typing import Annotated, Literal, NamedTuple

import pyarrow as pa
from pydantic import Field

from scanner.schema import CLUSTER_COLUMNS, define_column
from scanner.storage.metadata import StoredModel

type PartsField = Literal["score_parts", "cluster_parts"]


def _is_empty(value: object) -> bool:
    return not value


class StoredScore(StoredModel):
    """One NAME of `score`.

    Attributes:
        file_name: Its head, in `heads/`. The name is a digest of the content.
        output_count: The number of the head's outputs.
    """

    name: str
    description: str
    file_name: Annotated[str, Field(alias="file")]
    output_count: Annotated[int, Field(alias="outputs")] = 1

    @property
    def column_names(self) -> list[str]:
        """NAME for a single output, and otherwise NAME_0, NAME_1 and so on."""
        if self.output_count == 1:
            return [self.name]
        return [f"{self.name}_{index}" for index in range(self.output_count)]


class Clustering(StoredModel):
    """The centroids of `cluster`.

    Attributes:
        file_name: The quantizer, in `heads/`. The name is a digest of the content.
        requested_count: The value of `--clusters`, if any.
        manifest_name: The manifest whose rows it was trained on.
        row_count: The number of those rows that have an embedding.
    """

    file_name: Annotated[str, Field(alias="file")]
    requested_count: Annotated[int | None, Field(alias="clusters")]
    manifest_name: Annotated[str, Field(alias="manifest")]
    row_count: Annotated[int, Field(alias="rows")]


class ColumnParts(StoredModel):
    """Files in `columns/`: one for each score part of a manifest, with further columns of its rows.

    Attributes:
        key: A digest of everything that the values depend on, besides the part.
    """

    key: str
    manifest_name: Annotated[str, Field(alias="manifest")]

    def get_file_name(self, part_name: str) -> str:
        """Return the name of the file that belongs to a score part."""
        return f"{self.key}.{part_name}"


class ColumnSet(NamedTuple):
    """Columns that are stored in the same files. Without `parts`, they are NULL in every row."""

    field_name: PartsField
    schema: pa.Schema
    parts: ColumnParts | None

    def is_named_in(self, sql: str) -> bool:
        """Return whether `sql` has the name of one of the columns, or selects some by a pattern."""
        pattern = rf"\b({'|'.join(self.schema.names)})\b|\bcolumns\s*\("
        return re.search(pattern, sql, re.IGNORECASE) is not None


class RunCuration(StoredModel):
    """What has been added to a run since its scan. A field that is empty is not stored.

    Attributes:
        review_name: The file in `reviews/` that has all decisions.
    """

    scores: Annotated[tuple[StoredScore, ...], Field(alias="heads", exclude_if=_is_empty)] = ()
    score_parts: Annotated[ColumnParts | None, Field(exclude_if=_is_empty)] = None
    clustering: Annotated[Clustering | None, Field(exclude_if=_is_empty)] = None
    cluster_parts: Annotated[ColumnParts | None, Field(exclude_if=_is_empty)] = None
    review_name: Annotated[str | None, Field(alias="review", exclude_if=_is_empty)] = None

    @property
    def score_schema(self) -> pa.Schema:
        """The fields of the columns of `scores`."""
        return pa.schema(
            define_column(name, pa.float64(), score.description)
            for score in self.scores
            for name in score.column_names
        )

    @property
    def column_sets(self) -> list[ColumnSet]:
        """The columns of `score` and of `cluster`, if the run has them."""
        column_sets = []
        if self.scores:
            column_sets.append(ColumnSet("score_parts", self.score_schema, self.score_parts))
        if self.clustering:
            column_sets.append(ColumnSet("cluster_parts", CLUSTER_COLUMNS, self.cluster_parts))
        return column_sets

    @property
    def column_names(self) -> list[str]:
        """The names of all added columns."""
        return [name for column_set in self.column_sets for name in column_set.schema.names]

    @property
    def head_names(self) -> list[str]:
        """The files in `heads/` that the run refers to."""
        return [entry.file_name for entry in (*self.scores, self.clustering) if entry]

    @property
    def content_keys(self) -> list[str]:
        """Values that change whenever an added column or a decision does. Empty without any."""
        part_keys = (parts.key for parts in (self.score_parts, self.cluster_parts) if parts)
        return [*part_keys, *filter(None, [self.review_name])]
