"""ZIP archives, and compressed members of any archive."""

import gzip
import zipfile

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner.schema import MAX_CAPTION_BYTES, Status
from tests.layouts import read_dataset, read_samples
from tests.real_layouts import build_zip
from tests.support import encode_image, make_image

IMAGE_A, IMAGE_B = (encode_image(make_image(seed)) for seed in range(2))
MEMBERS = {"x/é.jpg": IMAGE_A, "x/é.txt": "one", "x/b.jpg": IMAGE_B, "x/b.txt": "two"}
SAMPLES = [("x/é", IMAGE_A, "one"), ("x/b", IMAGE_B, "two")]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_members_are_read_with_any_compression(tmp_path, method):
    members = {"x/": "", "__MACOSX/x/._b.jpg": "x"} | MEMBERS
    assert read_samples(write_files(tmp_path, {"a.zip": build_zip(members, method)})) == SAMPLES


def test_names_from_macos_and_windows_are_normalized(tmp_path):
    members = {name.replace("/", "\\").replace("é", "??"): value for name, value in MEMBERS.items()}
    content = build_zip(members, zipfile.ZIP_STORED).replace(b"\\??.", "\\é.".encode())
    assert read_samples(write_files(tmp_path, {"a.zip": content})) == SAMPLES


def test_corrupt_member_affects_only_its_row(tmp_path):
    content = build_zip(MEMBERS, zipfile.ZIP_STORED).replace(b"one", b"eno")
    first, second = read_dataset(write_files(tmp_path, {"a.zip": content}))[1]
    assert (first.image, second.image) == (Status.UNREADABLE, IMAGE_B)
    assert "x/é.txt: BadZipFile: Bad CRC-32" in first.damage


def test_truncated_or_encrypted_archive_is_reported(tmp_path):
    encrypted = bytearray(content := build_zip(MEMBERS))
    encrypted[content.index(b"PK\1\2") + 8] |= 1
    write_files(tmp_path, {"a.zip": content[:-99], "b.zip": bytes(encrypted)})
    errors = read_dataset(tmp_path)[0].read_errors
    assert ("is truncated" in errors["a.zip"], "is encrypted" in errors["b.zip"]) == (True, True)


@pytest.mark.parametrize(("name", "build_archive"), [("a.zip", build_zip), ("a.tar", build_tar)])
def test_gzip_members_are_decompressed_up_to_their_limit(tmp_path, name, build_archive):
    members = {"a.jpg": IMAGE_A, "a.json": b'{"label": "cat"}', "a.txt": b"one", "b.jpg": IMAGE_B}
    members["b.txt"] = b"x" * (MAX_CAPTION_BYTES + 1)
    archive = build_archive({f"{key}.gz": gzip.compress(value) for key, value in members.items()})
    rows = read_dataset(write_files(tmp_path, {name: archive}))[1]
    assert [(row.image, row.caption, row.label, row.caption_fault) for row in rows] == [
        (IMAGE_A, "one", "cat", None),
        (IMAGE_B, None, None, "caption_too_long"),
    ]
