"""The conversion of a scorer's or a check's values to a column."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

from scanner.scorers.output_columns import to_output_array


@pytest.mark.parametrize(
    ("values", "data_type", "expected"),
    [
        (torch.tensor([0.5, math.nan, math.inf]).bfloat16(), pa.float64(), [0.5, None, None]),
        (np.array([0.12345678, -np.inf], np.float32), pa.float64(), [0.123457, None]),
        ([1, None, math.nan], pa.float64(), [1.0, None, None]),
        ([2.0, math.nan], pa.int64(), [2, None]),
        (torch.tensor([True, False]), pa.bool_(), [True, False]),
        (np.array(["a", "b"]), pa.string(), ["a", "b"]),
        (["a", math.nan], pa.string(), ["a", None]),
        ([None, None], pa.string(), [None, None]),
        (pa.array(["a", "a"]).dictionary_encode(), pa.string(), ["a", "a"]),
        (pa.chunked_array([["a"], [None]], pa.large_string()), pa.string(), ["a", None]),
    ],
)
def test_values_are_converted(values, data_type, expected):
    assert to_output_array(values, data_type) == pa.array(expected, data_type)


@pytest.mark.parametrize(
    ("values", "data_type", "message"),
    [
        (torch.zeros(2, 1), pa.float64(), r"the shape is \(2, 1\)"),
        (0.5, pa.float64(), "not float"),
        ("ab", pa.string(), "not str"),
        (["1.5"], pa.float64(), "type double, not string"),
        ([0.3], pa.bool_(), "type bool, not double"),
        ([3], pa.string(), "type string, not int64"),
        ([0.5], pa.int64(), "cannot convert"),
        ([2**70], pa.int64(), "cannot convert"),
        ([1, "a"], pa.float64(), "cannot convert"),
    ],
)
def test_values_of_another_type_or_shape_are_rejected(values, data_type, message):
    with pytest.raises(ValueError, match=message):
        to_output_array(values, data_type)
