"""An export refuses captions and labels that differ from the scored ones, in every layout."""

import io
import json
import os
import shutil
from itertools import product

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.layouts import build_tar, write_files
from scanner.errors import RefusedError
from scanner.schema import SCORED_LABEL_COLUMN
from tests.execution.fakes import InProcessHandle
from tests.support import make_rows

IMAGES = make_rows(range(40))["image"].to_pylist()
# The edited row is in the middle, outside the bytes that identify a file's version.
RECORDS = [
    {"caption": "a spotted dog", "label": "terrier"}
    if index == 20
    else {"caption": f"a cat {index}", "label": "a" if index % 2 else "z"}
    for index in range(len(IMAGES))
]
EDITS = {"caption": (b"spotted", b"striped"), "label": (b"terrier", b"spaniel")}
EDITED_FILES = {
    "parquet": "a.parquet",
    "paths": "a.parquet",
    "csv": "metadata.csv",
    "jsonl": "metadata.jsonl",
    "tar_text": "a.tar",
    "tar_json": "a.tar",
    "directory_text": "20.txt",
    "directory_json": "20.json",
}


def serialize_rows(rows):
    table, buffer = pa.Table.from_pylist(rows), io.BytesIO()
    pq.write_table(table, buffer, compression="none", write_statistics=False)
    return buffer.getvalue()


def build_layouts():
    images = {f"{index:02}.jpg": image for index, image in enumerate(IMAGES)}
    rows = [{"file_name": name} | record for name, record in zip(images, RECORDS, strict=True)]
    text_files, json_files = dict(images), dict(images)
    for index, record in enumerate(RECORDS):
        text_files |= {f"{index:02}.txt": record["caption"], f"{index:02}.cls": record["label"]}
        json_files[f"{index:02}.json"] = json.dumps(record)
    csv_lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    embedded_rows = [{"image": image} | row for image, row in zip(IMAGES, RECORDS, strict=True)]
    mixed_records = [
        {"caption": ["", "a list"], "label": 1},
        {"caption": "a string", "label": 2.5},
        {"caption": None},
    ]
    return {
        "parquet": {"a.parquet": serialize_rows(embedded_rows)},
        "paths": images | {"a.parquet": serialize_rows(rows)},
        "csv": images | {"metadata.csv": "\n".join(csv_lines)},
        "jsonl": images | {"metadata.jsonl": "\n".join(map(json.dumps, rows))},
        "tar_text": {"a.tar": build_tar(sorted(text_files.items()))},
        "tar_json": {"a.tar": build_tar(sorted(json_files.items()))},
        "directory_text": text_files,
        "directory_json": json_files,
        "mixed_types": {f"{index}.jpg": IMAGES[index] for index in range(3)}
        | {f"{index}.json": json.dumps(record) for index, record in enumerate(mixed_records)},
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, reference):
    directory = tmp_path_factory.mktemp("verification")
    for name, files in build_layouts().items():
        write_files(directory / "data" / name, files)
    scanner.scan(directory / "data", directory / "run", reference=reference, duplicates=False)
    return directory / "run"


@pytest.fixture(autouse=True)
def _run_workers_in_process(monkeypatch):
    monkeypatch.setattr("scanner.execution.executor.SubprocessHandle", InProcessHandle)


@pytest.mark.parametrize(
    ("layout", "role"),
    # The label of an image directory without JSON files is the directory's name.
    [case for case in product(EDITED_FILES, EDITS) if case != ("directory_text", "label")],
)
def test_edit_with_same_size_and_mtime_is_refused(run, tmp_path, layout, role):
    path = run.with_name("data") / layout / EDITED_FILES[layout]
    content, stat = path.read_bytes(), path.stat()

    def write_content(new_content):
        path.write_bytes(new_content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    write_content(content.replace(*EDITS[role]))
    try:
        with pytest.raises(RefusedError, match=f"the {role} of row 20 differs.*touch"):
            scanner.export(run, tmp_path, where=f"shard LIKE '{layout}%'")
    finally:
        write_content(content)
    assert not list(tmp_path.glob("_SUCCESS"))
    assert EDITS[role][1].decode() not in repr(ds.dataset(tmp_path).to_table().to_pylist())


@pytest.mark.parametrize("old_parts", [slice(0), slice(0, None, 2), slice(1, None, 2)])
def test_unedited_rows_are_exported_also_from_parts_without_labels(run, tmp_path, old_parts):
    run = shutil.copytree(run, tmp_path / "run")
    for path in sorted(run.glob("scores/*.parquet"))[old_parts]:
        if SCORED_LABEL_COLUMN in pq.read_schema(path).names:
            pq.write_table(pq.read_table(path).drop_columns(SCORED_LABEL_COLUMN), path)
    assert SCORED_LABEL_COLUMN not in scanner.query(run, "FROM audit").column_names
    summary = scanner.export(run, tmp_path / "out", where="true")
    assert (summary.rows, summary.unreadable_shards) == (len(EDITED_FILES) * len(IMAGES) + 3, {})
