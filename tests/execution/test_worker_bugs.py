"""A bug in a worker ends a real scan at once, with the worker's traceback and exit code 70."""

import pytest

from tests.execution.injection import (
    LOADER_PROCESS,
    WORKER_START,
    WORKER_TASK,
    get_raising_pids,
    inject_exception,
)
from tests.support import run_cli, snapshot_files, write_shards

pytestmark = pytest.mark.slow

SECRET = "wJalrXUtnFEMI-test-secret"


@pytest.mark.parametrize("worker_count", [1, 2], ids=["subprocess", "ray"])
@pytest.mark.parametrize(
    ("target", "calling_file"),
    [
        pytest.param(WORKER_START, "initializer.py", id="start"),
        pytest.param(WORKER_TASK, "score.py", id="task"),
        pytest.param(LOADER_PROCESS, "process_pool.py", id="loader_process"),
    ],
)
def test_key_error_exits_70_with_the_redacted_traceback_and_no_retry(
    tmp_path, reference, hooks, monkeypatch, target, calling_file, worker_count
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    data, run = write_shards(tmp_path / "data", [4]), tmp_path / "run"
    inject_exception(hooks, target, KeyError, f"width {SECRET}")

    options = ["--reference", reference, "--workers", worker_count]
    stdout, stderr = run_cli("scan", data, "--out", run, *options, expected_exit_code=70)

    assert "KeyError: 'width ***'" in stderr
    assert calling_file in stderr
    assert "in raise_injected_exception" in stderr
    assert SECRET not in stdout + stderr
    # All rows fit in one task, whereas every worker starts.
    assert 1 <= len(get_raising_pids(hooks)) <= (worker_count if target == WORKER_START else 1)
    assert snapshot_files(run, "scores/*") == {}
    assert not (run / "leases").exists()
