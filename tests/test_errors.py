"""The exception types."""

import pickle

import pytest

from scanner.errors import WorkerError, describe_error


def test_worker_error_carries_redacted_traceback_across_processes(monkeypatch):
    secret = "hunter2hunter2"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(KeyError) as error_info:
        raise KeyError(secret)
    error = pickle.loads(pickle.dumps(WorkerError.from_exception(error_info.value)))
    assert error.exit_code == 70
    assert describe_error(error) == "KeyError: '***'"
    assert f'File "{__file__}"' in str(error)
    assert secret not in f"{error} {error.traceback_text}"
