"""The layouts of other tools, through `scan`, `report` and `export`, locally and on S3."""

import json
import shutil
import subprocess
import sys

import pytest

import scanner
from scanner.analysis.query import save_query
from scanner.runs.loading import open_run
from scanner.runs.source import inspect_current_shards
from scanner.storage.location import Location
from tests.layouts import read_dataset, read_samples, strip_id
from tests.real_layouts import REAL_LAYOUTS
from tests.support import make_rows, query_rows

ROWS_PER_LAYOUT = 4
ROWS = {
    name: make_rows(range(ROWS_PER_LAYOUT * index, ROWS_PER_LAYOUT * (index + 1))).to_pylist()
    for index, name in enumerate(REAL_LAYOUTS)
}
ALL_ROWS = [row for rows in ROWS.values() for row in rows]


def get_expected_samples(rows):
    return sorted((row["id"], row["image"], row["caption"]) for row in rows)


def normalize_samples(samples):
    return sorted((strip_id(row_id), image, caption) for row_id, image, caption in samples)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts") / "data"
    for name, write_layout in REAL_LAYOUTS.items():
        write_layout(directory / name, ROWS[name])
    return directory


def assert_commands_read_every_row(data, output_directory, reference):
    run, export = output_directory / "run", output_directory / "export"
    summary = scanner.scan(data.url, run.url, reference=reference, duplicates=False)
    assert (summary.statuses, summary.unreadable_shards) == ({"ok": len(ALL_ROWS)}, {})
    scores = query_rows(run.url, "SELECT id, caption FROM scores")
    assert sorted((strip_id(row_id), caption) for row_id, caption in scores) == sorted(
        (row["id"], row["caption"]) for row in ALL_ROWS
    )
    assert scanner.scan(data.url, run.url).scanned_rows == 0

    scanner.report(run.url, false_alarm_rate=0.4)
    assert b"data:image/" in (run / "report.html").read_bytes()
    shard_names = [name for (name,) in query_rows(run.url, "SELECT shard FROM shards")]

    shards = inspect_current_shards(open_run(run.url), shard_names, output_directory / "scratch")
    assert sum(shard.row_count for shard in shards.values()) == len(ALL_ROWS), "for thumbnails"

    assert scanner.export(run.url, export.url, where="true").rows == len(ALL_ROWS)
    assert normalize_samples(read_samples(export.url)) == get_expected_samples(ALL_ROWS)


@pytest.mark.parametrize("layout", REAL_LAYOUTS)
def test_each_row_is_read_once_without_options(data, layout):
    dataset, rows = read_dataset(data / layout)
    samples = [(row.id, row.image, row.caption) for row in rows]
    assert normalize_samples(samples) == get_expected_samples(ROWS[layout])
    assert (dataset.describe_refusal(), dataset.read_errors, dataset.warnings) == (None, {}, [])


def test_commands_read_every_layout_also_after_a_move(data, tmp_path, reference):
    shutil.copytree(data, tmp_path / "old")
    assert_commands_read_every_row(
        Location.parse(tmp_path / "old"), Location.parse(tmp_path), reference
    )
    (tmp_path / "old").rename(tmp_path / "new")
    assert scanner.scan(tmp_path / "new", tmp_path / "run").scanned_rows == 0


def test_commands_read_every_layout_on_s3(data, s3, s3_server, reference):
    assert_commands_read_every_row(s3_server.upload(data, s3 / "data"), s3, reference)
    save_query((s3 / "run").url, "FROM scores", "parquet", (s3 / "scores.parquet").url)
    assert len((s3 / "scores.parquet").read_table()) == len(ALL_ROWS)
    pattern = f"{s3}/data/{{zip,tar_with_member}}/*.{{zip,gz}}"
    expected_samples = get_expected_samples(ROWS["zip"] + ROWS["tar_with_member"])
    assert normalize_samples(read_samples(pattern)) == expected_samples
    sql = "SELECT image_name, trim(comment) AS caption FROM 'res*.csv'"
    samples = read_samples(f"{s3}/data/flickr30k", metadata_sql=sql)
    assert normalize_samples(samples) == get_expected_samples(ROWS["flickr30k"])


@pytest.mark.slow
def test_shared_layouts_are_read_or_refused_with_a_remedy(tmp_path, shared_data):
    script = shared_data.parent / "make_real_layouts.py"
    subprocess.run(
        [sys.executable, script, shared_data / "coco/part-0.parquet", tmp_path], check=True
    )
    refused_names = set()
    for name, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        try:
            dataset, rows = read_dataset([tmp_path / path for path in expected["arguments"]])
            refusal = dataset.describe_refusal()
        except scanner.RefusedError as error:
            refusal = str(error)
        if refusal:
            assert "--metadata-sql" in refusal or "--image-column" in refusal, name
            refused_names.add(name)
        else:
            assert sum(isinstance(row.image, bytes) for row in rows) == expected["row_count"], name
            assert expected["captions"] in (
                None,
                sorted(filter(None, (row.caption for row in rows))),
            )
    assert refused_names == {
        *("fiftyone_samples_json", "headerless_url_tsv", "kohya_metadata_json"),
        *("spark_image_schema", "tar_numbered_images"),
    }
