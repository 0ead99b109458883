"""Converts exported rows to the samples of a WebDataset tar or an image directory."""

import base64
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from scanner.data.cells import get_column, get_stored_fields
from scanner.data.conversion import normalize_text_file, to_raw_values, to_text
from scanner.data.decoding.decoder import SIGNATURE_PATTERN, decode_image
from scanner.data.file_types import FileType, infer_file_type, split_extension
from scanner.data.json_decoder import LimitedJSONDecoder
from scanner.pipeline.export.reader import get_image_bytes, get_texts
from scanner.pipeline.export.tasks import ImageStorageFormat, ShardLayout
from scanner.schema import Status

# The formats that trainers' loaders accept. They skip any other without a message.
EXTENSIONS_BY_FORMAT = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}
UNUSABLE_IMAGE_EXTENSION = "bin"

_SAFE_EXTENSION_PATTERN = re.compile(r"[a-z0-9_]{1,16}")


class Sample(NamedTuple):
    """An exported row.

    Attributes:
        position: Its index among the selected rows, which is its key.
        image: The extension and content of its image, if it has one.
        caption: The caption, which is None only if its shard has no captions.
        fields: Its ID and label as text, and then the audit's columns.
        source_fields: The source's other columns, or the fields of its JSON file.
        files: The content of its other files, by distinct extensions.
    """

    position: int
    image: tuple[str, bytes] | None
    caption: str | None
    fields: dict[str, Any]
    source_fields: dict[str, Any]
    files: dict[str, bytes]

    @property
    def key(self) -> str:
        """The stem of its file names. An ID may repeat, or be an unsafe path."""
        return f"{self.position:09}"


def build_samples(layout: ShardLayout, batch: pa.RecordBatch, position: int) -> Iterator[Sample]:
    """Yield the rows of a batch in the export's schema, of which the first is at `position`."""
    roles, is_members = layout.output_columns, layout.image_storage is ImageStorageFormat.MEMBERS
    images = get_image_bytes(layout, batch)
    captions, labels = get_texts(layout, batch, "caption"), get_texts(layout, batch, "label")
    ids = to_raw_values(get_column(batch, roles.id)) if roles.id else [None] * len(batch)
    image_column = roles.image and get_stored_fields(batch.schema, roles.image)[0]
    score_names = batch.column_names[len(layout.schema) :]
    source_names = ["file_name", "json", "files"] if is_members else layout.column_names
    columns = {
        name: to_raw_values(batch[name])
        for name in (*source_names, *score_names)
        if name != image_column
    }
    text_names = {name for name in columns if "string" in str(batch.schema.field(name).type)}

    def get_fields(names: list[str], row: int) -> dict[str, Any]:
        return {
            name: _to_json_value(columns[name][row], is_text=name in text_names)
            for name in names
            if name in columns
        }

    for row, (image, caption, label) in enumerate(zip(images, captions, labels, strict=True)):
        fields = {"id": to_text(ids[row])} if roles.id else {}
        fields |= {"label": label} if roles.label else {}
        files, source_fields = {}, get_fields(source_names[:1] if is_members else source_names, row)
        if is_members:
            source_fields |= _parse_json_object(columns["json"][row])
            files = _name_files(columns["files"][row], caption, label)
        yield Sample(
            position + row,
            None if image is None else _encode_image(image),
            (caption or "") if roles.caption else None,
            fields | get_fields(score_names, row),
            source_fields,
            files,
        )


def _encode_image(content: bytes) -> tuple[str, bytes]:
    signature = SIGNATURE_PATTERN.match(content)
    if extension := signature and EXTENSIONS_BY_FORMAT.get(str(signature.lastgroup)):
        return extension, content
    if isinstance(image := decode_image(content), Status):
        return UNUSABLE_IMAGE_EXTENSION, content
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return "png", buffer.getvalue()


def _parse_json_object(text: bytes | None) -> dict[str, Any]:
    if text is None:
        return {}
    with suppress(ValueError):
        if isinstance(value := json.loads(text, cls=LimitedJSONDecoder), dict):
            return dict(_to_json_value(value, is_text=True))
    return {"json": to_text(text)}


def _name_files(files: list[dict[str, Any]], *texts: str | None) -> dict[str, bytes]:
    """Omit the files that hold `texts`, and name the others so that no loader mistakes them."""
    contents = {}
    for index, file in enumerate(files):
        content, extension = file["bytes"], split_extension(file["name"])[1]
        is_text = infer_file_type(file["name"]) is FileType.TEXT
        if content is None or (is_text and to_text(normalize_text_file(content)) in texts):
            continue
        extension = extension if _SAFE_EXTENSION_PATTERN.fullmatch(extension) else "bin"
        is_reserved = extension in (
            "txt",
            "json",
            "cls",
            "bin",
            "jpeg",
            *EXTENSIONS_BY_FORMAT.values(),
        )
        contents[
            f"file{index}.{extension}" if is_reserved or extension in contents else extension
        ] = content
    return contents


def _to_json_value(value: Any, *, is_text: bool) -> Any:
    """Return `value` with null for NaN, base64 for binary data, and text for other types."""
    if isinstance(value, dict):
        return {name: _to_json_value(item, is_text=False) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, is_text=is_text) for item in value]
    if isinstance(value, bytes):
        return to_text(value) if is_text else base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
