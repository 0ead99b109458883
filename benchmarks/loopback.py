"""A real Ray cluster for tests and benchmarks, restricted to the loopback interface."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

HOST = "127.0.0.1"


def restrict_to_loopback(home_directory: Path) -> None:
    """Isolate Ray and boto from cloud metadata addresses, the network and the user's accounts.

    Call it before Ray is imported.

    Args:
        home_directory: An empty directory, which becomes HOME.
    """
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(cache_directory / "huggingface"))
    os.environ.setdefault("TRITON_HOME", str(Path.home()))  # preserves the compiled kernel cache
    (home_directory / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    os.environ.pop("RAY_ADDRESS", None)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    fsspec.config.conf.clear()
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy=f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}",
        HOME=str(home_directory),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


@contextmanager
def start_ray_cluster(nodes: list[dict[str, int]]) -> Iterator[Any]:
    """Run a cluster for the duration of the block.

    Args:
        nodes: The resources of each worker node. The head node accepts jobs and has no CPUs.

    Yields:
        The `ray.cluster_utils.Cluster`.
    """
    from ray.cluster_utils import Cluster

    with reserve_port() as dashboard_socket, reserve_port() as agent_socket:
        head_options = {
            "num_cpus": 0,
            "dashboard_port": dashboard_socket.getsockname()[1],
            "dashboard_agent_listen_port": agent_socket.getsockname()[1],
            "include_dashboard": True,
        }
        cluster: Any = Cluster(initialize_head=True, head_node_args=head_options)
        try:
            for resources in nodes:
                cluster.add_node(**resources)
            yield cluster
        finally:
            cluster.shutdown()


def build_job_command(cluster: Any, *arguments: object) -> list[str]:
    """Return the command that submits `python *arguments` as a job to `cluster`."""
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", "."]
    address = ["--address", f"http://{cluster.webui_url}"]
    return [*submit, *address, "--", sys.executable, *map(str, arguments)]


def reserve_port(port: int = 0) -> socket.socket:
    """Bind `port`, or a free port, without listening. The socket refuses connections."""
    bound_socket = socket.socket()
    bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound_socket.bind((HOST, port))
    return bound_socket
