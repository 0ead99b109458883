"""End-to-end commands against a real S3 server."""

import json
import os
import re
import time

import duckdb
import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.loopback import HOST, reserve_port
from benchmarks.monitoring import wait_until
from scanner.checks.reference.store import Reference
from scanner.errors import OutageError, StorageError
from scanner.runs.database import open_database
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.storage.retry import OUTAGE_TIMEOUT_VARIABLE
from tests.storage.constants import ACCESS_KEY, SECRET, SPECIAL_NAME
from tests.support import query_rows, run_cli, start_cli, wait_for_exit, write_shards


def assert_no_credentials(server, directory, *outputs):
    """Assert that neither key appears in a file under `directory` or in `outputs`."""
    files = [(directory / name).read_bytes() for name in directory.list_files(recursive=True)]
    tables = [
        str(pq.read_table(pa.BufferReader(data)).to_pylist())
        for data in files
        if data.startswith(b"PAR1")
    ]
    content = b"".join(files) + "".join([*tables, *outputs]).encode()
    assert files
    assert server.access_key.encode() not in content
    assert server.secret_key.encode() not in content


@pytest.mark.usefixtures("s3")  # restarts the gateway if it is stopped
def test_server_listens_on_loopback_only(s3_server):
    def list_listening_addresses():
        return {
            connection.laddr
            for process in s3_server.processes.values()
            for connection in psutil.Process(process.pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

    wait_until(lambda: len(list_listening_addresses()) >= len(s3_server.ports))
    assert list_listening_addresses() == {(HOST, port) for port in s3_server.ports.values()}


def test_wrong_endpoint_key_or_bucket_is_refused(s3, run_refused_command, monkeypatch, tmp_path):
    data = write_shards(tmp_path / "data", [1])
    output = run_refused_command("scan", data, "--out", "s3://no-such-bucket/run")
    assert "bucket does not exist" in output
    arguments = ["scan", s3, "--out", tmp_path / "run"]
    assert f"{s3} does not exist" in run_refused_command(*arguments)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert "Check the credentials" in run_refused_command(*arguments)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no credentials were found" in run_refused_command(*arguments)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    with reserve_port() as unused_socket:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{unused_socket.getsockname()[1]}")
        assert "Check the address or endpoint" in run_refused_command(*arguments)


def test_scan_resumes_after_long_outage_and_survives_short_outage(
    s3, s3_server, reference, hooks, tmp_path
):
    """The first outage exceeds the timeout. The second, with the workers on Ray, does not."""
    local_data = write_shards(tmp_path / "data", [70, 70], {"b": {60: b"<gate>"}})
    (local_data / "a.parquet").rename(local_data / f"{SPECIAL_NAME}.parquet")
    baseline_run = tmp_path / "baseline"
    scanner.scan(local_data, baseline_run, reference=reference)
    data = s3_server.upload(local_data, s3 / f"data {SPECIAL_NAME}")
    remote_reference = s3_server.upload(reference, s3 / f"reference {SPECIAL_NAME}")
    run = s3 / f"run {SPECIAL_NAME}"
    arguments = ["scan", data, "--out", run, "--reference", remote_reference]

    hooks.close_gate()
    driver = start_cli(*arguments, env=os.environ | {OUTAGE_TIMEOUT_VARIABLE: "1"})
    hooks.wait_for_blocked_workers()
    wait_until(lambda: len((run / "shards").list_names()) > 1)  # some rows are published
    s3_server.stop()
    stop_time = time.monotonic()
    first_stdout, first_stderr = wait_for_exit(driver, expected_exit_code=4)
    assert time.monotonic() - stop_time < 30
    assert "has not recovered" in first_stderr
    assert "Run the same command again" in first_stderr

    s3_server.start()
    hooks.reset()
    hooks.close_gate()
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id={s3_server.access_key}\n"
        f"aws_secret_access_key={s3_server.secret_key}"
    )
    (tmp_path / ".config/fsspec").mkdir(parents=True)
    fsspec_settings = {"s3": {"endpoint_url": s3_server.endpoint}}
    (tmp_path / ".config/fsspec/s3.json").write_text(json.dumps(fsspec_settings))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    log_path = tmp_path / "log"
    with reserve_port() as unused_socket, log_path.open("w") as log:
        env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
        env["HOME"] = str(tmp_path)
        # A process that ignores the settings in HOME fails on this endpoint.
        env["AWS_ENDPOINT_URL"] = f"http://{HOST}:{unused_socket.getsockname()[1]}"
        driver = start_cli(*arguments, "--workers", 2, env=env, stdout=log, stderr=log)
        try:
            hooks.wait_for_blocked_workers()
            s3_server.stop()
            hooks.open_gate()
            wait_until(lambda: "is not responding" in log_path.read_text())
            s3_server.start()
            assert driver.wait(120) == 0, log_path.read_text()
        finally:
            driver.kill()
    second_output = log_path.read_text()
    assert second_output.count("is not responding") == 1
    assert 0 < int(re.search(r"Scanned (\d+) rows", second_output)[1]) < 140

    audit_sql = "FROM audit ORDER BY shard, row"
    assert query_rows(run.url, audit_sql) == query_rows(baseline_run, audit_sql)
    assert (run / "leases").list_names() == []
    assert_no_credentials(s3_server, run, first_stdout, first_stderr, second_output)
    with duckdb.connect(config={"autoinstall_known_extensions": "false"}) as connection:
        connection.register_filesystem(run.filesystem)
        connection.execute((run / "views.sql").read_bytes().decode())
        assert connection.sql("SELECT count(*) FROM audit").fetchall() == [(140,)]


def test_fit_on_s3_matches_local_fit(s3, s3_server, tiny_model, reference_data, reference):
    data = s3_server.upload(reference_data, s3 / SPECIAL_NAME)
    scanner.fit(data.url, (s3 / "reference").url, model=tiny_model, device="cpu")
    remote, local = Reference.load(s3 / "reference"), Reference.load(Location.parse(reference))
    for modality in ("image", "caption"):
        np.testing.assert_allclose(
            remote.whitenings[modality].mean, local.whitenings[modality].mean, 1e-4
        )
    assert_no_credentials(s3_server, s3 / "reference")


def test_demo_and_query_with_credentials_from_fsspec_config(s3, s3_server, monkeypatch):
    """The credentials are set only in Python, and must reach the worker process too."""
    credentials = {"key": s3_server.access_key, "secret": s3_server.secret_key}
    monkeypatch.setitem(fsspec.config.conf, "s3", credentials)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    summary = scanner.demo(s3.url)
    assert (summary.run, summary.rows, summary.statuses["ok"]) == (f"{s3}/run", 16, 14)
    assert_no_credentials(s3_server, s3)

    join_sql = f"SELECT count(*) FROM '{s3}/*.parquet' JOIN scores USING (id)"
    assert query_rows(summary.run, join_sql) == [(16,)]
    for value in (1, 2):
        scanner.query(summary.run, f"COPY (SELECT {value} AS n) TO '{s3}/out.csv'")
        assert (s3 / "out.csv").read_bytes() == f"n\n{value}\n".encode()
    with pytest.raises(StorageError, match=r"missing\.csv: No such file"):
        scanner.query(summary.run, f"FROM '{s3}/missing.csv'")

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.access_key)
    lowest_score_sql = "SELECT arg_min(id, clip_score) AS id FROM scores"
    stdout, _ = run_cli("query", summary.run, lowest_score_sql, "--format", "csv")
    assert stdout == "id\nwrong_caption\n"

    monkeypatch.setenv(OUTAGE_TIMEOUT_VARIABLE, "0")
    with pytest.raises(OutageError), open_database(Run.find(s3 / "run")) as database:  # noqa: PT012
        s3_server.stop()
        database.fetch_rows(join_sql)  # the run's own small files are already cached in memory
