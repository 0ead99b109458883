"""Builders that store the same rows in every supported dataset layout."""

import csv
import gzip
import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa

from scanner.storage.location import serialize_parquet

RowDicts = list[dict[str, Any]]
Files = dict[str, Any]


def write_files(directory: Path, files: Files, row_group_size: int = 5) -> Path:
    """Write files below a directory, creating parent directories as needed.

    Args:
        directory: The root of the relative names in `files`.
        files: Content by name: bytes, text, or a table or dictionary of columns for Parquet.
        row_group_size: Rows per row group in the Parquet files.

    Returns:
        `directory`.
    """
    for name, content in files.items():
        if isinstance(content, dict | pa.Table):
            content = serialize_parquet(pa.table(content), row_group_size=row_group_size)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def build_tar(
    members: Files | list[tuple[str, Any]], tar_format: Any = tarfile.PAX_FORMAT
) -> bytes:
    """Build an uncompressed tar file in memory.

    Args:
        members: Content by name, as a dictionary or, to repeat a name, a list of pairs. Content is
            bytes, text, or a `TarInfo`, which is added as is.
        tar_format: One of `tarfile`'s format constants.

    Returns:
        The content of the tar file.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            if isinstance(content, tarfile.TarInfo):
                archive.addfile(content)
                continue
            data = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), 0.5  # a fractional mtime forces a PAX header
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def _build_columns(rows: RowDicts, **role_by_column: str) -> dict[str, list[Any]]:
    return {column: [row[role] for row in rows] for column, role in role_by_column.items()}


def _build_image_files(rows: RowDicts, prefix: str = "") -> Files:
    return {f"{prefix}{row['id']}.jpg": row["image"] for row in rows}


def _list_image_and_caption_members(rows: RowDicts) -> list[tuple[str, Any]]:
    return [
        (f"{row['id']}.{extension}", row[role])
        for row in rows
        for extension, role in (("jpg", "image"), ("txt", "caption"))
    ]


def _build_plain_parquet(rows: RowDicts) -> Files:
    return {"a.parquet": _build_columns(rows, id="id", image="image", caption="caption")}


def _build_unusually_named_parquet(rows: RowDicts) -> Files:
    return {"0": _build_columns(rows, TXT="caption", blob="image", __key__="id")}


def _build_hub_parquet(rows: RowDicts) -> Files:
    structs = [{"bytes": row["image"], "path": f"{row['id']}.jpg"} for row in rows]
    return {"train.parquet": {"image": structs} | _build_columns(rows, text="caption")}


def _build_hub_parquet_with_paths(rows: RowDicts) -> Files:
    structs = [
        {"bytes": row["image"] if index % 2 else None, "path": f"{row['id']}.jpg"}
        for index, row in enumerate(rows)
    ]
    columns = {"img": structs} | _build_columns(rows, text="caption")
    return {"a.parquet": columns} | _build_image_files(rows[::2])


def _build_path_parquet(rows: RowDicts) -> Files:
    paths = list(_build_image_files(rows, "pics/"))
    columns = {"File Name": paths} | _build_columns(rows, captions="caption")
    return {"tables/a.parquet": columns} | _build_image_files(rows, "tables/pics/")


def _build_webdataset(rows: RowDicts) -> Files:
    return {
        "00000.tar": build_tar(_list_image_and_caption_members(rows)),
        "00000.parquet": _build_columns(rows, key="id", caption="caption"),
        "00000_stats.json": "{}",
    }


def _build_shuffled_tar(rows: RowDicts) -> Files:
    members = [
        (f"./photos/{name}", content) for name, content in _list_image_and_caption_members(rows)
    ]
    Random(0).shuffle(members)
    return {"a.tar": build_tar(members, tarfile.GNU_FORMAT)}


def _build_json_tar(rows: RowDicts) -> Files:
    records = {f"{row['id']}.json": json.dumps({"caption": row["caption"]}) for row in rows}
    members = sorted((records | _build_image_files(rows)).items())
    return {"a.tar.gz": gzip.compress(build_tar(members))}


def _build_json_directory(rows: RowDicts) -> Files:
    records = {f"{row['id']}.json": json.dumps({"text": row["caption"]}) for row in rows}
    return records | _build_image_files(rows)


def _build_jsonl_directory(rows: RowDicts) -> Files:
    lines = (json.dumps({"file_name": f"{row['id']}.jpg", "text": row["caption"]}) for row in rows)
    return {"metadata.jsonl": "\n".join(lines)} | _build_image_files(rows)


def _build_csv_directory(rows: RowDicts) -> Files:
    image_files, buffer = _build_image_files(rows, "a b/"), io.StringIO()
    records = zip(image_files, (row["caption"] for row in rows), strict=True)
    csv.writer(buffer).writerows([("image", "caption"), *records])
    return {"metadata.csv": buffer.getvalue().encode("utf-8-sig")} | image_files


# Each builder maps rows with `id`, `image` and `caption` to the `files` of `write_files`. A row's
# id becomes part of its file name.
LAYOUTS: dict[str, Callable[[RowDicts], Files]] = {
    "plain": _build_plain_parquet,
    "unusual": _build_unusually_named_parquet,
    "hub": _build_hub_parquet,
    "hub_paths": _build_hub_parquet_with_paths,
    "paths": _build_path_parquet,
    "webdataset": _build_webdataset,
    "scattered_tar": _build_shuffled_tar,
    "json_tar": _build_json_tar,
    "folder": lambda rows: dict(_list_image_and_caption_members(rows)),
    "json_folder": _build_json_directory,
    "jsonl": _build_jsonl_directory,
    "csv": _build_csv_directory,
}
