"""Column names that reach into a cell, such as `json.caption` or `images[0]`.

A name is a column followed by any number of struct fields and accessors. Only the column is stored
or exported, so the same name selects the same values from an export.
"""

import binascii
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanner.data.arrow_types import is_list_type
from scanner.data.conversion import build_json_array, to_raw_values
from scanner.data.errors import ShardError
from scanner.data.json_decoder import LimitedJSONDecoder

ONLY_ITEM, BASE64, ASSISTANT, JSON_CAPTION = "[0]", "[base64]", "[assistant]", "[caption]"
ASSISTANT_ROLES = ("gpt", "assistant", "model")

_DATA_URI_PATTERN = re.compile(rb"\s*data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


class _Accessor(NamedTuple):
    get_type: Callable[[pa.DataType], pa.DataType | None]  # None if it does not apply to the type
    apply: Callable[[pa.Array], pa.Array]


class _ColumnPath(NamedTuple):
    fields: list[str]  # the column, and the struct fields before the first accessor
    steps: list[Callable[[pa.Array], pa.Array]]
    data_type: pa.DataType


def is_data_uri(text: bytes) -> bool:
    """Return whether `text` starts like a data URI."""
    return _DATA_URI_PATTERN.match(text) is not None


def decode_inline_file(text: bytes) -> bytes:
    """Return the content of a data URI or of base64 text, or `text` itself if it is neither."""
    header = _DATA_URI_PATTERN.match(text)
    payload = text[header.end() :] if header else text
    if header and b"%" in payload:
        payload = unquote_to_bytes(payload)
    if header and not header[1]:
        return payload
    try:  # padding is optional, and line breaks are ignored
        return binascii.a2b_base64(payload.translate(_STANDARD_ALPHABET) + b"==")
    except binascii.Error:
        return text


def find_assistant_text(conversation: Any) -> str | None:
    """Return the assistant's first turn in a LLaVA, OpenAI or Cauldron conversation, if any.

    Args:
        conversation: A list of turns, a mapping of their fields to lists, or either as JSON text.
    """
    conversation = _parse_json_text(conversation)
    if isinstance(conversation, dict):
        lists = {name: items for name, items in conversation.items() if isinstance(items, list)}
        conversation = [
            dict(zip(lists, turn, strict=True)) for turn in zip(*lists.values(), strict=False)
        ]
    for turn in conversation if isinstance(conversation, list) else ():
        if not isinstance(turn, dict):
            continue
        content = turn.get("assistant")
        if str(turn.get("from") or turn.get("role")).lower() in ASSISTANT_ROLES:
            content = turn.get("value", turn.get("content")) or ""
        if isinstance(content, list):
            texts = (part.get("text") for part in content if isinstance(part, dict))
            content = "\n".join(text for text in texts if isinstance(text, str))
        if isinstance(content, str):
            return content
    return None


def find_json_caption(text: Any) -> str | None:
    """Return the `caption` or `text` field of a JSON object that is stored as text, if any."""
    record = _parse_json_text(text)
    caption = record.get("caption", record.get("text")) if isinstance(record, dict) else None
    return caption if isinstance(caption, str) else None


def _parse_json_text(value: Any) -> Any:
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            return json.loads(value, cls=LimitedJSONDecoder, strict=False)
    return value


def _take_only_items(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if lengths.max(initial=0) > 1:
        raise ShardError(f"a row has {lengths.max()} images, but each row needs one")
    return pc.list_flatten(lists).take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))


def _decode_inline_files(texts: pa.Array) -> pa.Array:
    values = [text and decode_inline_file(text) for text in to_raw_values(texts)]
    return pa.array(values, pa.large_binary())


def _extract_texts(find_text: Callable[[Any], str | None], cells: pa.Array) -> pa.Array:
    return build_json_array([*map(find_text, to_raw_values(cells))]).cast(pa.large_string())


_ACCESSORS = {
    ONLY_ITEM: _Accessor(
        lambda data_type: data_type.value_type if is_list_type(data_type) else None,
        _take_only_items,
    ),
    BASE64: _Accessor(lambda _: pa.large_binary(), _decode_inline_files),
    ASSISTANT: _Accessor(lambda _: pa.large_string(), partial(_extract_texts, find_assistant_text)),
    JSON_CAPTION: _Accessor(
        lambda _: pa.large_string(), partial(_extract_texts, find_json_caption)
    ),
}


def get_column(batch: pa.RecordBatch | pa.Table, name: str) -> pa.Array:
    """Return the values that `name` selects from `batch`, in which they must exist.

    Raises:
        ShardError: `name` has the accessor `[0]`, and a list has several items.
    """
    if name in batch.column_names:
        return batch[name]
    path = _parse_name(batch.schema, name)
    assert path, f"no column {name}"
    array = batch[path.fields[0]]
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    for step in path.steps:
        array = step(array)
    return array


def add_derived_columns(batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
    """Append a column for each of `names` that has an accessor, so that its errors arise now."""
    for name in names:
        if "[" in name and name not in batch.column_names:
            batch = batch.append_column(name, get_column(batch, name))
    return batch


def get_column_type(schema: pa.Schema, name: str | None) -> pa.DataType:
    """Return the type of the values that `name` selects, or null if there are none."""
    path = name and _parse_name(schema, name)
    return path.data_type if path else pa.null()


def has_column(schema: pa.Schema, name: str) -> bool:
    """Return whether `name` selects values from a table with `schema`."""
    return _parse_name(schema, name) is not None


def get_stored_fields(schema: pa.Schema, name: str) -> list[str]:
    """Return the column and the nested struct fields that must be read for `name`."""
    path = _parse_name(schema, name)
    return path.fields if path else [name]


def list_struct_fields(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    """Yield the descendants of the structs among `fields`, named as `struct.field`."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (children := field.flatten())
            yield from list_struct_fields(children)


def _parse_name(schema: pa.Schema, name: str) -> _ColumnPath | None:
    if (index := schema.get_field_index(name)) >= 0:
        return _ColumnPath([name], [], schema.field(index).type)
    fields: list[str] = []
    steps: list[Callable[[pa.Array], pa.Array]] = []
    data_type, remainder, has_accessor = pa.struct(schema), f".{name}", False
    while remainder:
        if suffix := next(filter(remainder.startswith, _ACCESSORS), None):
            if (data_type := _ACCESSORS[suffix].get_type(data_type)) is None:
                return None
            steps.append(_ACCESSORS[suffix].apply)
            remainder, has_accessor = remainder.removeprefix(suffix), True
            continue
        children = data_type if pa.types.is_struct(data_type) else ()
        matches = [
            child
            for child in children
            if f"{remainder}.".startswith((f".{child.name}.", f".{child.name}["))
        ]
        if not matches:
            return None
        child = max(matches, key=lambda field: len(field.name))  # a name may itself have a dot
        if fields:
            steps.append(lambda array, name=child.name: pc.struct_field(array, [name]))  # type: ignore[misc]
        if not has_accessor:
            fields.append(child.name)
        data_type, remainder = child.type, remainder[len(child.name) + 1 :]
    return _ColumnPath(fields, steps, data_type)
