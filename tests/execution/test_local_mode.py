"""The private Ray that a command starts for several local workers."""

import ipaddress
import os
import socketserver
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support import mark_all_blocking, start_cli, wait_for_exit, write_shards

pytestmark = pytest.mark.slow


@pytest.fixture
def recording_proxy():
    """Yields the URL of an HTTP proxy that forwards nothing, and the requests that it received."""
    requests = []

    class RecordingHandler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_local_ray_uses_only_loopback_without_the_test_settings(
    tmp_path, reference, hooks, recording_proxy
):
    proxy_url, requests = recording_proxy
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"HOME": str(tmp_path), "no_proxy": "127.0.0.1,localhost,::1"}
    environment |= {"RAY_ADDRESS": proxy_url}  # as if it were still exported for `ray job submit`
    environment |= {"http_proxy": proxy_url, "https_proxy": proxy_url}
    data = write_shards(tmp_path / "data", [50, 50], dict.fromkeys("ab", mark_all_blocking(50)))
    hooks.close_gate()
    options = ["--out", tmp_path / "run", "--reference", reference, "--workers", 2]
    driver = start_cli("scan", data, *options, env=environment)
    workers = hooks.wait_for_blocked_workers(2)
    assert {worker.environ()["HOME"] for worker in workers} == {str(tmp_path)}

    driver_process = psutil.Process(driver.pid)
    connections = [
        (process.name(), connection)
        for process in (driver_process, *driver_process.children(recursive=True))
        for connection in process.net_connections("inet")
    ]
    hooks.open_gate()
    wait_for_exit(driver)

    assert sum(connection.status == psutil.CONN_LISTEN for _, connection in connections) >= 4
    external_addresses = [
        (process_name, address)
        for process_name, connection in connections
        for address in (connection.laddr, connection.raddr)
        if address and not is_loopback(address)
    ]
    assert external_addresses == []
    assert requests == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "run"]


def test_script_without_a_main_guard_can_scan_on_ray_twice(tmp_path, reference):
    data = write_shards(tmp_path / "data", [5])
    (tmp_path / "script.py").write_text(
        "import os, sys, scanner\n"
        "initial_environment = dict(os.environ)\n"
        "for run in ('first', 'second'):\n"
        "    print(scanner.scan(sys.argv[1], run, reference=sys.argv[2], workers=2).rows)\n"
        "assert all(os.environ[name] == value for name, value in initial_environment.items())\n"
    )
    command = [sys.executable, "script.py", data, reference]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300) == "5\n5\n"
