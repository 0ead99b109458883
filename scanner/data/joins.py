"""Combines a table's rows and their matching images into the rows of an index."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from scanner.data.columns import ROLES, ColumnMapping
from scanner.data.conversion import to_raw_values, to_text
from scanner.data.file_types import escape_path, get_stem
from scanner.data.image_pool import ImageFile, ImagePool
from scanner.data.index import READ_ERROR_COLUMN, ShardContents, get_index_columns
from scanner.data.inspector import InspectedShard
from scanner.data.paths import PathResolver
from scanner.data.shard import Shard
from scanner.schema import Status

# The index columns that give each row's position in `Shard.record_sources`.
TABLE_INDEX_COLUMN, TABLE_ROW_COLUMN = POSITION_COLUMNS = ("table_index", "table_row")


class MatchedTable(NamedTuple):
    """A table whose rows name images by a path or a key.

    Attributes:
        table: The table as a shard of its own.
        rows: Its selected columns, with the names of an index.
        names: The path or key of each row.
        images: The image of each name that has one.
    """

    table: InspectedShard
    rows: pa.Table
    names: list[str | None]
    images: dict[str, ImageFile]


def match_table(table: InspectedShard, pool: ImagePool, base_url: str | None) -> MatchedTable:
    """Match the paths of `table`, or else its IDs, with the images in `pool`.

    Raises:
        ShardError: The table cannot be read.
        AmbiguousColumnError: Different files match equally well.
    """
    shard, rows = table.shard, _read_index_columns(table)
    names = [
        os.fsdecode(value) if isinstance(value, bytes) else to_text(value)
        for value in to_raw_values(rows["image" if shard.columns.image else "id"].combine_chunks())
    ]
    distinct_names = dict.fromkeys(filter(None, names))
    images = pool.match_names(distinct_names, shard.location.url, base_url)
    # An ID may be anything, so a few matches are a coincidence.
    if not shard.columns.image and 2 * len(images) <= min(len(distinct_names), len(pool.images)):
        images = {}
    return MatchedTable(table, rows, names, images)


def list_archive_images(archive: Shard) -> list[ImageFile]:
    """Return the images of an archive's shard."""
    url = archive.location.url
    members = archive.table.inspect().read_columns(["image"])["image"].to_pylist()
    return [
        ImageFile(f"{get_stem(url)}/{os.fsdecode(member['name'])}", member["size"], url, row)
        for row, member in enumerate(members)
        if member
    ]


def group_rows(matched: MatchedTable) -> dict[str | None, list[int]]:
    """Return the table's rows by the URL of their image's archive, which is None for the rest."""
    groups: dict[str | None, list[int]] = {}
    for row, name in enumerate(matched.names):
        image = matched.images.get(name or "")
        groups.setdefault(image.archive_url if image else None, []).append(row)
    return groups


def join_archive(
    archive: InspectedShard, selections: Sequence[tuple[int, MatchedTable, Sequence[int]]]
) -> ShardContents:
    """Return the rows of tables with their images in `archive`, in the order of those images.

    Args:
        archive: Supplies the images, and each column that no table has.
        selections: The index of each table in `Shard.record_sources`, the table, and its rows.
    """
    parts = []
    for table_index, matched, rows in selections:
        images = (matched.images.get(matched.names[row] or "") for row in rows)
        archive_rows = pa.array([image and image.row for image in images], pa.int64())
        parts.append(_take_rows(matched, table_index, rows).append_column("member", archive_rows))
    joined = pa.concat_tables(parts, promote_options="permissive").sort_by("member")
    own_rows = _read_index_columns(archive)
    arrays = {name: own_rows[name].take(joined["member"]) for name in own_rows.column_names}
    arrays |= {name: joined[name] for name in joined.column_names if name != "member"}

    descriptions = [
        *(matched.table.description for _, matched, _ in selections),
        archive.description,
    ]
    mappings = [description.columns for description in descriptions]
    caption, id_column, label = (
        _get_first([getattr(mapping, role) for mapping in mappings]) for role in ROLES[1:]
    )
    keep = tuple(map(_get_first, zip(*(mapping.keep for mapping in mappings), strict=True)))
    referenced_rows = {*joined["member"].to_pylist()}
    unreferenced_rows = [row for row in range(len(own_rows)) if row not in referenced_rows]
    members = own_rows["image"].take(pa.array(unreferenced_rows, pa.int64())).drop_null()
    first_name = escape_path(os.fsdecode(members[0]["name"].as_py())) if members else ""
    description = archive.description._replace(
        columns=ColumnMapping(mappings[-1].image, caption, id_column, label, keep),
        available_columns=[name for item in descriptions for name in item.available_columns],
        layout=f"{archive.description.layout} with {descriptions[0].layout}",
        read_error=_get_first([item.read_error for item in descriptions]),
        joined_tables=[table_index for table_index, _, _ in selections],
        unreferenced_images=(first_name, len(members)),
    )
    return ShardContents(pa.table(arrays), description)


def relink_rows(matched: MatchedTable, rows: Sequence[int], base_url: str) -> ShardContents:
    """Return rows of a table, with the path of each matched image made relative to `base_url`."""
    description, resolver = matched.table.description, matched.table.shard.path_resolver
    names = [matched.names[row] for row in rows]

    def get_path(name: str | None, resolver: PathResolver | None) -> str | None:
        if name and (image := matched.images.get(name)):
            return image.url.removeprefix(f"{base_url}/")
        if not (name and resolver):
            return None
        url = resolver.resolve(name)
        return name if isinstance(url, Status) else url.removeprefix(f"{base_url}/")

    paths = {name: get_path(name, resolver) for name in {*names}}
    encoded_paths = [None if (path := paths[name]) is None else os.fsencode(path) for name in names]
    image_array = pa.array(encoded_paths, pa.large_binary()).view(pa.large_string())
    columns = description.columns._replace(
        image=description.columns.image or description.columns.id
    )
    return ShardContents(
        _take_rows(matched, 0, rows).append_column("image", image_array),
        description._replace(columns=columns, joined_tables=[0]),
    )


def _take_rows(matched: MatchedTable, table_index: int, rows: Sequence[int]) -> pa.Table:
    indices = pa.array(rows, pa.int64())
    names = [name for name in matched.rows.column_names if name != "image"]
    table = matched.rows.select(names).take(indices).append_column(TABLE_ROW_COLUMN, indices)
    return table.append_column(TABLE_INDEX_COLUMN, pa.repeat(table_index, len(rows)))


def _read_index_columns(inspected: InspectedShard) -> pa.Table:
    shard = inspected.shard
    table = shard.table.inspect()
    if shard.has_index:
        return table.read_columns(
            [READ_ERROR_COLUMN, *get_index_columns(shard.columns).list_names()]
        )
    rows = table.read_columns(shard.columns.list_names())
    row_errors = pa.nulls(len(rows), pa.string())
    return ShardContents.from_columns(inspected.description, rows.column, row_errors).rows


def _get_first(names: Sequence[str | None]) -> str | None:
    return next(filter(None, names), None)
