"""Fixtures for the storage tests."""

import re
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from benchmarks.loopback import HOST
from scanner.storage.retry import OUTAGE_TIMEOUT_VARIABLE
from tests.storage.constants import ACCESS_KEY, SECRET
from tests.storage.mock_stores import MockGcs, MockHub, MockS3


@pytest.fixture(autouse=True)
def _shorten_outage_timeout(monkeypatch, reset_storage):
    monkeypatch.setenv(OUTAGE_TIMEOUT_VARIABLE, "60")


class FaultInjectingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        status, body = server.faults.pop(0) if server.faults else (200, server.body)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if status == 200 and byte_range and server.supports_ranges:
            status, body = 206, body[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hash(server.body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server(monkeypatch):
    """An HTTP server, also set as the S3 endpoint, for the faults that SeaweedFS cannot produce.

    It sends the (status, body) responses queued in `faults`, and then `body` for every path.
    """
    with ThreadingHTTPServer((HOST, 0), FaultInjectingHandler) as server:
        server.body, server.faults, server.supports_ranges = b"0123456789", [], True
        server.url = f"http://{HOST}:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def mock_s3(monkeypatch):
    """A MockS3 that is the endpoint of every S3 client."""
    with MockS3() as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield store
        store.shutdown()


@pytest.fixture
def mock_gcs(monkeypatch):
    """A MockGcs that is the only host that gcsfs contacts.

    Its credential search and its telemetry would query a metadata server, a token string would be
    validated at Google, and an https endpoint would get gRPC requests.
    """
    with MockGcs() as store:
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.endpoint)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield store
        store.shutdown()


@pytest.fixture
def mock_hub(monkeypatch):
    """A MockHub that is the only host that hf:// URLs contact. No token is sent."""
    from huggingface_hub import constants

    with MockHub() as store:
        monkeypatch.setenv("HF_ENDPOINT", store.endpoint)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "10")  # the default
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": store.endpoint, "token": False})
        yield store
        store.shutdown()


@pytest.fixture
def store(request):
    """The mock store whose fixture the test names in an indirect parameter."""
    return request.getfixturevalue(f"mock_{request.param}")


@pytest.fixture
def run_refused_command(capsys, reset_storage, monkeypatch):
    """A function that runs the CLI in this process, expects exit code 2, and returns its output."""
    from scanner.cli import main

    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*arguments):
        reset_storage()
        start_time = time.monotonic()
        with pytest.raises(SystemExit) as exit_info:
            sys.exit(main(list(map(str, arguments))))
        assert exit_info.value.code == 2
        assert time.monotonic() - start_time < 20
        return "".join(capsys.readouterr())

    return run_command
