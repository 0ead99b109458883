"""Images and captions that are inside a cell: base64, lists, structs and conversations."""

import base64
import json

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner import RefusedError
from scanner.data.cells import decode_inline_file, find_assistant_text
from scanner.schema import Status
from tests.layouts import read_dataset, read_samples
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))
TURNS = [{"role": "system", "content": "Hi"}, {"role": "assistant", "content": "a cat"}]


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(JPEG),
        base64.urlsafe_b64encode(JPEG).rstrip(b"="),
        base64.encodebytes(JPEG),
        b"DATA:image/jpeg;charset=x;base64," + base64.b64encode(JPEG).replace(b"+", b"%2B"),
    ],
    ids=range(4),
)
def test_every_base64_dialect_is_decoded(tmp_path, text):
    assert decode_inline_file(text) == JPEG
    write_files(tmp_path, {"a.parquet": {"b64": [None, text.decode(), ""]}})
    assert [row.image for row in read_dataset(tmp_path)[1]] == [Status.MISSING, JPEG, b""]


@pytest.mark.parametrize(
    "conversation",
    [
        TURNS,
        json.dumps(TURNS),
        {"from": ["human", "gpt", "gpt"], "value": ["What?", "a cat", "later"]},
        [{"user": "What?", "assistant": "a cat"}],
        [{"role": "assistant", "content": [{"type": "image"}, {"type": "text", "text": "a cat"}]}],
    ],
)
def test_first_assistant_turn_is_the_caption(tmp_path, conversation):
    assert find_assistant_text(conversation) == "a cat"
    files = {
        "a.parquet": {"image": [JPEG], "messages": [conversation]},
        "b.tar": build_tar({"a.jpg": JPEG, "a.json": json.dumps({"messages": conversation})}),
        "c/metadata.jsonl": json.dumps({"images": ["a.jpg"], "texts": conversation}),
        "c/a.jpg": JPEG,
    }
    assert [sample[1:] for sample in read_samples(write_files(tmp_path, files))] == [
        (JPEG, "a cat")
    ] * 3


def test_list_with_several_images_is_refused_in_any_row(tmp_path):
    write_files(tmp_path, {"a.parquet": {"images": [[JPEG], [], None]}})
    assert [row.image for row in read_dataset(tmp_path)[1]] == [
        JPEG,
        Status.MISSING,
        Status.MISSING,
    ]
    write_files(tmp_path, {"a.parquet": {"images": [[JPEG]] * 40 + [[JPEG, JPEG]]}})
    with pytest.raises(RefusedError, match="several images in the column images"):
        read_dataset(tmp_path)


def test_json_objects_are_not_taken_for_captions(tmp_path):
    record = {"file_name": "a.jpg", "caption": {"en": "a cat", "de": "eine Katze"}}
    write_files(tmp_path, {"a.jpg": JPEG, "metadata.jsonl": json.dumps(record)})
    with pytest.raises(RefusedError, match=r"--caption-column caption\.FIELD"):
        read_dataset(tmp_path)
    assert read_samples(tmp_path, caption="caption.en") == [("a.jpg", JPEG, "a cat")]


@pytest.mark.parametrize(
    "columns",
    [
        {"json": ['{"caption": "a cat", "url": "u"}']},
        {"meta": [{"size": {"text": "a cat"}}]},
        {"caption_1": ["other"], "caption_0": ["a cat"]},
    ],
)
def test_caption_is_found_in_json_text_structs_and_numbered_columns(tmp_path, columns):
    write_files(tmp_path, {"a.parquet": {"image": [JPEG]} | columns})
    assert read_samples(tmp_path)[0][2] == "a cat"


def test_nested_caption_column_is_refused_until_its_field_is_named(tmp_path):
    write_files(tmp_path, {"a.parquet": {"image": [JPEG], "sentences": [{"raw": "a cat"}]}})
    with pytest.raises(RefusedError, match=r"--caption-column sentences\.FIELD"):
        read_dataset(tmp_path)
    assert read_samples(tmp_path, caption="sentences.raw")[0][2] == "a cat"
