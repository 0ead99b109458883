"""Declares and converts the columns that scorers and checks add to `scores`. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.schema import SCORE_DECIMALS, define_column

if TYPE_CHECKING:
    from torch import Tensor

type ColumnValues = Tensor | NDArray[Any] | pa.Array | pa.ChunkedArray | Sequence[Any]

COLUMN_TYPES = (pa.float64(), pa.int64(), pa.bool_(), pa.string())
# No double underscore, which the views' internal columns have.
COLUMN_NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")


class OutputColumn(NamedTuple):
    """A column that a scorer or a check adds to the `scores` and `audit` views.

    Attributes:
        name: A snake_case identifier that no other column of `audit` has.
        description: One sentence.
        type: pyarrow's float64, int64, bool_ or string.
    """

    name: str
    description: str
    type: pa.DataType = pa.float64()


def build_output_schema(
    columns_by_owner: Iterable[tuple[str, Iterable[OutputColumn]]], reserved_names: Iterable[str]
) -> pa.Schema:
    """Return one nullable field per column.

    Args:
        columns_by_owner: Each scorer or check, as an error message names it, with its columns.
        reserved_names: The names of all other columns.

    Raises:
        ValueError: A column has an invalid or duplicate name, or an unsupported type.
    """
    used_names, fields = set(reserved_names), []
    for owner, columns in columns_by_owner:
        for name, description, data_type in columns:
            if name in used_names or not COLUMN_NAME_PATTERN.fullmatch(name):
                raise ValueError(f"Column {name!r} of {owner} needs an unused, snake_case name.")
            if not isinstance(data_type, pa.DataType) or data_type not in COLUMN_TYPES:
                raise ValueError(
                    f"Column {name!r} of {owner} has the type {data_type!r}. "
                    "Use pyarrow's float64(), int64(), bool_() or string()."
                )
            used_names.add(name)
            fields.append(define_column(name, data_type, description))
    return pa.schema(fields)


def to_output_array(values: ColumnValues, data_type: pa.DataType) -> pa.Array:
    """Convert the values of a column to `data_type`.

    Floats are rounded to `SCORE_DECIMALS`. None, NaN and infinity become NULL.

    Raises:
        ValueError: `values` is not one-dimensional, or has a value of another type.
    """
    from torch import Tensor

    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ndarray) and values.ndim != 1:
        raise ValueError(f"expected one value per row, but the shape is {values.shape}")
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__len__"):
        raise ValueError(f"expected a tensor, array or list, not {type(values).__name__}")
    try:
        array = pa.array(values, from_pandas=True)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_floating(array.type):
            floats = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
            array = pa.array(floats.round(SCORE_DECIMALS), mask=~np.isfinite(floats))
        if array.null_count == len(array):
            return pa.nulls(len(array), data_type)
        if _get_type_kind(array.type) != _get_type_kind(data_type):
            raise ValueError(f"expected values of type {data_type}, not {array.type}")
        return array.cast(data_type)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"cannot convert the values to {data_type}: {error}") from error


def _get_type_kind(data_type: pa.DataType) -> str:
    """Return a label that two types share if a cast between them keeps a value's meaning."""
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return "number"
    return str(data_type).removeprefix("large_")
