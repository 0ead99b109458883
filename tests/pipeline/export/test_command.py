"""Exports of one run that has a shard in every layout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal

import duckdb
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.layouts import LAYOUTS, build_tar, write_files
from benchmarks.monitoring import wait_until
from scanner.cli import main
from scanner.errors import RefusedError, WorkerError
from scanner.pipeline.export.command import export
from scanner.pipeline.export.stage import ExportStage
from scanner.runs.loading import open_run
from scanner.storage.lease import Lease
from scanner.storage.location import Location
from tests.edited_runs import copy_run_with_state
from tests.execution.fakes import InProcessHandle
from tests.layouts import read_samples
from tests.support import (
    REPOSITORY_ROOT,
    has_exited,
    make_rows,
    query_rows,
    snapshot_files,
    start_cli,
    wait_for_exit,
)

METADATA_NAME = "_shardscan-export.json"
TYPED_SHARD = "typed/year=2024/site=a%20b/a.parquet"
TYPED_SHARD_CONDITION = f"shard = '{TYPED_SHARD}'"


def build_typed_table():
    """Return 30 rows with many Arrow types, and Hugging Face's schema metadata."""
    rows, indices = make_rows(range(900, 930)), range(30)
    images = [
        {"path": f"{index}.jpg", "bytes": image_bytes}
        for index, image_bytes in enumerate(rows["image"].to_pylist())
    ]
    timestamps = [datetime(2024, 1, 1 + index) for index in indices]
    columns = {
        "picture": [*images[:-1], None],
        "caption": rows["caption"].cast(pa.large_string()),
        "timestamp": pa.array(timestamps, pa.timestamp("ms", "UTC")),
        "price": pa.array([Decimal(index) / 4 for index in indices], pa.decimal128(6, 2)),
        "kind": pa.array(["x", "y", "z"] * 10).dictionary_encode(),
        "boxes": [[{"x": index, "tags": ["t"] * (index % 3)}] for index in indices],
        "a.b": pa.array(indices, pa.uint8()),
    }
    return pa.table(columns, metadata={"huggingface": '{"info": {}}'})


def build_files_with_unscanned_content():
    """Return a tar file, a directory and a CSV file with content that a scan does not read."""
    images = make_rows(range(800, 804))["image"].to_pylist()
    members = [
        ("x.jpg", images[0]),
        ("x.json", '{"caption": "one", "size": {"w": 3}}'),
        ("x.npy", b"\x93N"),
        ("y.png", images[1]),
        ("y.json", b"\xff"),
        ("y.cls", "7\n"),
        ("y.cls", "8\n"),
    ]
    return {
        "extra_tar/a.tar": build_tar(members),
        "extra_directory/p.jpg": images[2],
        "extra_directory/p.txt": "\ufeffa caption\r\n",
        "extra_directory/p.xml": "<box/>",
        "extra_csv/metadata.csv": (
            ",file_name,caption,n,n\n0,q.jpg,a dog,007,1.50\n1,missing.jpg,a,2,3\n"
        ),
        "extra_csv/q.jpg": images[3],
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "data"
    for index, (name, build_files) in enumerate(LAYOUTS.items()):
        rows = make_rows(range(10 * index, 10 * index + 8)).to_pylist()
        write_files(directory / name, build_files(rows))
    files = build_files_with_unscanned_content() | {TYPED_SHARD: build_typed_table()}
    return write_files(directory, files)


@pytest.fixture(scope="module")
def run(data, reference):
    """Its scope makes it precede `_run_workers_in_process`, so the scan has a real worker."""
    scanner.scan(data, run_directory := data.with_name("run"), reference=reference, device="cpu")
    return run_directory


@pytest.fixture(autouse=True)
def _run_workers_in_process(monkeypatch):
    monkeypatch.setattr("scanner.execution.executor.SubprocessHandle", InProcessHandle)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_exported_table(directory):
    return ds.dataset(directory).to_table()


def read_exported_captions(directory):
    return [(row_id, caption) for row_id, _, caption in read_samples(directory)]


def query_captions(run, where):
    return query_rows(run, f"SELECT id, caption FROM audit WHERE {where} ORDER BY shard, row")


@contextmanager
def prepare_modification(path, transform, *, preserve_mtime=False):
    """Yield a function that rewrites `path` with `transform`, and restore the file on exit."""
    original_content, stat = path.read_bytes(), path.stat()
    original_times = (stat.st_atime_ns, stat.st_mtime_ns)

    def modify_file():
        path.write_bytes(transform(original_content))
        if preserve_mtime:
            os.utime(path, ns=original_times)

    try:
        yield modify_file
    finally:
        path.write_bytes(original_content)
        os.utime(path, ns=original_times)


def install_task_hook(monkeypatch, hook):
    """Call `hook(task)` before each export task."""
    copy_rows = ExportStage._write_parquet

    def call_hook_and_copy_rows(stage, task):
        hook(task)
        copy_rows(stage, task)

    monkeypatch.setattr(ExportStage, "_write_parquet", call_hook_and_copy_rows)


def run_interrupted_export(run, output_directory, monkeypatch):
    """Export the shard `paths` but not the shard `plain`, and return the condition."""
    where = "shard LIKE 'p%'"

    def raise_interrupt(task):
        if task.layout.shard.name.startswith("plain"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        install_task_hook(patch, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            export(run, output_directory, where=where)
    return where


def test_exported_rows_match_the_source_in_every_layout(data, run, output_directory):
    where = "row % 3 <> 1 AND status = 'ok'"
    summary = export(run, output_directory, where=where)
    mask = query_rows(run, f"SELECT {where} FROM audit ORDER BY shard, row")
    expected_rows = [
        row for row, (is_selected,) in zip(read_samples(data), mask, strict=True) if is_selected
    ]
    scanned_layouts = {
        shard.split("/")[0] for (shard,) in query_rows(run, "SELECT shard FROM audit")
    }
    assert set(LAYOUTS) < scanned_layouts
    assert read_samples(output_directory) == expected_rows
    assert (summary.rows, summary.unreadable_shards) == (len(expected_rows), {})
    other_names = {path.name for path in output_directory.iterdir() if path.suffix != ".parquet"}
    assert other_names == {METADATA_NAME, "_SUCCESS", ".huggingface.yaml"}
    schemas = map(pq.read_schema, output_directory.glob("*.parquet"))
    assert len({tuple(schema.names) for schema in schemas}) == 1


def test_scan_of_default_export_flags_no_row(
    run, output_directory, reference, tmp_path, monkeypatch
):
    export(run, output_directory)
    monkeypatch.undo()
    summary = scanner.scan(output_directory, tmp_path / "rescan", reference=reference, device="cpu")
    assert query_captions(run, "flagged")
    assert query_captions(tmp_path / "rescan", "true") == query_captions(run, "NOT flagged")
    assert summary.reasons == {}


def test_small_tasks_run_concurrently_and_large_tasks_alone(run, tmp_path, monkeypatch):
    where = "shard LIKE 'json%'"
    with monkeypatch.context() as patch:
        barrier = threading.Barrier(3, timeout=60)
        install_task_hook(patch, lambda _: barrier.wait())
        assert export(run, tmp_path / "small", where=where).files == 3

    batch_sizes, run_task = [], ExportStage.run_task

    def record_batch_size(stage, batch, context):
        batch_sizes.append(len(batch.tasks))
        run_task(stage, batch, context)

    monkeypatch.setattr("scanner.pipeline.export.tasks.MAX_SMALL_TASK_BYTES", 0)
    monkeypatch.setattr(ExportStage, "run_task", record_batch_size)
    export(run, tmp_path / "large", where=where)
    assert batch_sizes == [1, 1, 1]
    assert read_exported_captions(tmp_path / "small") == query_captions(run, where)
    assert read_exported_captions(tmp_path / "large") == query_captions(run, where)


def test_false_alarm_rate_overrides_the_rate_of_the_run(run, output_directory):
    sql = "SELECT count(*) AS row_count FROM audit WHERE NOT flagged"
    (expected_count,) = scanner.query(run, sql, false_alarm_rate=0.5)["row_count"].to_pylist()
    assert export(run, output_directory, false_alarm_rate=0.5).rows == expected_count
    assert expected_count < query_rows(run, sql)[0][0]


@pytest.mark.parametrize("has_large_pages", [False, True])
def test_parquet_types_metadata_and_partitions_are_preserved(
    data, run, output_directory, monkeypatch, has_large_pages
):
    if has_large_pages:
        monkeypatch.setattr("scanner.data.formats.parquet_pages.LARGE_PAGE_BYTES", 100)
    monkeypatch.setattr("scanner.pipeline.export.schemas.TARGET_TASK_BYTES", 1)
    assert export(run, output_directory, where=f"{TYPED_SHARD_CONDITION} AND row <> 3").files == 6
    source = pq.ParquetFile(data / TYPED_SHARD).read()
    expected = pa.concat_tables([source[:3], source[4:]])
    actual = read_exported_table(output_directory)
    assert actual.select(expected.column_names).schema.equals(expected.schema)
    assert actual.select(expected.column_names).to_pylist() == expected.to_pylist()
    assert actual.schema.metadata == {b"huggingface": b'{"info": {}}'}
    sql = f"SELECT year, site, count(*) FROM '{output_directory}/**/*.parquet' GROUP BY ALL"
    assert duckdb.sql(sql).fetchall() == [("2024", "a b", 29)]


def test_every_member_file_and_csv_cell_is_exported(run, output_directory):
    export(run, output_directory, where="shard LIKE 'extra%'")
    rows = read_exported_table(output_directory).to_pylist()
    csv_row, missing_image_row, directory_row, first_tar_row, second_tar_row = rows

    def list_files(row):
        return [(file["name"], file["bytes"]) for file in row["files"]]

    assert list_files(directory_row) == [
        ("extra_directory/p.txt", "\ufeffa caption\r\n".encode()),
        ("extra_directory/p.xml", b"<box/>"),
    ]
    assert json.loads(first_tar_row["json"])["size"] == {"w": 3}
    assert list_files(first_tar_row) == [("x.npy", b"\x93N")]
    assert (second_tar_row["file_name"], second_tar_row["label"]) == ("y.png", "7")
    assert list_files(second_tar_row) == [("y.json", b"\xff"), ("y.cls", b"7\n"), ("y.cls", b"8\n")]
    assert [csv_row[name] for name in ("column0", "n", "n_2")] == ["0", "007", "1.50"]
    assert (missing_image_row["file_name"], missing_image_row["image"]) == ("missing.jpg", None)


def test_empty_export_is_readable(run, output_directory):
    assert export(run, output_directory, where="false; ").rows == 0
    table = read_exported_table(output_directory)
    assert len(table) == 0
    assert "caption" in table.column_names


def test_rerun_is_idempotent_and_a_different_export_is_refused(run, output_directory, tmp_path):
    where = TYPED_SHARD_CONDITION
    export(run, output_directory, where=where)
    original_files = snapshot_files(output_directory, "*.parquet")
    assert export(run, output_directory, where=where).copied_rows == 0
    with pytest.raises(RefusedError, match="holds an export with --where shard ="):
        export(run, output_directory)
    with pytest.raises(RefusedError, match=r"with --false-alarm-rate 0\.02"):
        export(run, output_directory, where=where, false_alarm_rate=0.1)
    with pytest.raises(RefusedError, match=r"with --duplicate-threshold 0\.8"):
        export(run, output_directory, where=where, duplicate_threshold=0.9)
    with pytest.raises(RefusedError, match="an earlier scan"):
        export(copy_run_with_state(run, tmp_path, searched=None), output_directory, where=where)
    assert snapshot_files(output_directory, "*.parquet") == original_files
    next(iter(original_files)).unlink()
    assert export(run, output_directory, where=where).rows == 30
    assert len(read_exported_table(output_directory)) == 30


def test_interrupted_export_resumes_from_format_1_files(run, output_directory, monkeypatch):
    where = run_interrupted_export(run, output_directory, monkeypatch)
    work_directory = output_directory / ".export"
    (completed_index, *completed_task), (_, *pending_task) = json.loads(
        (work_directory / "plan").read_text()
    )
    assert (completed_task, pending_task) == (["paths/tables/a.parquet", 8], ["plain/a.parquet", 8])
    part = output_directory / f"part-{completed_index:07}-00000.parquet"
    result = json.loads((work_directory / f"receipt-{completed_index}").read_text())
    assert result == [{part.name: part.stat().st_size}, 8, None, None]
    completed_files = snapshot_files(output_directory, part.name)

    assert export(run, output_directory, where=where).copied_rows == 8
    assert snapshot_files(output_directory, part.name) == completed_files
    assert read_exported_captions(output_directory) == query_captions(run, where)


def test_unfinished_export_of_an_earlier_scan_is_replaced(
    run, output_directory, tmp_path, monkeypatch
):
    where = run_interrupted_export(
        copy_run_with_state(run, tmp_path), output_directory, monkeypatch
    )
    stale_part = output_directory / "part-0000099-00000.parquet"
    shutil.copy(next(output_directory.glob("*.parquet")), stale_part)
    rescanned_run = copy_run_with_state(run, tmp_path, searched=None)
    assert export(rescanned_run, output_directory, where=where).copied_rows == 16
    assert read_exported_captions(output_directory) == query_captions(run, where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "empty"),
        ("flaged", "flaged"),
        ("id::INT > 0", "Could not convert"),
        ("true UNION ALL FROM audit", "more than once"),
    ],
)
def test_invalid_condition_is_refused_without_output(run, output_directory, where, message):
    with pytest.raises(RefusedError, match=message):
        export(run, output_directory, where=where)
    assert not output_directory.exists()


def test_unfinished_run_is_refused(run, output_directory, tmp_path):
    with pytest.raises(RefusedError, match="unfinished"):
        export(copy_run_with_state(run, tmp_path, statuses=None), output_directory)


def test_output_directory_with_unrelated_files_is_refused(run, output_directory):
    with pytest.raises(RefusedError, match="holds other files"):
        export(run, write_files(output_directory, {"a.parquet": "unrelated"}))


def test_leased_output_directory_is_refused(run, output_directory):
    with (
        Lease(Location.parse(output_directory / ".export")),
        pytest.raises(RefusedError, match="still writing"),
    ):
        export(run, output_directory)


def test_output_that_overlaps_the_input_or_the_run_is_refused(data, run, tmp_path):
    (tmp_path / "link-to-data").symlink_to(data)
    (tmp_path / "link-to-run").symlink_to(run)
    (tmp_path / "link-target").mkdir()
    (data / "link").symlink_to(tmp_path / "link-target")
    linked_directories = [
        tmp_path / name / "new" for name in ("link-to-data", "link-to-run", "link-target")
    ]
    try:
        original_files = snapshot_files(data.parent)
        for directory in (data, data / "new", data.parent, run / "new", *linked_directories):
            with pytest.raises(RefusedError, match="overlaps"):
                export(run, directory)
        assert snapshot_files(data.parent) == original_files
    finally:
        (data / "link").unlink()


def flip_jpeg_bit(content):
    """Change one bit of the first JPEG's scan data, and not the size."""
    offset = content.index(b"\xff\xda") + 40
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


@pytest.mark.parametrize("name", ["plain/a.parquet", "folder/id81.txt", "csv/a b/id110.jpg"])
def test_source_change_since_the_scan_is_refused(data, run, output_directory, name):
    with prepare_modification(data / name, lambda content: content) as modify_file:
        modify_file()
        with pytest.raises(RefusedError, match=f"{name.split('/')[0]}.* has changed"):
            export(run, output_directory)
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("name", "transform", "preserve_mtime", "message"),
    [
        ("csv/a b/id110.jpg", flip_jpeg_bit, True, "the image of row 0 differs"),
        ("webdataset/00000.tar", lambda content: content + bytes(512), True, "replaced during"),
        ("folder/id81.txt", bytes.upper, False, "folder has changed"),
    ],
)
def test_source_change_during_the_export_is_refused(
    data, run, output_directory, monkeypatch, name, transform, preserve_mtime, message
):
    where = f"shard LIKE '{name.split('/')[0]}%'"
    with (
        prepare_modification(data / name, transform, preserve_mtime=preserve_mtime) as modify_file,
        monkeypatch.context() as patch,
    ):
        install_task_hook(patch, lambda _: modify_file())
        with pytest.raises(RefusedError, match=message):
            export(run, output_directory, where=where)
    assert not json.loads((output_directory / METADATA_NAME).read_text())["finished"]
    export(run, output_directory, where=where)
    assert read_exported_captions(output_directory) == query_captions(run, where)


def test_unreadable_rows_are_reported_and_retried(data, run, output_directory, capsys):
    unscanned_column = pq.read_metadata(data / TYPED_SHARD).row_group(1).column(3)
    offset = unscanned_column.dictionary_page_offset

    def corrupt_page(content):
        return content[:offset] + bytes(9) + content[offset + 9 :]

    where, success_file = TYPED_SHARD_CONDITION, output_directory / "_SUCCESS"
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with prepare_modification(data / TYPED_SHARD, corrupt_page, preserve_mtime=True) as modify_file:
        modify_file()
        exit_code = main(["export", str(run), "--out", str(output_directory), "--where", where])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert exit_code == 3
    assert f"{TYPED_SHARD}: 5 rows omitted, first row 5" in capsys.readouterr().out
    assert (len(read_exported_table(output_directory)), success_file.exists()) == (25, False)
    assert export(run, output_directory, where=where).unreadable_shards == {}
    assert (len(read_exported_table(output_directory)), success_file.exists()) == (30, True)


def test_bug_in_a_task_is_raised_instead_of_reported_as_a_read_error(
    run, output_directory, monkeypatch
):
    def raise_key_error(*_):
        raise KeyError("injected")

    monkeypatch.setattr("scanner.pipeline.export.reader._build_batch", raise_key_error)
    with pytest.raises(WorkerError, match="injected"):
        export(run, output_directory, where=TYPED_SHARD_CONDITION)
    assert not (output_directory / "_SUCCESS").exists()


def test_shard_that_the_scan_could_not_read_is_reported(run, output_directory, tmp_path):
    run_copy = open_run(copy_run_with_state(run, tmp_path))
    manifest = run_copy.read_manifest()
    unreadable_entry = {"shard": "z", "status": "truncated", "scored_rows": 0, "files": []}
    (run_copy.manifests_directory / run_copy.state.progress.manifest_name).write_table(
        pa.Table.from_pylist([*manifest.to_pylist(), unreadable_entry], manifest.schema)
    )
    summary = export(run_copy.directory.url, output_directory, where=TYPED_SHARD_CONDITION)
    assert summary.unreadable_shards == {"z": "truncated"}


# Blocks each task with an index above 5 after its first output file, and records whether the
# worker has imported torch or Ray.
BLOCKING_SITECUSTOMIZE = """
import os, sys, time
from scanner.storage.location import Location
write_bytes = Location.write_bytes
def write_and_block(file, content):
    write_bytes(file, content)
    if file.name.startswith("part-") and int(file.name[5:12]) > 5:
        with open(os.path.join(os.path.dirname(__file__), "imported"), "a") as log:
            log.write(" ".join({"torch", "ray"} & {*sys.modules}))
        time.sleep(100)
Location.write_bytes = write_and_block
"""
SMALL_BATCH_SITECUSTOMIZE = (
    "from scanner.pipeline.export import tasks; tasks.MAX_TASKS_PER_BATCH = 2"
)


@pytest.mark.slow
def test_killed_export_resumes_on_ray_with_the_same_selection(run, output_directory, tmp_path):
    where = f"random() < 0.9 AND NOT {TYPED_SHARD_CONDITION}"
    arguments = [run, "--out", output_directory, "--where", where]
    hook_directory = write_files(tmp_path / "hook", {"sitecustomize.py": BLOCKING_SITECUSTOMIZE})
    environment = os.environ | {"PYTHONPATH": f"{hook_directory}{os.pathsep}{REPOSITORY_ROOT}"}
    work_directory, import_log = output_directory / ".export", hook_directory / "imported"

    def read_plan():
        return json.loads((work_directory / "plan").read_text())

    def have_unblocked_tasks_finished():
        task_indices = [task_index for task_index, *_ in read_plan() if task_index <= 5]
        return all((work_directory / f"receipt-{index}").exists() for index in task_indices)

    with start_cli("export", *arguments, env=environment) as process:
        try:
            wait_until(lambda: import_log.exists() or process.poll() is not None)
            wait_until(have_unblocked_tasks_finished)
            (worker,) = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: has_exited(worker))
    assert import_log.read_text() == ""
    assert not (output_directory / "_SUCCESS").exists()
    planned_row_count = sum(row_count for *_, row_count in read_plan())
    completed_files = snapshot_files(output_directory, "part-000000[0-5]*")
    assert completed_files

    write_files(hook_directory, {"sitecustomize.py": SMALL_BATCH_SITECUSTOMIZE})
    command = [sys.executable, REPOSITORY_ROOT / "jobs/export.py", *arguments, "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    _, stderr = wait_for_exit(subprocess.Popen(command, env=environment, **pipes))
    assert "2 CPU workers on Ray" in stderr
    assert snapshot_files(output_directory, "part-000000[0-5]*") == completed_files
    rows = read_exported_captions(output_directory)
    assert len(rows) == planned_row_count
    assert rows == [row for row in query_captions(run, "true") if row in rows]


@pytest.mark.slow
def test_export_to_s3(run, s3):
    where = "shard LIKE 'json%'"
    assert export(run, s3.url, where=where).rows == 24
    assert read_exported_captions(s3.url) == query_captions(run, where)
    other_names = [name for name in s3.list_files(recursive=True) if "part-" not in name]
    assert other_names == [".huggingface.yaml", "_SUCCESS", METADATA_NAME]
    assert export(run, s3.url, where=where).copied_rows == 0
