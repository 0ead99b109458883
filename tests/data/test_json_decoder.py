"""The nesting limit of JSON input."""

import json

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner.data.json_decoder import MAX_JSON_DEPTH, LimitedJSONDecoder
from scanner.schema import Status
from tests.layouts import read_dataset, read_samples
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))
RECORD = '{"file_name": "a.jpg", "caption": "a \\"[cat"}'


def nest_arrays(depth, value="1"):
    return "[" * depth + value + "]" * depth


@pytest.mark.parametrize("excess_depth", [0, 1, 100_000])
def test_containers_below_the_limit_are_null(excess_depth):
    text = nest_arrays(MAX_JSON_DEPTH + excess_depth, '"]"')
    expected = json.loads(nest_arrays(MAX_JSON_DEPTH, "null" if excess_depth else '"]"'))
    assert json.loads(text, cls=LimitedJSONDecoder) == expected


@pytest.mark.parametrize(
    "value",
    [nest_arrays(100_000), '{"a":' * 5000 + "1" + "}" * 5000, "9" * 5000],
    ids=["arrays", "objects", "digits"],
)
def test_oversized_value_loses_no_row_or_caption(tmp_path, value):
    record = f'{{"extra": {value}, {RECORD[1:]}'
    for index, (files, row_count) in enumerate(
        [
            ({"a.jpg": JPEG, "metadata.jsonl": f"{record}\n{RECORD}\n"}, 2),
            ({"a.jpg": JPEG, "rows.json": f"[{RECORD},\n{record},\n{RECORD}]"}, 3),
            ({"a.jpg": JPEG, "a.json": record}, 1),
            ({"a.tar": build_tar({"a.jpg": JPEG, "a.json": record})}, 1),
        ]
    ):
        samples = read_samples(write_files(tmp_path / str(index), files))
        assert [sample[1:] for sample in samples] == [(JPEG, 'a "[cat')] * row_count


@pytest.mark.parametrize(
    "line", ["[" * 100_000, '{"a":' * 50_000, nest_arrays(100_000)], ids=["array", "object", "list"]
)
def test_deeply_nested_line_that_is_no_object_is_one_unreadable_row(tmp_path, line):
    write_files(tmp_path, {"a.jpg": JPEG, "metadata.jsonl": f"{line}\n{RECORD}\n{line}\n{RECORD}"})
    assert [row.image for row in read_dataset(tmp_path)[1]] == [Status.UNREADABLE, JPEG] * 2
