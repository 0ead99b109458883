"""Column options, and detection of the image, caption, ID and label columns."""

import os

import pyarrow as pa
import pytest
from pydantic import ValidationError

from benchmarks.layouts import write_files
from scanner import RefusedError
from scanner.data.columns import ROLES, ColumnOptions
from tests.layouts import read_dataset
from tests.support import encode_image, make_image

JPEG, HASH, TEXT, PATH = [encode_image(make_image(0))], [bytes(16)], ["a cat"], ["a.jpg"]


def detect_roles(tmp_path, columns, **column_options):
    (shard,) = read_dataset(write_files(tmp_path, {"a.parquet": columns}), **column_options)[
        0
    ].shards
    return shard.columns[:4]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"IMG": JPEG, "Alt Text": TEXT, "UID": [1], "Cls": [3]},
            ("IMG", "Alt Text", "UID", "Cls"),
        ),
        ({"image": JPEG, "mask": JPEG, "label": JPEG}, ("image", None, None, None)),
        ({"md5": HASH, "content": JPEG, "path": PATH}, ("content", None, "path", None)),
        ({"md5": HASH, "text": TEXT}, (None, "text", None, None)),
        (
            {"jpg": JPEG, "caption": TEXT, "title": TEXT, "license": TEXT},
            ("jpg", "caption", None, None),
        ),
        ({"jpg": JPEG, "caption": [None], "text": TEXT}, ("jpg", "text", None, None)),
        ({"jpg": JPEG, "uid": TEXT, "key": TEXT, "license": TEXT}, ("jpg", None, "key", None)),
        ({"where": PATH, "blip_caption": TEXT}, ("where", "blip_caption", None, None)),
        ({"path": ["doc.html"], "file_name": PATH}, ("file_name", None, None, None)),
        ({"url": ["memory://a/b.jpg"], "txt": HASH}, (None, "txt", None, None)),
    ],
)
def test_columns_are_detected_by_type_and_name(tmp_path, columns, expected):
    assert detect_roles(tmp_path, columns) == expected


@pytest.mark.parametrize(
    ("columns", "role", "name"),
    [
        ({"left": JPEG, "right": JPEG}, "image", "right"),
        ({"image": JPEG, "Image": JPEG}, "image", "Image"),
        ({"source": PATH, "target": PATH}, "image", "target"),
        ({"image": JPEG, "caption": TEXT, "text": TEXT}, "caption", "text"),
        ({"image": JPEG, "caption_en": TEXT, "caption_de": TEXT}, "caption", "caption_de"),
        ({"image": JPEG, "id": [1], "ID": [2]}, "id", "ID"),
        ({"image": JPEG, "class": [1], "cls": [2]}, "label", "cls"),
        ({"images": [2 * JPEG], "text": TEXT}, "image", "none"),
    ],
)
def test_ambiguous_column_is_refused_until_its_option_is_given(tmp_path, columns, role, name):
    with pytest.raises(RefusedError, match=f"a.parquet: The column.*--{role}-column"):
        detect_roles(tmp_path, columns)
    index = ROLES.index(role)
    assert detect_roles(tmp_path, columns, **{role: name})[index] == (
        None if name == "none" else name
    )


def test_requested_columns_are_matched_and_validated(tmp_path):
    columns = {"image": JPEG, "info": [{"Words": "a dog"}], "size": [3]}
    assert detect_roles(tmp_path, columns, caption="INFO.words")[1] == "info.Words"
    assert read_dataset(tmp_path, caption="info.words")[1][0].caption == "a dog"
    with pytest.raises(RefusedError, match="Available columns: image, info, size"):
        detect_roles(tmp_path, columns, caption="words")
    with pytest.raises(
        RefusedError, match="--image-column size has the type int64, which is not a valid image"
    ):
        detect_roles(tmp_path, columns, image="size")
    with pytest.raises(RefusedError, match="Rename one"):
        detect_roles(tmp_path, pa.table([JPEG, JPEG], ["image", "image"]))


def test_options_round_trip_through_their_stored_keys(tmp_path):
    options = ColumnOptions.from_arguments(
        caption="text", keep=[" a", "b", "A", ""], image_root=tmp_path
    )
    stored = options.model_dump(mode="json")
    assert [*stored.items()] == [
        ("image", None),
        ("caption", "text"),
        ("id", None),
        ("label", None),
        ("keep", ["A", "b"]),
        ("image_root", str(tmp_path)),
    ]
    assert ColumnOptions.model_validate(stored) == options
    with pytest.raises(ValidationError, match="frozen"):
        options.caption = "title"


def test_only_unset_options_take_their_defaults():
    defaults = ColumnOptions(image="jpg", caption="txt", keep=("width",))
    merged = ColumnOptions(caption="none", keep=()).with_defaults(defaults)
    assert merged == ColumnOptions(image="jpg", caption="none", keep=())


def test_image_root_must_be_a_directory_but_need_not_be_utf8(tmp_path):
    image_root = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(RefusedError, match="is not a directory"):
        ColumnOptions.from_arguments(image_root=image_root)
    image_root.mkdir()
    assert ColumnOptions.from_arguments(image_root=image_root).image_root == str(image_root)
