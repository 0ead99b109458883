"""Conversion between Arrow and Python values, for invalid UTF-8 and mixed-type columns too."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from scanner.data.arrow_types import STRING_TYPES, is_list_type, is_string_type
from scanner.schema import MAX_CAPTION_BYTES, Status


class Caption(NamedTuple):
    """A decoded caption, and the `audit` reason if it is too long or is not UTF-8."""

    text: str | None
    defect: str | None = None


class TextTable(NamedTuple):
    """The parsed content of a CSV or JSON file.

    Attributes:
        layout: The name of its format.
        columns: The name and values of each column. Names may repeat.
        row_errors: One entry per row, None if the row is valid. Indexes store these messages, so
            changing one requires a new `INDEX_VERSION`.
        unnamed_columns: The CSV columns with an empty header cell, named `column0` and so on.
    """

    layout: str
    columns: list[tuple[str, list[Any]]]
    row_errors: list[str | None]
    unnamed_columns: Sequence[tuple[str, list[Any]]] = ()


def to_raw_values(column: pa.Array) -> list[Any]:
    """Return `column` as a list, with strings as bytes: Parquet does not validate UTF-8."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in STRING_TYPES:
        column = column.cast(pa.large_binary())
    elif is_list_type(column.type) and is_string_type(column.type.value_type):
        column = column.cast(pa.large_list(pa.large_binary()))
    return list(column.to_pylist())


def to_text(value: object) -> str | None:
    """Return `value` as a string with invalid UTF-8 escaped, or None for None or a `Status`."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None or isinstance(value, Status) else str(value)


def normalize_text_file(content: bytes) -> bytes:
    """Remove a text file's byte-order mark and trailing newlines, and convert CRLF to LF."""
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").rstrip(b"\r\n")


def decode_caption(value: bytes | list[bytes | None] | Status | None) -> Caption:
    """Decode the value of a caption column.

    Args:
        value: Encoded text, a list of which the first non-blank item is used, the status of a
            caption file that was not read, or None.

    Returns:
        The caption. Its text is None if it is absent or exceeds `MAX_CAPTION_BYTES`.
    """
    if isinstance(value, list):
        value = next((item for item in value if (to_text(item) or "").strip()), None)
    if value is Status.TOO_LARGE or (isinstance(value, bytes) and len(value) > MAX_CAPTION_BYTES):
        return Caption(None, "caption_too_long")
    if not isinstance(value, bytes):
        return Caption(None)
    try:
        return Caption(value.decode())
    except UnicodeDecodeError:
        return Caption(to_text(value), "caption_not_utf8")


def flatten_json_object(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the fields of `record`, and those of its direct child objects as `outer.inner`."""
    for name, value in record.items():
        # pandas writes NaN for null.
        yield escape_surrogates(name), None if value != value else value
        if isinstance(value, dict):
            for child_name, child_value in value.items():
                yield escape_surrogates(f"{name}.{child_name}"), child_value


def build_json_array(values: list[Any]) -> pa.Array:
    """Build an Arrow array from parsed JSON values.

    Args:
        values: One value per row, of any mix of JSON types.

    Returns:
        A numeric, Boolean, string or list-of-strings array if every value fits that type.
        Otherwise a string array in which the other values are serialized as JSON.
    """
    value_types = {*map(type, values)} - {type(None)}
    if value_types <= {int, float} or value_types in ({bool}, {str}):
        with suppress(OverflowError, pa.ArrowInvalid, UnicodeEncodeError):
            return pa.array(values, pa.large_string() if value_types == {str} else None)
    if list in value_types:
        lists = [value if value is None or type(value) is list else [value] for value in values]
        if all(item is None or type(item) is str for items in lists for item in items or ()):
            texts = [items and [*map(_serialize_json_value, items)] for items in lists]
            return pa.array(texts, pa.large_list(pa.large_string()))
    return pa.array([*map(_serialize_json_value, values)], pa.large_string())


def find_unused_name(used_names: Collection[str], *candidates: str) -> str:
    """Return the first unused candidate, or the last with a numeric suffix. SQL ignores case."""
    lowercase_names = {name.lower() for name in used_names}
    suffixed_names = (f"{candidates[-1]}_{suffix}" for suffix in range(2, len(used_names) + 3))
    return next(
        name for name in (*candidates, *suffixed_names) if name.lower() not in lowercase_names
    )


def _serialize_json_value(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return escape_surrogates(text)


def escape_surrogates(text: str) -> str:
    """Escape unpaired surrogates, which JSON allows and a truncated emoji produces."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
