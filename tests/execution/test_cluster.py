"""A real Ray cluster of several nodes on loopback, with simulated GPUs.

A test that changes a cluster, or depends on its job history, uses `fresh_cluster`.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.loopback import build_job_command, start_ray_cluster
from benchmarks.monitoring import wait_until
from scanner.execution.dispatcher import MAX_START_ATTEMPTS
from scanner.execution.resources import MAX_THREADS_PER_WORKER
from tests.execution.injection import WORKER_START, get_raising_pids, inject_exception
from tests.scorers.support import EXAMPLE_NAME, write_documented_example
from tests.support import (
    REPOSITORY_ROOT,
    DecodeHooks,
    has_exited,
    mark_all_blocking,
    query_rows,
    read_scores,
    run_cli,
    start_cli,
    wait_for_exit,
    write_shards,
)

pytestmark = pytest.mark.slow


@contextmanager
def start_hooked_cluster(hooks):
    """Start two nodes with one GPU each. Only their processes get the hooks' environment."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as monkeypatch:
            hooks.install(monkeypatch)
            # Ray would validate the simulated GPUs against it.
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            cluster = stack.enter_context(start_ray_cluster([{"num_cpus": 1, "num_gpus": 1}] * 2))
        yield cluster


@pytest.fixture(scope="module")
def cluster_hooks(tmp_path_factory):
    return DecodeHooks(tmp_path_factory.mktemp("signals"))


@pytest.fixture
def hooks(cluster_hooks):
    cluster_hooks.reset()
    yield cluster_hooks
    cluster_hooks.reset()


@pytest.fixture(scope="module")
def cluster(cluster_hooks):
    with start_hooked_cluster(cluster_hooks) as cluster:
        yield cluster


@pytest.fixture
def fresh_cluster(hooks):
    with start_hooked_cluster(hooks) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    markers = dict.fromkeys("bc", mark_all_blocking(200))
    return write_shards(tmp_path_factory.mktemp("data"), [200, 200, 200], markers)


@pytest.fixture(scope="module")
def baseline_scores(tmp_path_factory, data, reference):
    run = tmp_path_factory.mktemp("baseline")
    scanner.scan(data, run, reference=reference, device="cpu")
    return read_scores(run)


def submit_job(cluster, script, *arguments, working_directory=REPOSITORY_ROOT):
    command = build_job_command(cluster, script, *arguments)
    return subprocess.Popen(
        command, cwd=working_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def read_job_log(job, expected_exit_code=0):
    log, _ = job.communicate(timeout=300)
    assert job.returncode == expected_exit_code, log
    return log


def build_environment(cluster):
    return os.environ | {"RAY_ADDRESS": cluster.address}


def get_nodes_by_raylet_pid(cluster):
    return {node.all_processes["raylet"][0].process.pid: node for node in cluster.worker_nodes}


def test_fit_as_the_first_job_matches_a_local_fit(
    tmp_path, fresh_cluster, reference_data, tiny_model
):
    """Only a cluster's first job has its working directory replaced while it runs."""
    options = [reference_data, "--model", tiny_model, "--device", "cpu", "--out"]
    log = read_job_log(submit_job(fresh_cluster, "jobs/fit.py", *options, tmp_path / "job"))
    # A matrix product's last bits depend on the thread count, so equal fingerprints show that the
    # job's driver used all cores.
    thread_count = min(len(os.sched_getaffinity(0)), MAX_THREADS_PER_WORKER)
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
    run_cli("fit", *options, tmp_path / "local", env=environment)
    assert scanner.inspect(tmp_path / "local").fingerprint in log


def test_scan_survives_a_killed_node(
    tmp_path, fresh_cluster, hooks, data, reference, baseline_scores
):
    hooks.close_gate()
    options = ["--out", tmp_path, "--reference", reference]
    driver = start_cli("scan", data, *options, env=build_environment(fresh_cluster))
    killed_worker, other_worker = hooks.wait_for_blocked_workers(2)
    nodes = get_nodes_by_raylet_pid(fresh_cluster)
    assert {killed_worker.ppid(), other_worker.ppid()} == set(nodes), "one actor on each GPU"
    fresh_cluster.remove_node(nodes[killed_worker.ppid()], allow_graceful=False)
    wait_until(lambda: has_exited(killed_worker))
    hooks.open_gate()

    _, stderr = wait_for_exit(driver)

    assert "Starting 2 GPU workers" in stderr
    assert "Replacing a worker" in stderr
    assert read_scores(tmp_path) == baseline_scores


def test_scan_survives_a_node_with_a_missing_library(
    tmp_path, cluster, hooks, data, reference, baseline_scores
):
    raylet_pid = min(get_nodes_by_raylet_pid(cluster))
    message = "No module named 'open_clip'"
    inject_exception(hooks, WORKER_START, ModuleNotFoundError, message, parent_pid=raylet_pid)
    hooks.close_gate()
    options = ["--out", tmp_path, "--reference", reference]
    driver = start_cli("scan", data, *options, env=build_environment(cluster))
    wait_until(lambda: len(get_raising_pids(hooks)) >= MAX_START_ATTEMPTS)
    hooks.open_gate()

    _, stderr = wait_for_exit(driver)

    assert f"A worker could not start: ModuleNotFoundError: {message}" in stderr
    assert len(get_raising_pids(hooks)) == MAX_START_ATTEMPTS
    assert read_scores(tmp_path) == baseline_scores


def test_scan_job_uses_two_workers(tmp_path, cluster, hooks, data, reference, baseline_scores):
    hooks.close_gate()
    options = ["--reference", reference, "--workers", 2, "--device", "cpu"]
    job = submit_job(cluster, "jobs/scan.py", data, "--out", tmp_path, *options)
    workers = hooks.wait_for_blocked_workers(2)
    assert all(worker.cmdline()[0].startswith("ray::") for worker in workers)
    hooks.open_gate()

    assert "600 rows from 3 shards: 600 ok" in read_job_log(job)
    assert read_scores(tmp_path) == baseline_scores
    assert set(hooks.get_decoder_pids()) == {worker.pid for worker in workers}


def test_nightly_job_and_export_job(tmp_path, cluster, reference):
    data, run = write_shards(tmp_path / "data", [20, 0]), tmp_path / "run"
    (data / "b.parquet").write_bytes(b"")
    options = ["--reference", reference, "--device", "cpu", "--no-duplicates"]
    job = submit_job(cluster, "jobs/nightly.py", data, "--out", run, *options)
    log = read_job_log(job, expected_exit_code=1)
    summary = json.loads((run / "nightly.json").read_text())
    assert (summary["outcome"], summary["scanned_rows"]) == ("policy_failed", 20)
    assert "unreadable_shards: b.parquet" in log

    options = ["--out", tmp_path / "clean", "--where", "true"]
    job = submit_job(cluster, "jobs/export.py", summary["night"], *options)
    assert "on Ray" in read_job_log(job, expected_exit_code=1)
    assert pq.read_table(tmp_path / "clean") == pq.read_table(data / "a.parquet")


def test_custom_scorer_in_the_job_working_directory(tmp_path, cluster, reference):
    data, run = write_shards(tmp_path / "data", [20]), tmp_path / "run"
    directory = shutil.copytree(REPOSITORY_ROOT / "jobs", tmp_path / "project/jobs").parent
    write_documented_example(directory)
    options = ["--out", run, "--reference", reference, "--device", "cpu", "--no-duplicates"]
    options += ["--workers", 1, "--scorer", EXAMPLE_NAME]
    read_job_log(submit_job(cluster, "jobs/scan.py", data, *options, working_directory=directory))
    sql = "SELECT count(setting), bool_and(abs(caption_match - clip_score) < 1e-5) FROM scores"
    assert query_rows(run, sql) == [(20, True)]


def test_output_inside_the_job_working_directory_is_refused(cluster, data):
    job = submit_job(cluster, "jobs/scan.py", data, "--out", "run")
    assert "inside the job's working directory" in read_job_log(job, expected_exit_code=1)


def test_storage_that_only_the_driver_sees_is_refused(tmp_path, cluster, data, reference):
    """Each process has its own memory:// filesystem, as each node has its own disk."""
    environment = build_environment(cluster)
    options = ["--out", "memory://run", "--reference", reference]
    _, stderr = run_cli("scan", data, *options, env=environment, expected_exit_code=2)
    assert "does not see the output memory://run" in stderr

    program = f"""
import fsspec, scanner
fsspec.filesystem("memory").put({str(data / "a.parquet")!r}, "/data/a.parquet")
scanner.scan("memory://data", {str(tmp_path / "run")!r}, reference={str(reference)!r})
"""
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"does not see the input memory://data/a.parquet" in process.stderr
    assert not (tmp_path / "run").exists()
