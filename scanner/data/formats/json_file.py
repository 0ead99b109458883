"""Parses a JSON or JSON Lines file that has one object per sample, or COCO's captions."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from scanner.data.column_roles import infer_role
from scanner.data.conversion import TextTable, escape_surrogates
from scanner.data.errors import ShardError
from scanner.data.file_types import FileType, infer_file_type
from scanner.data.json_decoder import LimitedJSONDecoder

WHITESPACE_PATTERN = re.compile(r"\s*")


def parse_json(text: str) -> TextTable:
    """Return a column for each field, and for each field of a nested object as `outer.inner`.

    Raises:
        ShardError: `text` cannot be split into rows.
    """
    records, layout = _read_json_records(text), "JSON"
    if len(records) == 1 and isinstance(document := records[0], dict):
        if _is_coco(document):
            records, layout = _join_coco_captions(document), "COCO captions"
        elif _is_nested_document(document):
            raise ShardError("it is a single JSON object, not one object per image")
    row_errors = [None if isinstance(record, dict) else record for record in records]
    if row_errors and all(row_errors):
        raise ShardError(str(row_errors[0]))
    return TextTable(layout, [*dict(_transpose_objects(records)).items()], row_errors)


def _transpose_objects(values: list[Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the columns that `flatten_json_object` would give, without a call for each value."""
    objects = [value if type(value) is dict else {} for value in values]
    for name in dict.fromkeys(chain.from_iterable(objects)):
        column = [record.get(name) for record in objects]
        if float in (value_types := {*map(type, column)}):  # pandas writes NaN for null
            column = [None if value != value else value for value in column]
        yield escape_surrogates(prefix + name), column
        if dict in value_types and not prefix:
            yield from _transpose_objects(column, f"{name}.")


def _is_nested_document(document: dict[str, Any]) -> bool:
    """Return whether the records are inside `document`, under one key or keyed by their images."""
    items = {
        name: value[0] if value and isinstance(value, list) else value
        for name, value in document.items()
    }
    if any(infer_role(name) == "image" and isinstance(item, str) for name, item in items.items()):
        return False
    return any(
        isinstance(item, dict) or infer_file_type(name) is FileType.IMAGE
        for name, item in items.items()
    )


def _is_coco(document: dict[str, Any]) -> bool:
    return all(
        isinstance(items := document.get(name), list)
        and all(isinstance(item, dict) and key in item for item in items)
        for name, key in (("images", "id"), ("annotations", "image_id"))
    )


def _join_coco_captions(document: dict[str, Any]) -> list[dict[str, Any] | str]:
    """Return each annotation with its image's fields, and each image that has no annotation."""
    annotations = defaultdict(list)
    for annotation in document["annotations"]:
        annotations[str(annotation["image_id"])].append(annotation)
    if "caption" not in map(infer_role, next(iter(document["annotations"]), ())):
        raise ShardError("its COCO annotations have no captions")
    records: list[dict[str, Any] | str] = []
    for image in document["images"]:  # the rows of one image are adjacent, so it is read once
        image_id = image.pop("id")
        records += (image | row for row in annotations.pop(str(image_id), [{"image_id": image_id}]))
    return records + [annotation for rows in annotations.values() for annotation in rows]


def _read_json_records(text: str) -> list[dict[str, Any] | str]:
    """Return an object or an error message per row. Objects may span lines or form an array."""
    decoder = LimitedJSONDecoder(strict=False)
    records: list[Any] = []
    position = _skip_whitespace(text, 0)
    try:
        while position < len(text):
            value, end = decoder.raw_decode(text, position)
            records += value if isinstance(value, list) else [value]
            position = _skip_whitespace(text, end)
    except json.JSONDecodeError as error:
        first_line = text.lstrip().partition("\n")[0].strip()
        is_array = first_line.startswith("[") and not text.rstrip().endswith("}")
        if is_array or first_line in ("{", "["):
            raise ShardError(f"line {error.lineno} is not valid JSON: {error.msg}") from error
        # In JSON Lines, an invalid line affects only its own row.
        lines = (line.strip(" \t\n\ufeff") for line in io.StringIO(text, newline=None))
        return [
            _parse_json_line(decoder, line, line_number)
            for line_number, line in enumerate(lines, 1)
            if line
        ]
    return [
        record if isinstance(record, dict) else f"entry {entry_number} is not a JSON object"
        for entry_number, record in enumerate(records, 1)
    ]


def _skip_whitespace(text: str, position: int) -> int:
    match = WHITESPACE_PATTERN.match(text, position)
    assert match
    return match.end()


def _parse_json_line(
    decoder: json.JSONDecoder, line: str, line_number: int
) -> dict[str, Any] | str:
    try:
        record = decoder.decode(line)
    except json.JSONDecodeError as error:
        return f"line {line_number} is not valid JSON: {error.msg}"
    return record if isinstance(record, dict) else f"line {line_number} is not a JSON object"
