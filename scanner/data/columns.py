"""The columns that the user requests, and those that a shard has for each role."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from scanner.errors import RefusedError
from scanner.storage.location import Location, PathLike

ROLES = ("image", "caption", "id", "label")
NO_COLUMN = "none"  # the option value that disables a role


class ColumnOptions(BaseModel):
    """The user's options for reading the input. Field names are keys in `shardscan-run.json`.

    Attributes:
        image: The name of the image column, `NO_COLUMN`, or None to detect it.
        caption: The same for the caption column.
        id: The same for the ID column.
        label: The same for the label column.
        keep: The input columns to copy into `scores`, or None if the option was not given.
        image_root: The URL of an additional directory from which image paths may be resolved.
        metadata_sql: A DuckDB query that replaces the search for caption tables, or `NO_COLUMN`.
        original_parent: The input's common parent at the run's first scan, if it has moved since.
            Fingerprints and index keys are computed as if the files were still there.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str | None = None
    caption: str | None = None
    id: str | None = None
    label: str | None = None
    keep: tuple[str, ...] | None = None
    image_root: str | None = None
    metadata_sql: str | None = Field(default=None, exclude_if=lambda sql: sql is None)
    original_parent: str | None = Field(default=None, exclude_if=lambda url: url is None)

    @classmethod
    def from_arguments(
        cls,
        *,
        image: str | None = None,
        caption: str | None = None,
        id: str | None = None,
        label: str | None = None,
        keep: str | Sequence[str] | None = None,
        image_root: PathLike | None = None,
        metadata_sql: str | None = None,
    ) -> Self:
        """Validate and normalize a command's arguments, which are named like the attributes.

        Returns:
            Options in which `image_root` is an absolute path or URL, and `keep` has no blank
            names and no names that differ only in case.

        Raises:
            RefusedError: `image_root` is not a directory, or `metadata_sql` is blank.
        """
        root = None if image_root is None else Location.parse(image_root)
        if root and root.get_entry_type() != "directory":
            raise RefusedError(f"--image-root {root} is not a directory.")
        if metadata_sql is not None and not metadata_sql.strip():
            raise RefusedError("--metadata-sql is empty. Is a shell variable unset?")
        names = [keep] if isinstance(keep, str) else keep or ()
        unique_names = {name.strip().lower(): name.strip() for name in names if name.strip()}
        return cls(
            image=image,
            caption=caption,
            id=id,
            label=label,
            keep=None if keep is None else tuple(unique_names.values()),
            image_root=root.url if root else None,
            metadata_sql=metadata_sql,
        )

    def with_defaults(self, defaults: Self) -> Self:
        """Return a copy in which each field that is None has its value from `defaults`."""
        return defaults.model_copy(update={key: value for key, value in self if value is not None})

    @property
    def query(self) -> str | None:
        """The text of `metadata_sql`, unless it is unset or disabled."""
        return None if is_disabled(self.metadata_sql) else self.metadata_sql

    @property
    def columns_by_role(self) -> dict[str, str]:
        """The column name, or `NO_COLUMN`, for each role that is set."""
        return {role: name for role in ROLES if (name := getattr(self, role)) is not None}

    @property
    def normalized_names(self) -> set[str]:
        """The normalized names of all requested columns, including those in `keep`."""
        return {*map(normalize_column_name, (*self.columns_by_role.values(), *(self.keep or ())))}


class ColumnMapping(NamedTuple):
    """A shard's column name for each role and each `--keep` entry, or None where it has none."""

    image: str | None
    caption: str | None = None
    id: str | None = None
    label: str | None = None
    keep: tuple[str | None, ...] = ()

    def list_names(self) -> list[str]:
        """Return the names that are set: those of the roles, and then the kept ones."""
        return [*filter(None, (self.image, self.caption, self.id, self.label, *self.keep))]


def is_disabled(option_value: str | None) -> bool:
    """Return whether the value of an option is `NO_COLUMN`."""
    return (option_value or "").lower() == NO_COLUMN


@lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, with its words separated by single underscores."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")
