"""`score`, and what later scans, the policy and the export do with its columns."""

import shutil

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.curation import write_run_with_embeddings
from scanner import RefusedError
from scanner.errors import DamagedRunError
from scanner.storage.lease import Lease
from scanner.storage.location import Location
from tests.analysis.support import normalize_rows, run_cli_in_process
from tests.edited_runs import update_run_state
from tests.pipeline.curation.support import (
    ROWS,
    interrupt_after_first_task,
    read_column,
    read_raw_embeddings,
    write_head,
)
from tests.support import query_rows, run_cli, snapshot_files, write_shard


@pytest.fixture
def head_file(tmp_path):
    write_head(path := tmp_path / "head.safetensors")
    return path


def assert_head_is_applied(run, name, tmp_path, input_size=16):
    weight = write_head(tmp_path / "expected.safetensors", input_size)
    expected = normalize_rows(read_raw_embeddings(run)[1]) @ weight[0] + 5
    np.testing.assert_allclose(read_column(run, name), expected, atol=1e-4)


def test_each_kind_of_score_needs_no_image(data, run, tmp_path, head_file, capsys):
    shutil.rmtree(data)
    weight = write_head(tmp_path / "wide.safetensors", output_count=2)
    keys, embeddings = read_raw_embeddings(run)
    values = normalize_rows(embeddings) @ weight[0]
    labels = values > np.median(values)
    lines = [f"{shard},{row},{label}" for (shard, row), label in zip(keys, labels, strict=True)]
    (tmp_path / "examples.csv").write_text("\n".join(["shard,row,label", *lines, "a.parquet,1,no"]))
    run_cli_in_process(
        *("score", run, "--prompt", "dog=a red = dog", "--aesthetic", head_file),
        *(
            "--examples",
            f"high={tmp_path}/examples.csv",
            "--head",
            f"wide={tmp_path}/wide.safetensors",
        ),
    )
    output = capsys.readouterr()
    assert "Skipping 1 image" in output.err
    assert "high: precision" in output.out

    assert_head_is_applied(run, "aesthetic_score", tmp_path)
    np.testing.assert_allclose(
        read_column(run, "wide_1"), normalize_rows(embeddings) @ weight[1] + 5, atol=1e-4
    )
    assert ((read_column(run, "high") >= 0.5) == labels).mean() > 0.75
    cosines = scanner.similar(run, text="a red = dog", limit=100)["cosine"].to_numpy()
    np.testing.assert_allclose(np.sort(read_column(run, "dog"))[::-1], cosines, atol=1e-4)
    sql = "SELECT row, dog, high FROM audit WHERE status <> 'ok'"
    assert query_rows(run, sql) == [(1, None, None)]


def test_queries_see_the_column_however_they_select_it(run, tmp_path, head_file):
    scanner.score(run, heads={"quality": head_file})
    moved_run = run.rename(tmp_path / "moved")
    expected = sorted(read_column(moved_run, "quality"))
    for sql in [
        "FROM audit",
        "SELECT unnest(scores) FROM scores",
        "SELECT COLUMNS('qual.*') FROM scores",
        "SET threads = 1; FROM scores",
    ]:
        assert sorted(scanner.query(moved_run, sql)["quality"].drop_null().to_pylist()) == expected
    with pytest.raises(RefusedError, match='"absent" not found') as error:
        scanner.query(moved_run, "SELECT absent FROM audit")
    assert "EXPLAIN" not in str(error.value)
    with duckdb.connect() as connection:
        connection.execute(f"SET VARIABLE shardscan_run = '{moved_run}'")
        connection.execute((moved_run / "views.sql").read_text())
        assert connection.sql("SELECT max(quality) FROM audit").fetchall() == [(expected[-1],)]


def test_policy_report_and_export_use_the_column(data, run, tmp_path, head_file):
    scanner.score(run, heads={"quality": head_file})
    condition = f"quality < {np.median(read_column(run, 'quality'))}"
    (policy := tmp_path / "policy.yaml").write_text(
        f"set: {{where: {{{condition}: 40%}}}}\nshard: {{where: {{{condition}: 99%}}}}"
    )
    summary = scanner.report(run, policy=policy)
    ids = {row_id for (row_id,) in query_rows(run, f"SELECT id FROM audit WHERE {condition}")}
    ((row_count,),) = query_rows(run, f"SELECT count(*) FROM audit WHERE {condition}")
    (failure,) = (failure for failure in summary.verdict.failures if "where" in failure.rule)
    assert (failure.rule, failure.figure) == (f"set.where({condition})", row_count / len(ROWS))
    distributions = Location(summary.json).read_json()["distributions"]
    assert [sum(entry["rows"]) for entry in distributions if entry["score"] == "quality"] == [69]

    scanner.export(run, tmp_path / "export", where=condition)
    assert set(pq.read_table(tmp_path / "export")["id"].to_pylist()) == ids
    scanner.score(run, heads={"quality": head_file}, normalize=False)
    with pytest.raises(RefusedError, match="an earlier scan"):
        scanner.export(run, tmp_path / "export", where=condition)

    for invalid_condition in ("qualty < 1", "quality <"):
        policy.write_text(f"set: {{where: {{{invalid_condition}: 1%}}}}")
        outcome = scanner.nightly(data, run, policy=policy)
        assert (outcome.outcome, outcome.scanned_rows) == ("refused", None)
        assert f"Invalid condition {invalid_condition!r}" in outcome.message


def test_later_nights_score_only_new_rows_and_keep_the_snapshots(data, run, tmp_path, head_file):
    scanner.score(run, heads={"quality": head_file})
    head_file.unlink()
    first_night = scanner.nightly(data, run).night
    expected_values, files = read_column(run, "quality"), snapshot_files(run, "columns/*")
    write_shard(data / "b.parquet", range(3000, 3010))
    scanner.nightly(data, run)
    assert_head_is_applied(run, "quality", tmp_path)
    assert files.items() < snapshot_files(run, "columns/*").items()

    assert scanner.score(run, remove="quality").columns == {}
    assert "quality" not in scanner.query(run, "FROM audit").column_names
    np.testing.assert_array_equal(read_column(first_night, "quality"), expected_values)
    with pytest.raises(RefusedError, match="snapshot, which never changes"):
        scanner.score(first_night, remove="quality")
    shutil.rmtree(run / "nights")
    scanner.scan(data, run)
    assert not [*run.glob("columns"), *run.glob("heads")]


def test_scan_repairs_a_column_file_and_refuses_a_name_collision(data, run, tmp_path, head_file):
    scanner.score(run, heads={"quality": head_file})
    min(run.glob("columns/*")).write_bytes(b"PAR1")
    with pytest.raises(DamagedRunError, match="rescan"):
        read_column(run, "quality")
    assert scanner.scan(data, run).scanned_rows == 0
    assert_head_is_applied(run, "quality", tmp_path)

    write_shard(
        data / "a.parquet", pq.read_table(data / "a.parquet").append_column("Quality", [range(40)])
    )
    (data / "b.parquet").unlink()
    with pytest.raises(RefusedError, match="quality cannot be both a column of --keep"):
        scanner.scan(data, run, keep="Quality")


def test_lost_head_stops_a_scan_until_it_is_defined_again(data, run, head_file):
    scanner.score(run, heads={"quality": head_file})
    shutil.rmtree(update_run_state(run, statuses=None) / "heads")
    with pytest.raises(DamagedRunError, match="define quality again"):
        scanner.scan(data, run)
    scanner.score(run, heads={"quality": head_file})
    assert scanner.scan(data, run).rows == len(ROWS)


def test_interrupted_command_changes_no_view_and_resumes(tmp_path, monkeypatch):
    write_run_with_embeddings(run := tmp_path / "run", 3, 1_000)
    write_head(head_file := tmp_path / "head.safetensors", 512)
    monkeypatch.setattr("scanner.pipeline.curation.embeddings.TASK_ROWS", 1_000)
    with monkeypatch.context() as patches:
        interrupt_after_first_task(patches, "Scoring embeddings")
        with pytest.raises(KeyboardInterrupt):
            scanner.score(run, heads={"quality": head_file})
    assert "quality" not in scanner.query(run, "FROM scores").column_names
    assert scanner.score(run, heads={"quality": head_file}).scored_rows == 2_000
    assert_head_is_applied(run, "quality", tmp_path, 512)
    assert scanner.score(run, heads={"quality": head_file}).scored_rows == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Specify --prompt"),
        ({"prompts": {"My Dog": "a dog"}}, "snake_case"),
        ({"prompts": {"clip_score": "a dog"}}, "a column of the scan"),
        ({"prompts": {"table": "a table"}}, "is reserved"),
        ({"prompts": {"cluster_id": "a dog"}}, "is reserved"),
        ({"prompts": {"dog": " "}}, "must have a text"),
        ({"prompts": {"dog": "a dog"}, "heads": {"dog": "x"}}, "Two options"),
        ({"prompts": {"dog": "a dog"}, "activation": "gelu"}, "describe the file of --head"),
        ({"heads": {"dog": "absent"}}, "is not a file"),
        ({"aesthetic": True}, "is published for"),
        ({"remove": "dog"}, "no such column"),
    ],
)
def test_invalid_request_leaves_the_run_unchanged(run, options, message):
    expected_files = snapshot_files(run)
    with pytest.raises(RefusedError, match=message):
        scanner.score(run, **options)
    assert snapshot_files(run) == expected_files


def test_unsuitable_run_is_refused(run, head_file):
    with Lease(Location.parse(run)), pytest.raises(RefusedError, match="still writing"):
        scanner.score(run, aesthetic=head_file)
    with pytest.raises(RefusedError, match="--no-embeddings"):
        scanner.score(update_run_state(run, embeddings=False), aesthetic=head_file)
    with pytest.raises(RefusedError, match="unfinished"):
        scanner.score(update_run_state(run, statuses=None), aesthetic=head_file)


def test_too_few_examples_are_refused(run, tmp_path):
    lines = [f"id{2010 + index},{'yes' if index < 4 else 'no'}" for index in range(20)]
    (tmp_path / "examples.csv").write_text("\n".join([*lines, "007,yes", "copy,no"]))
    with pytest.raises(RefusedError, match="marks 4 distinct images yes and 16 no"):
        scanner.score(run, examples={"good": tmp_path / "examples.csv"})


def test_score_on_ray_and_cluster_on_s3(run, tmp_path, head_file, s3, s3_server):
    s3_server.upload(run, s3)
    _, stderr = run_cli("score", s3, "--head", f"quality={head_file}", "--workers", 2)
    assert "2 CPU workers on Ray" in stderr
    assert_head_is_applied(s3.url, "quality", tmp_path)
    assert scanner.cluster(s3.url).rows == len(ROWS) - 1
    assert (read_column(s3.url, "nearest_similarity") == 1).sum() == 1
