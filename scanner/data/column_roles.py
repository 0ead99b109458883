"""Ranks and selects the columns for each role by their types and conventional names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import pyarrow as pa

from scanner.data.arrow_types import (
    MEMBER_TYPE,
    can_hold_image_bytes,
    can_hold_text,
    get_value_type,
    is_list_type,
    is_string_type,
)
from scanner.data.columns import ColumnOptions, normalize_column_name
from scanner.data.errors import AmbiguousColumnError

MAX_NAMES_IN_MESSAGE = 6

_IMAGE_WORDS = "images?|img|jpe?g|png|webp|photo|picture"
IMAGE_BYTES_PATTERN = re.compile(rf"({_IMAGE_WORDS})(_?(bytes|data))?|bytes")
CONVERSATION_PATTERN = re.compile("conversations?|messages|texts")
IMAGE_PATH_PATTERN = re.compile(
    rf"{_IMAGE_WORDS}|({_IMAGE_WORDS})_?name|(({_IMAGE_WORDS})_?)?(file|path|file_?(name|path))"
)
# The patterns of each role are in descending order of priority.
_NAME_EXPRESSIONS = {
    "caption": (
        "captions?|texts?|txt",
        r"(\w+_)?captions?(_\w+|\d+)?|\w+_(text|txt)|alt|alttext|description|prompt|sentences?",
        "title|comment|cap",
    ),
    "id": ("id", "key", "uu?id|(image|img|sample|photo)_?id"),
    "label": ("label", "labels|cls|class", "(label|class)_?name", "(label|class)_?id|category"),
}
_NAME_PATTERNS = {
    role: [*map(re.compile, expressions)] for role, expressions in _NAME_EXPRESSIONS.items()
}

TypedColumns = Sequence[tuple[str, pa.DataType]]


@lru_cache(4096)
def infer_role(name: str) -> str | None:
    """Return the role for which `name` is a conventional column name, or None."""
    if matches_name(IMAGE_BYTES_PATTERN, name) or matches_name(IMAGE_PATH_PATTERN, name):
        return "image"
    if matches_name(CONVERSATION_PATTERN, name):
        return "caption"
    for role, patterns in _NAME_PATTERNS.items():
        if any(matches_name(pattern, name) for pattern in patterns):
            return role
    return None


def select_kept_columns(
    column_options: ColumnOptions, available_columns: TypedColumns
) -> tuple[str | None, ...]:
    """Match each `--keep` entry with one of `available_columns`.

    Returns:
        One name per entry, or None where no column matches.

    Raises:
        AmbiguousColumnError: An entry matches several columns.
    """
    return tuple(
        _find_named_column(name, available_columns, "--keep") for name in column_options.keep or ()
    )


def select_column(
    role: str,
    column_options: ColumnOptions,
    available_columns: TypedColumns,
    candidate_tiers: Iterable[list[str]],
) -> str | None:
    """Select the requested column for a role, or else the best candidate.

    Args:
        role: One of `ROLES`.
        column_options: May request a column for `role`.
        available_columns: The columns that may be requested.
        candidate_tiers: Groups of names in descending priority. They are consumed only up to the
            first non-empty group, and not at all if a column is requested.

    Returns:
        The column name, or None if the requested column is absent or there is no candidate.

    Raises:
        AmbiguousColumnError: Several columns tie, or the requested one has an unsuitable type.
    """
    option = f"--{role}-column"
    if (requested_name := getattr(column_options, role)) is None:
        return _require_unique(next(filter(None, candidate_tiers), []), f"the {role}", option)
    name = _find_named_column(requested_name, available_columns, option)
    if name is not None and not is_valid_type(role, data_type := dict(available_columns)[name]):
        raise AmbiguousColumnError(
            f"{option} {name} has the type {data_type}, which is not a valid {role} type."
        )
    return name


def rank_candidates(role: str, available_columns: TypedColumns) -> Iterator[list[str]]:
    """Rank `available_columns` for the caption, ID or label role.

    Yields:
        Groups of equally likely names, best first. Columns of the null type rank last.
    """
    for is_null_type in (False, True):
        names = [
            name
            for name, data_type in available_columns
            if (data_type == pa.null()) is is_null_type and is_valid_type(role, data_type)
        ]
        for pattern in _NAME_PATTERNS[role]:
            yield [name for name in names if matches_name(pattern, name)]


def is_valid_type(role: str, data_type: pa.DataType) -> bool:
    """Return whether a column of `data_type` can have `role`."""
    if role == "image":
        return can_hold_image_bytes(data_type) or can_hold_text(data_type)
    if role == "caption":
        return can_hold_text(data_type.value_type if is_list_type(data_type) else data_type)
    if role == "label":  # a column named `label` may instead hold masks or bounding boxes
        is_integer = pa.types.is_integer(get_value_type(data_type))
        is_number = is_integer or pa.types.is_floating(data_type)
        return is_number or is_string_type(data_type) or data_type == MEMBER_TYPE
    return not pa.types.is_nested(data_type) or data_type == MEMBER_TYPE


def matches_name(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether `pattern` matches the normalized form of a column's `name`."""
    return pattern.fullmatch(normalize_column_name(name)) is not None


def _find_named_column(
    requested_name: str, available_columns: TypedColumns, option: str
) -> str | None:
    """Prefer an exact match to one that ignores case and punctuation."""
    names = [name for name, _ in available_columns]
    normalized_name = normalize_column_name(requested_name)
    exact_matches = [name for name in names if name == requested_name]
    loose_matches = [name for name in names if normalize_column_name(name) == normalized_name]
    return _require_unique(exact_matches or loose_matches, requested_name, option)


def _require_unique(names: list[str], description: str, option: str) -> str | None:
    if len(names) > 1:
        hint = f"Select one with {option}" if len({*names}) > 1 else "Rename one"
        raise AmbiguousColumnError(
            f"The columns {' and '.join(names[:MAX_NAMES_IN_MESSAGE])} could each be "
            f"{description}. {hint}."
        )
    return names[0] if names else None
