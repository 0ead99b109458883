"""Joins the files of an archive or a directory into rows, by their sample keys."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from scanner.data.arrow_types import MEMBER_TYPE
from scanner.data.cells import get_column
from scanner.data.column_detection import select_caption_column
from scanner.data.column_roles import (
    infer_role,
    rank_candidates,
    select_column,
    select_kept_columns,
)
from scanner.data.columns import ColumnMapping, ColumnOptions, is_disabled, normalize_column_name
from scanner.data.conversion import build_json_array, flatten_json_object
from scanner.data.file_types import FileType, escape_path, infer_file_type, split_extension
from scanner.data.index import ShardContents, ShardDescription
from scanner.data.json_decoder import LimitedJSONDecoder
from scanner.data.member import Member
from scanner.data.sample_keys import NON_SAMPLE_FILE_PATTERN, assign_sample_keys
from scanner.data.table import ROWS_PER_READ

MAX_JSON_BYTES = 16 << 20
ALTERNATIVES_SEPARATOR = "/"  # in the name of a column that has several extensions


class RowFiles(NamedTuple):
    """The name of a row's image, and the other members of the row."""

    image_name: str | None
    other_members: list[Member]


_Sample = dict[str, list[Member]]  # by extension; several members may have the same key


class _Row(NamedTuple):
    key: str
    sample: _Sample
    image: Member | None
    occurrence_index: int  # among the rows that have this key

    def get_member(self, *extensions: str) -> Member | None:
        """Prefer `a.jpg.txt` for `a.jpg`. Rows share the last file if there are too few."""
        members = next(filter(None, map(self.sample.get, extensions)), None)
        if not members or len(members) == 1:
            return members[0] if members else None
        for member in members:
            if self.image and split_extension(member.name)[0] == self.image.name:
                return member
        return members[min(self.occurrence_index, len(members) - 1)]


class _JoinResult(NamedTuple):
    contents: ShardContents
    rows: list[_Row]
    image_extensions: list[str]
    unused_members: list[Member]


def parse_json_fields(data: bytes, requested_names: set[str]) -> dict[str, Any]:
    """Parse a sample's JSON file.

    Args:
        data: The content of the file.
        requested_names: The normalized names of the columns that the user requested.

    Returns:
        The flattened fields, or none if `data` is not a JSON object. To save memory, the value of
        a field is None unless its name is requested or is conventional for a role.
    """
    try:
        record = json.loads(data, cls=LimitedJSONDecoder)
    except ValueError:
        return {}
    return {
        name: value if infer_role(name) or normalize_column_name(name) in requested_names else None
        for name, value in flatten_json_object(record if isinstance(record, dict) else {})
    }


def join_members(
    members: Sequence[Member], column_options: ColumnOptions, *, in_archive: bool
) -> tuple[ShardContents, list[Member]]:
    """Group members into rows, and select their columns.

    Args:
        members: All files of the shard.
        column_options: The columns that the user requested.
        in_archive: Whether to apply WebDataset's conventions.

    Returns:
        One row per image, and per caption that has no image. The columns are the extensions, the
        JSON fields, `folder`, and `key` in an archive or `path` in a directory. Also the members,
        other than images, that are in no selected column of an image.

    Raises:
        AmbiguousColumnError: The user must name a column.
    """
    result = _join_samples(_group_samples(members, in_archive), column_options, in_archive)
    return result.contents, result.unused_members


def list_row_files(members: Sequence[Member], column_options: ColumnOptions) -> list[RowFiles]:
    """Return the members of each row of an archive, in the row order of `join_members`."""
    samples = _group_samples(members, in_archive=True)
    _, rows, image_extensions, _ = _join_samples(samples, column_options, in_archive=True)
    row_counts = Counter(row.key for row in rows)

    def find_other_members(row: _Row) -> Iterator[Member | None]:
        for extension, candidates in row.sample.items():
            if extension in image_extensions:
                continue
            if len(candidates) > row_counts[row.key]:
                yield from candidates
            else:
                yield row.get_member(extension)

    return [
        RowFiles(row.image and row.image.name, [*filter(None, find_other_members(row))])
        for row in rows
    ]


def _group_samples(members: Sequence[Member], in_archive: bool) -> dict[str, _Sample]:
    keys = assign_sample_keys(
        [member.name for member in members if member.is_image],
        [member.name for member in members if not member.is_image],
        in_archive=in_archive,
    )
    samples: dict[str, _Sample] = defaultdict(dict)
    for member in members:
        key, extension = keys[member.name]
        samples[key].setdefault(extension or "file", []).append(member)
    return samples


def _join_samples(
    samples: dict[str, _Sample], column_options: ColumnOptions, in_archive: bool
) -> _JoinResult:
    extensions = [*dict.fromkeys(extension for sample in samples.values() for extension in sample)]
    all_image_extensions = {
        extension
        for sample in samples.values()
        for extension, sample_members in sample.items()
        if sample_members[0].is_image
    }
    # An image such as `mask.png` is not a row if it accompanies one such as `jpg`.
    unqualified = {extension for extension in all_image_extensions if "." not in extension}
    companions = {
        name for sample in samples.values() if sample.keys() & unqualified for name in sample
    }
    image_extensions = sorted(unqualified | (all_image_extensions - companions))
    if in_archive:
        image_extensions = _select_image_extensions(
            samples, extensions, image_extensions, column_options
        )
    rows = _build_rows(samples, image_extensions)
    # A file that belongs to no image, such as a table of all captions, defines no column.
    described_rows = [row for row in rows if row.image] or rows
    row_extensions = {extension for row in described_rows for extension in row.sample}
    text_extensions = [name for name in extensions if name in row_extensions - all_image_extensions]
    fields = _build_field_table(rows, described_rows, {*extensions}, in_archive)
    columns = _select_columns(samples, image_extensions, text_extensions, fields, column_options)

    def get_array(name: str) -> pa.Array:
        if name == columns.image:
            return _build_member_array([row.image for row in rows])
        if {*(names := name.split(ALTERNATIVES_SEPARATOR))} <= {*text_extensions}:
            return _build_member_array([row.get_member(*names) for row in rows])
        return get_column(fields, name)

    available_columns = [*extensions, *fields.column_names] if samples else []
    table, description = ShardContents.from_columns(
        ShardDescription(columns, available_columns), get_array, pa.nulls(len(rows), pa.string())
    )
    # A sample without an image is a row only if it has a caption.
    has_caption = table["caption"].is_valid().to_pylist() if columns.caption else None
    indices = [
        index
        for index, row in enumerate(rows)
        if row.image
        or (has_caption and has_caption[index] and not NON_SAMPLE_FILE_PATTERN.fullmatch(row.key))
    ]
    used_extensions = ALTERNATIVES_SEPARATOR.join(columns.list_names()).split(
        ALTERNATIVES_SEPARATOR
    )
    unused_members = [
        member
        for row in rows
        for extension, members in row.sample.items()
        if extension not in all_image_extensions
        and not (row.image and extension in used_extensions)
        for member in members
    ]
    contents = ShardContents(table.take(pa.array(indices, pa.int64())), description)
    return _JoinResult(contents, [rows[i] for i in indices], image_extensions, unused_members)


def _are_alternatives(samples: dict[str, _Sample], extensions: Collection[str]) -> bool:
    """Extensions that rarely occur in the same sample, like mixed jpg and png, form one column."""
    return 2 * sum(len(sample.keys() & extensions) > 1 for sample in samples.values()) <= len(
        samples
    )


def _select_image_extensions(
    samples: dict[str, _Sample],
    extensions: list[str],
    candidates: list[str],
    column_options: ColumnOptions,
) -> list[str]:
    name = column_options.image
    is_extension = name is not None and (
        infer_file_type(f".{name}") is FileType.IMAGE
        or normalize_column_name(name) in map(normalize_column_name, extensions)
    )
    if not (is_extension or is_disabled(name)):  # any other name is that of a table's paths
        if _are_alternatives(samples, candidates):
            return candidates
        column_options = column_options.model_copy(update={"image": None})
    available_columns = [(extension, MEMBER_TYPE) for extension in extensions]
    selected = select_column("image", column_options, available_columns, [candidates])
    return [selected] if selected else []


def _build_rows(samples: dict[str, _Sample], image_extensions: list[str]) -> list[_Row]:
    rows = []
    for key, sample in samples.items():
        images = [
            member
            for extension in sample
            if extension in image_extensions
            for member in sample[extension]
        ]
        images.sort(key=lambda member: member.offset)
        rows += [_Row(key, sample, image, index) for index, image in enumerate(images)]
        if not images:
            rows.append(_Row(key, sample, None, 0))
    # Rows are in file order, because a compressed tar can only be read forward.
    return sorted(rows, key=lambda row: (row.image or next(iter(row.sample.values()))[0]).offset)


def _build_field_table(
    rows: list[_Row], described_rows: list[_Row], extensions: set[str], in_archive: bool
) -> pa.Table:
    """Return the columns that are not files. The first is the default ID."""

    def get_record(row: _Row) -> dict[str, Any]:
        return (member.json_fields if (member := row.get_member("json")) else None) or {}

    names = (row.image.name if row.image and not in_archive else row.key for row in rows)
    values: dict[str, list[Any]] = {
        "key" if in_archive else "path": [*map(escape_path, names)],
        "folder": [row.key.rpartition("/")[0].rpartition("/")[2] or None for row in rows],
    }
    records = [*map(get_record, rows)]
    for name in dict.fromkeys(name for row in described_rows for name in get_record(row)):
        if name not in values and name not in extensions:
            values[name] = [record.get(name) for record in records]
    return pa.table({name: build_json_array(column) for name, column in values.items()})


def _select_columns(
    samples: dict[str, _Sample],
    image_extensions: list[str],
    text_extensions: list[str],
    fields: pa.Table,
    column_options: ColumnOptions,
) -> ColumnMapping:
    """A text file takes priority over a JSON field."""
    file_columns = [(extension, MEMBER_TYPE) for extension in text_extensions]
    field_columns = [(field.name, field.type) for field in fields.schema]
    available_columns = file_columns + field_columns

    def rank_columns(role: str) -> list[list[str]]:
        return [*rank_candidates(role, file_columns), *rank_candidates(role, field_columns)]

    def peek_values(name: str) -> list[Any]:
        return list(fields[name].drop_null()[:ROWS_PER_READ].to_pylist())

    tiers = rank_candidates("caption", file_columns)
    caption_extensions = [*dict.fromkeys(name for tier in tiers for name in sorted(tier))]
    caption: str | None = ALTERNATIVES_SEPARATOR.join(caption_extensions)
    if column_options.caption or not caption or not _are_alternatives(samples, caption_extensions):
        caption = select_caption_column(
            column_options, available_columns, peek_values, rank_columns("caption")
        )
    return ColumnMapping(
        image=ALTERNATIVES_SEPARATOR.join(image_extensions) or None,
        caption=caption,
        id=select_column("id", column_options, available_columns, [fields.column_names[:1]]),
        label=select_column("label", column_options, available_columns, rank_columns("label")),
        keep=select_kept_columns(column_options, available_columns),
    )


def _build_member_array(members: list[Member | None]) -> pa.Array:
    references = [
        member and (os.fsencode(member.name), member.offset, member.size, member.encoding)
        for member in members
    ]
    return pa.array(references, MEMBER_TYPE)
