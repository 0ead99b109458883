"""Real processes are killed, and the scores must equal those of an uninterrupted run."""

import signal
from contextlib import suppress

import psutil
import pytest

import scanner
from benchmarks.monitoring import wait_until
from tests.support import (
    has_exited,
    query_rows,
    read_scores,
    run_cli,
    snapshot_files,
    start_cli,
    wait_for_exit,
    write_shards,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    markers = dict.fromkeys(range(250, 300), b"<gate>")
    return write_shards(tmp_path_factory.mktemp("data"), [300, 300, 300], {"c": markers})


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory, data, tiny_model):
    run = tmp_path_factory.mktemp("baseline")
    scanner.scan(data, run, model=tiny_model, sample_rows=300)
    return run


@pytest.fixture
def scan_arguments(tmp_path, data, baseline_run):
    return ["scan", data, "--out", tmp_path, "--reference", baseline_run / "reference"]


def kill_driver(driver, hooks):
    descendants = psutil.Process(driver.pid).children(recursive=True)
    workers = hooks.wait_for_blocked_workers()
    driver.kill()
    wait_until(lambda: all(map(has_exited, workers)))  # no worker may outlive the driver
    for process in descendants:  # Ray's idle agents take a minute to exit by themselves
        with suppress(psutil.NoSuchProcess):
            process.kill()
    driver.communicate()


def test_scan_resumes_after_the_driver_is_killed_during_the_fit(
    tmp_path, data, baseline_run, tiny_model, hooks
):
    hooks.close_gate()
    driver = start_cli("scan", data, "--out", tmp_path, "--model", tiny_model, "--sample-rows", 300)
    hooks.wait_for_blocked_workers()
    finished_parts = wait_until(lambda: snapshot_files(tmp_path, "sample/*.parquet"))
    kill_driver(driver, hooks)
    hooks.reset()
    assert query_rows(tmp_path, "SELECT DISTINCT status FROM shards") == [("unfinished",)]

    run_cli("scan", data, "--out", tmp_path)

    assert read_scores(tmp_path) == read_scores(baseline_run)
    assert len(hooks.get_decoder_pids()) <= 900 + 300 - len(finished_parts)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_scan_resumes_after_the_driver_is_killed_during_scoring(
    tmp_path, scan_arguments, baseline_run, hooks, worker_count
):
    hooks.close_gate()
    driver = start_cli(*scan_arguments, "--workers", worker_count)
    hooks.wait_for_blocked_workers()
    wait_until(lambda: snapshot_files(tmp_path, "scores/*.parquet"))

    _, stderr = run_cli(*scan_arguments, expected_exit_code=2)
    assert f"still writing to {tmp_path} (process {driver.pid}" in stderr
    kill_driver(driver, hooks)
    hooks.reset()
    finished_parts = snapshot_files(tmp_path, "scores/*.parquet")
    _, stderr = run_cli("query", tmp_path, "FROM scores")
    assert "unfinished" in stderr

    run_cli(*scan_arguments)

    assert read_scores(tmp_path) == read_scores(baseline_run)
    assert finished_parts.items() <= snapshot_files(tmp_path).items()


def test_killed_ray_actor_is_replaced(tmp_path, scan_arguments, baseline_run, hooks):
    hooks.close_gate()
    driver = start_cli(*scan_arguments, "--workers", 2)
    actor = hooks.wait_for_blocked_workers()[0]
    assert actor.cmdline()[0].startswith("ray::")
    actor.kill()
    hooks.open_gate()

    _, stderr = wait_for_exit(driver)

    assert "Replacing a worker" in stderr
    assert read_scores(tmp_path) == read_scores(baseline_run)
    assert driver.pid not in hooks.get_decoder_pids()


def test_sigterm_releases_lease_and_exits_130(tmp_path, scan_arguments, hooks):
    hooks.close_gate()
    driver = start_cli(*scan_arguments)
    (worker,) = hooks.wait_for_blocked_workers()
    driver.send_signal(signal.SIGTERM)
    _, stderr = wait_for_exit(driver, expected_exit_code=130)
    assert "interrupted" in stderr
    assert has_exited(worker)
    assert not (tmp_path / "leases").exists()


def test_unwritable_output_exits_4_and_keeps_finished_parts(
    tmp_path, data, scan_arguments, baseline_run, hooks
):
    hooks.close_gate()
    driver = start_cli(*scan_arguments)
    scores_directory = tmp_path / "scores"
    (worker,) = hooks.wait_for_blocked_workers()
    worker.suspend()  # otherwise it could recreate the directory between the next two lines
    backup_directory = scores_directory.rename(tmp_path / "backup")
    scores_directory.touch()
    worker.resume()
    hooks.open_gate()
    _, stderr = wait_for_exit(driver, expected_exit_code=4)
    assert f"Cannot write {scores_directory}" in stderr

    scores_directory.unlink()
    backup_directory.rename(scores_directory)
    assert scanner.scan(data, tmp_path).scanned_rows < 900
    assert read_scores(tmp_path) == read_scores(baseline_run)


def test_row_that_kills_its_worker_gets_the_status_crashed(tmp_path, reference, hooks):
    data = write_shards(tmp_path / "data", [4], {"a": {2: b"<poison>"}})
    stdout, _ = run_cli("scan", data, "--out", tmp_path / "run", "--reference", reference)
    assert "3 ok, 1 crashed" in stdout
    sql = "SELECT id, status, image_norm > 0, caption_norm > 0 FROM scores ORDER BY row"
    assert query_rows(tmp_path / "run", sql) == [
        ("id0", "ok", True, True),
        ("id1", "ok", True, True),
        ("id2", "crashed", None, True),
        ("id3", "ok", True, True),
    ]
    assert scanner.scan(data, tmp_path / "run").scanned_rows == 0


def test_corrupt_model_exits_2_with_the_load_error(tmp_path, data, tiny_model):
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    (model_directory / "open_clip_config.json").symlink_to(tiny_model / "open_clip_config.json")
    (model_directory / "open_clip_model.safetensors").write_bytes(b"a truncated download")
    _, stderr = run_cli(
        "scan", data, "--out", tmp_path / "run", "--model", model_directory, expected_exit_code=2
    )
    assert "No worker could start: Cannot load the model" in stderr


def test_shard_replaced_during_a_scan_is_reported_and_rescanned(tmp_path, reference, hooks):
    data = write_shards(tmp_path / "data", [300, 20], {"a": {0: b"<gate>"}})
    hooks.close_gate()
    driver = start_cli("scan", data, "--out", tmp_path / "run", "--reference", reference)
    hooks.wait_for_blocked_workers()
    write_shards(tmp_path / "other", [1, 7]).joinpath("b.parquet").replace(data / "b.parquet")
    hooks.open_gate()
    stdout, _ = wait_for_exit(driver, expected_exit_code=3)
    assert "b.parquet: the file changed during the scan" in stdout
    summary = scanner.scan(data, tmp_path / "run")
    assert (summary.scanned_rows, summary.statuses) == (7, {"ok": 307})
