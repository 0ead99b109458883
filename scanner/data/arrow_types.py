"""Predicates and lookups on the Arrow types of input columns."""

import pyarrow as pa

# A reference to a file in a directory, or to a byte range in an archive. Its binary `name` keeps it
# distinct from any struct that JSON or CSV input can produce.
MEMBER_TYPE = pa.struct(
    [("name", pa.binary()), ("offset", pa.int64()), ("size", pa.int64()), ("encoding", pa.string())]
)
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` without dictionary encoding."""
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def get_kept_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type in `scores` of a `--keep` column whose input type is `data_type`."""
    if data_type == MEMBER_TYPE or is_string_type(data_type):
        return pa.large_string()
    return get_value_type(data_type)


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list, a large list or a fixed-size list."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_string_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string type, with or without dictionary encoding."""
    return get_value_type(data_type) in STRING_TYPES


def can_hold_text(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string, binary, null or file reference type."""
    return get_value_type(data_type) in (*STRING_TYPES, *BINARY_TYPES, pa.null(), MEMBER_TYPE)


def can_hold_image_bytes(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is binary or a Hugging Face image struct.

    The struct qualifies even if its `bytes` field has the null type.
    """
    if pa.types.is_struct(data_type):
        if data_type.get_field_index("bytes") < 0:
            return False
        bytes_type = data_type.field("bytes").type
        return can_hold_image_bytes(bytes_type) or can_hold_text(bytes_type)
    return get_value_type(data_type) in BINARY_TYPES or pa.types.is_fixed_size_binary(data_type)
