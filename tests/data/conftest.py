import select
import socket

import pytest


@pytest.fixture
def unused_server_address():
    """The `host:port` of a loopback listener. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        pending_connections, _, _ = select.select([listener], [], [], 0)
        assert not pending_connections
