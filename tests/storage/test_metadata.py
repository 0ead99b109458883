"""Versioned metadata files."""

import json

import pytest
from pydantic import Field

from scanner.errors import RefusedError
from scanner.storage.location import Location
from scanner.storage.metadata import MetadataFile, StoredModel


class Example(StoredModel):
    row_count: int = Field(alias="rows")
    names: tuple[str, ...] = ()


METADATA = MetadataFile("example.json", Example)


def test_model_round_trips_under_its_stored_keys(tmp_path):
    directory, model = Location.parse(tmp_path), Example(row_count=3, names=("a",))
    assert METADATA.read(directory) is None
    METADATA.write(directory, model)
    stored_fields = json.loads((tmp_path / METADATA.name).read_text())
    assert stored_fields == {"format_version": 1, "rows": 3, "names": ["a"]}
    assert METADATA.read(directory) == model
    assert METADATA.read(directory / METADATA.name) is None  # not a directory
    METADATA.remove(directory)
    assert not METADATA.exists(directory)


def test_non_utf8_path_round_trips(tmp_path):
    directory, model = Location.parse(tmp_path), Example(row_count=1, names=("/data\udcff",))
    METADATA.write(directory, model)
    assert METADATA.read(directory) == model
    assert (directory / METADATA.name).read_model(Example) == model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format_version": 2, "rows": 3}', "has format version 2.*Upgrade"),
        (b'{"format_version": 1, "rows": "many"}', "is damaged: rows: "),
        (b'{"rows": 3}', "is damaged: it has no format_version"),
        (b"[]", "is damaged: it has no format_version"),
        (b'{"format_ver', "is damaged: invalid JSON"),
        (b"\xff\xfe\xfd", "is damaged: invalid JSON"),
    ],
)
def test_invalid_file_is_refused(tmp_path, content, message):
    (tmp_path / METADATA.name).write_bytes(content)
    with pytest.raises(RefusedError, match=rf"example\.json {message}"):
        METADATA.read(Location.parse(tmp_path))
