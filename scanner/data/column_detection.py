"""Selection of the image, caption, ID and label columns of a table, and of their accessors."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain, filterfalse
from typing import Any

import pyarrow as pa

from scanner.data.arrow_types import (
    MEMBER_TYPE,
    can_hold_image_bytes,
    can_hold_text,
    is_list_type,
    is_string_type,
)
from scanner.data.cells import (
    ASSISTANT,
    BASE64,
    JSON_CAPTION,
    ONLY_ITEM,
    decode_inline_file,
    find_assistant_text,
    find_json_caption,
    get_column_type,
    has_column,
    list_struct_fields,
)
from scanner.data.column_roles import (
    CONVERSATION_PATTERN,
    IMAGE_BYTES_PATTERN,
    IMAGE_PATH_PATTERN,
    TypedColumns,
    infer_role,
    is_valid_type,
    matches_name,
    rank_candidates,
    select_column,
    select_kept_columns,
)
from scanner.data.columns import NO_COLUMN, ColumnMapping, ColumnOptions, normalize_column_name
from scanner.data.decoding.decoder import has_image_signature
from scanner.data.errors import AmbiguousColumnError
from scanner.data.file_types import FileType, infer_file_type

MIN_INLINE_IMAGE_LENGTH = 48  # the smallest GIF, as base64

_JSON_PATTERN = re.compile("json|meta|metadata")
_NUMBERED_CAPTION_PATTERN = re.compile(r"(caption|text|)_?(\d+)(_txt)?")
PeekValues = Callable[[str], list[Any]]  # returns the first few non-null values of a column


def detect_columns(
    schema: pa.Schema, column_options: ColumnOptions, peek_values: PeekValues
) -> ColumnMapping:
    """Select a table's column for each role.

    Args:
        schema: The table's schema.
        column_options: Names that override detection.
        peek_values: Called only if names and types do not determine a column.

    Returns:
        The selected columns, with the accessors that their cells need (see `cells.py`). A
        requested column that the table lacks is None.

    Raises:
        AmbiguousColumnError: Several columns tie for a role, or a column has an unsuitable type.
    """
    top_columns = [(field.name, field.type) for field in schema]
    nested_columns = [(field.name, field.type) for field in list_struct_fields(schema)]
    all_columns = top_columns + nested_columns
    all_columns += [
        (name, get_column_type(schema, name))
        for name in {column_options.id, column_options.label, *(column_options.keep or ())}
        if name and ONLY_ITEM in name and name not in schema.names and has_column(schema, name)
    ]
    image = _select_image_column(top_columns, all_columns, column_options, peek_values)
    top_columns, nested_columns = (
        [column for column in columns if not f"{column[0]}.".startswith(f"{image}.")]
        for columns in (top_columns, nested_columns)
    )
    try:
        caption = select_caption_column(
            column_options,
            all_columns,
            peek_values,
            chain(rank_candidates("caption", top_columns), _rank_fields("caption", nested_columns)),
        )
        if not (caption or column_options.caption):
            _reject_nested_captions(top_columns)
        id_column = select_column(
            "id", column_options, all_columns, rank_candidates("id", top_columns)
        )
        label_tiers = [
            *rank_candidates("label", top_columns),
            next(_rank_fields("label", nested_columns)),
        ]
        label = select_column("label", column_options, all_columns, label_tiers)
    except AmbiguousColumnError as error:
        error.has_images = image is not None
        raise
    if image and not id_column and not column_options.id:
        id_column = _find_file_name_column(image, schema, all_columns)
    kept_columns = select_kept_columns(column_options, all_columns)
    return ColumnMapping(image, caption, id_column, label, kept_columns)


def select_caption_column(
    column_options: ColumnOptions,
    available_columns: TypedColumns,
    peek_values: PeekValues,
    candidate_tiers: Iterable[list[str]],
) -> str | None:
    """Do what `select_column` does for the caption, which may be inside a cell."""
    options = _remove_accessors(column_options, "caption")
    requested_name = normalize_column_name(options.caption or "")

    def is_conversation(name: str, data_type: pa.DataType) -> bool:
        is_requested = normalize_column_name(name) == requested_name
        return (
            (
                matches_name(CONVERSATION_PATTERN, name)
                or (is_requested and data_type.num_fields > 0)
            )
            and data_type != MEMBER_TYPE
            and any(map(find_assistant_text, peek_values(name)))
        )

    def list_json_columns() -> Iterator[list[str]]:
        yield [
            name
            for name, data_type in available_columns
            if matches_name(_JSON_PATTERN, name)
            and can_hold_text(data_type)
            and has_json_caption(name)
        ]

    def has_json_caption(name: str) -> bool:
        is_file = dict(available_columns)[name] == MEMBER_TYPE
        return not is_file and any(map(find_json_caption, peek_values(name)))

    names = [name for name, data_type in available_columns if is_conversation(name, data_type)]
    columns = [(name, pa.string() if name in names else type_) for name, type_ in available_columns]
    tiers = (
        _keep_first_numbered([*filterfalse(names.__contains__, tier)]) for tier in candidate_tiers
    )
    name = select_column("caption", options, columns, chain(tiers, [names], list_json_columns()))
    if name in names:
        return f"{name}{ASSISTANT}"
    return (
        name + JSON_CAPTION
        if name and matches_name(_JSON_PATTERN, name) and has_json_caption(name)
        else name
    )


def _keep_first_numbered(names: list[str]) -> list[str]:
    """`caption_0` and `caption_1` form a list of captions, of which the first is used."""
    matches = [_NUMBERED_CAPTION_PATTERN.fullmatch(normalize_column_name(name)) for name in names]
    numbers = [int(match[2]) for match in matches if match]
    is_list = len({*numbers}) == len(names) > 1
    return [names[numbers.index(min(numbers))]] if is_list else names


def _reject_nested_captions(columns: TypedColumns) -> None:
    for name, data_type in columns:
        if infer_role(name) == "caption" and pa.types.is_nested(data_type):
            raise AmbiguousColumnError(
                f"The column {name} has the type {data_type}, which is not a caption. Select a "
                f"field with --caption-column {name}.FIELD, or pass --caption-column {NO_COLUMN}."
            )


def _rank_fields(role: str, struct_fields: TypedColumns) -> Iterator[list[str]]:
    """Rank the fields of structs by their own names, so `json.caption` counts as `caption`."""
    field_names = {name: name.rpartition(".")[2] for name, _ in struct_fields}
    columns = [(field_names[name], data_type) for name, data_type in struct_fields]
    for tier in rank_candidates(role, columns):
        yield [name for name, field_name in field_names.items() if field_name in tier]


def _remove_accessors(column_options: ColumnOptions, role: str) -> ColumnOptions:
    """Accessors follow from a column's values, so a request may have or omit them."""
    if (name := getattr(column_options, role)) is None:
        return column_options
    name = reduce(str.removesuffix, (ASSISTANT, JSON_CAPTION, BASE64, ONLY_ITEM), name)
    return column_options.model_copy(update={role: name})


def _select_image_column(
    top_columns: TypedColumns,
    all_columns: TypedColumns,
    column_options: ColumnOptions,
    peek_values: PeekValues,
) -> str | None:
    options = _remove_accessors(column_options, "image")
    requested_name = normalize_column_name(options.image or "")
    item_types = {
        name: data_type.value_type
        for name, data_type in all_columns
        if is_list_type(data_type)
        and (infer_role(name) == "image" or normalize_column_name(name) == requested_name)
        and is_valid_type("image", data_type.value_type)
        and all(len(items) <= 1 for items in peek_values(name))
    }

    def add_accessor(name: str) -> str:
        return name + ONLY_ITEM if name in item_types else name

    def replace_list_types(columns: TypedColumns) -> TypedColumns:
        return [(name, item_types.get(name, data_type)) for name, data_type in columns]

    all_columns = replace_list_types(all_columns)
    candidate_tiers = _rank_image_candidates(
        replace_list_types(top_columns), lambda name: peek_values(add_accessor(name))
    )
    if (name := select_column("image", options, all_columns, candidate_tiers)) is None:
        return None
    is_text, name = is_string_type(dict(all_columns)[name]), add_accessor(name)
    return name + BASE64 if is_text and _has_inline_images(peek_values(name)) else name


def _has_inline_images(texts: list[str]) -> bool:
    """Return whether `texts` has base64 images or data URIs, and no path."""
    # Base64 cannot end after one character of a group, so one of two prefixes is valid.
    prefixes = (
        text[:length].encode()
        for text in texts
        for length in (256, 258)
        if len(text) >= MIN_INLINE_IMAGE_LENGTH
    )
    has_paths = any(infer_file_type(text[-64:]) is FileType.IMAGE for text in texts)
    return not has_paths and any(map(has_image_signature, map(decode_inline_file, prefixes)))


def _rank_image_candidates(
    available_columns: TypedColumns, peek_values: PeekValues
) -> Iterator[list[str]]:
    """Yield groups of names, best first. Values are read only when a group needs them."""

    def has_image_bytes(name: str) -> bool:
        values = peek_values(name)
        contents = (value["bytes"] if isinstance(value, dict) else value for value in values)
        return any(has_image_signature(content[:64]) for content in contents if content)

    def has_image_paths(name: str) -> bool:
        paths = peek_values(name)
        return _has_inline_images(paths) or any(
            infer_file_type(path) is FileType.IMAGE and "://" not in path for path in paths
        )

    def filter_by_type(predicate: Callable[[pa.DataType], bool]) -> list[str]:
        return [name for name, data_type in candidates if predicate(data_type)]

    candidates = [
        (name, data_type)
        for name, data_type in available_columns
        if infer_role(name) in ("image", None)
    ]
    binary_names = filter_by_type(can_hold_image_bytes)
    yield [name for name in binary_names if matches_name(IMAGE_BYTES_PATTERN, name)]
    struct_names = [name for name in filter_by_type(pa.types.is_struct) if name in binary_names]
    yield struct_names + [
        name for name in binary_names if name not in struct_names and has_image_bytes(name)
    ]
    string_names = filter_by_type(is_string_type)
    path_names = [name for name in string_names if infer_role(name)]
    yield [
        name for name in path_names if len(path_names) > 1 and has_image_paths(name)
    ] or path_names
    yield [name for name in string_names if has_image_paths(name)]
    yield [name for name in binary_names if not peek_values(name)]
    yield [name for name in filter_by_type(pa.types.is_null) if infer_role(name)][:1]
    for name, data_type in candidates:
        if pa.types.is_struct(data_type) and {"origin", "nChannels"} <= {*data_type.names}:
            raise AmbiguousColumnError(
                f"The column {name} holds Spark's raw pixels, not image files. To read the "
                f"original files, pass --image-column {name}.origin and --image-root DIR."
            )
        if matches_name(IMAGE_BYTES_PATTERN, name) and pa.types.is_nested(data_type):
            raise AmbiguousColumnError(
                f"The column {name} has the type {data_type}, but each row needs one image or "
                f"path. Select another with --image-column, or pass --image-column {NO_COLUMN}."
            )


def _find_file_name_column(
    image: str, schema: pa.Schema, available_columns: TypedColumns
) -> str | None:
    """Return the column with the file names of embedded images, which is the default ID."""
    if not can_hold_image_bytes(get_column_type(schema, image)):
        return None
    for name, _ in [*available_columns, (f"{image}.path", None)]:
        is_path_name = matches_name(IMAGE_PATH_PATTERN, name) or name == f"{image}.path"
        is_other_column = name + BASE64 != image
        if is_path_name and is_other_column and is_string_type(get_column_type(schema, name)):
            return str(name)
    return None
