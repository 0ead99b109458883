"""Builds the column `findings` from the checks' results, without a Python object per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.schema import FINDINGS


class CheckFindings(NamedTuple):
    """The K findings of one check."""

    reasons: list[str]
    row_indices_K: NDArray[np.int64]
    reason_indices_K: NDArray[np.int64]  # into `reasons`
    p_values_K: NDArray[np.float64]
    is_named_K: NDArray[np.bool_]
    is_from_scorer: bool = False


def build_findings_column(check_findings: Sequence[CheckFindings], row_count: int) -> pa.Array:
    """Merge the findings of all checks into one list per row.

    Args:
        check_findings: The findings of at least one check.
        row_count: The number of rows in the batch.

    Returns:
        Each row's findings: the named ones first, then by p-value, then by reason. A scorer's come
        last among the named ones, because it cannot tell blur from upscaling, for example. A reason
        that several checks report for one row appears once, with its lowest p-value.
    """
    names = np.unique([reason for findings in check_findings for reason in findings.reasons])
    columns = (
        (rows, names.searchsorted(reasons)[indices], p_values, named, np.full(len(rows), is_scorer))
        for reasons, rows, indices, p_values, named, is_scorer in check_findings
    )
    row_indices, reason_ids, p_values, is_named, is_from_scorer = map(
        np.concatenate, zip(*columns, strict=True)
    )
    order = np.lexsort((reason_ids, p_values, is_from_scorer, ~is_named, row_indices))
    row_reason_keys = (row_indices * len(names) + reason_ids)[order]
    _, first_indices, key_indices = np.unique(
        row_reason_keys, return_index=True, return_inverse=True
    )
    np.minimum.at(p_values, order[first_indices][key_indices], p_values[order])
    selected = order[np.sort(first_indices)]
    fields = (
        pa.array(names.tolist()).take(reason_ids[selected]),
        p_values[selected],
        is_named[selected],
    )
    structs = pa.StructArray.from_arrays(fields, fields=FINDINGS.value_type.fields)
    offsets = row_indices[selected].searchsorted(np.arange(row_count + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, structs, FINDINGS)
