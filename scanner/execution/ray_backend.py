"""Runs workers as Ray actors. No other module imports Ray.

`start_private_cluster` uses two private modules, `ray._private.ray_constants` and `ray._raylet`.
Check it whenever the supported Ray versions change.
"""

import logging
import os
import pickle
import secrets
import site
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from scanner.errors import RefusedError, describe_error
from scanner.execution.failures import Failure, FailureKind
from scanner.execution.resources import AUTOSCALER_CONFIG_PATH, Node, WorkerAllocation
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.worker import (
    MAX_TASKS_IN_FLIGHT,
    MethodName,
    Reply,
    WorkerServer,
    encode_request,
)
from scanner.storage.filesystem import get_worker_environment
from scanner.utils.redaction import redact_credentials

NODE_TASK_TIMEOUT_SECONDS = 300
MAX_ERROR_MESSAGE_LENGTH = 400
OBJECT_STORE_BYTES = 128 << 20  # only small messages pass through Ray
# These start an idle process for each core, which no actor would use.
PRESTART_OPTIONS = ("enable_worker_prestart", "prestart_worker_first_driver")
LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

type NodeRecord = dict[str, Any]  # an entry of `ray.nodes()`


class RayActorHandle:
    """A `WorkerHandle` for one actor. The dispatcher restarts and retries, so Ray does neither."""

    def __init__(self, allocation: WorkerAllocation) -> None:
        actor_class: Any = ray.remote(WorkerServer)
        self._actor = actor_class.options(
            num_cpus=allocation.cpus_per_worker,
            num_gpus=int(allocation.use_gpu),
            max_concurrency=MAX_TASKS_IN_FLIGHT,
            scheduling_strategy="SPREAD",
        ).remote()

    def call(self, method: MethodName, *arguments: object) -> Future[Reply]:
        """Send a request, and return the future of its reply."""
        reply_future = Future[Reply]()

        def set_reply(ray_future: Future[bytes]) -> None:
            if error := ray_future.exception():
                reply_future.set_result(Failure(FailureKind.CRASH, _describe_ray_error(error)))
            else:
                reply_future.set_result(pickle.loads(ray_future.result()))

        object_ref = self._actor.handle_request.remote(encode_request(method, arguments))
        object_ref.future().add_done_callback(set_reply)
        return reply_future

    def kill(self) -> None:
        """Kill the actor."""
        ray.kill(self._actor)


@contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Connect to the cluster at RAY_ADDRESS for the block, unless Ray is already initialized.

    Raises:
        RefusedError: The connection failed.
    """
    with ExitStack() as stack:
        # Once a job connects, another node on the driver's disk replaces the job's working
        # directory, and importing torch in a deleted directory aborts. A task on each such node
        # forces the replacement, and leaving `chdir` enters the new directory.
        with chdir("."):
            if not ray.is_initialized():
                _initialize_ray()
                stack.callback(ray.shutdown)
            hostname = socket.gethostname()
            local_nodes = [
                node for node in _list_live_nodes() if node["NodeManagerHostname"] == hostname
            ]
            if len(local_nodes) > 1 and ray.get_runtime_context().runtime_env.get("working_dir"):
                _run_on_nodes(local_nodes, lambda: None)
        yield


@contextmanager
def start_private_cluster(node: Node) -> Iterator[None]:
    """Run a single-node Ray that listens only on loopback and makes no outside request.

    Ray queries cloud metadata addresses unless it finds an autoscaler configuration in HOME, so
    its own processes get a temporary HOME that has one. Workers get the user's HOME, with its
    caches and credentials.

    Args:
        node: The resources that Ray may schedule.
    """
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    variables = {
        **get_worker_environment(),  # not in `runtime_env`, which Ray writes to its logs
        "PYTHONUSERBASE": site.getuserbase(),  # where `pip install --user` put Ray
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # keeps 127.0.0.1 as the node's address
    }
    with ExitStack() as stack:
        ray_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardscan-"))
        Path(ray_home, Path(AUTOSCALER_CONFIG_PATH).name).write_text("cluster_name: local\n")
        stack.enter_context(_override_environment(variables))
        # Ray read these at import time. The second would upload the current directory.
        for constant in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.callback(setattr, ray_constants, constant, getattr(ray_constants, constant))
            setattr(ray_constants, constant, False)
        token_loader = AuthenticationTokenLoader.instance()
        token_loader.reset_cache()
        stack.callback(token_loader.reset_cache)
        stack.callback(ray.shutdown)
        with _override_environment({"HOME": ray_home}):
            ray.init(
                address="local",
                num_cpus=node.cpu_count,
                num_gpus=node.gpu_count,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env=runtime_env,
                _system_config=dict.fromkeys(PRESTART_OPTIONS, False),
                **LOGGING_OPTIONS,
            )
        yield


def list_nodes() -> list[Node]:
    """Return the resources of each live node of the cluster."""
    return [Node.from_resources(node["Resources"]) for node in _list_live_nodes()]


def count_gpu_worker_threads() -> int:
    """Return the calling actor's fraction of its node's cores. The actor must hold a GPU.

    Ray's CPU count is used because it reflects a container's limit and `ray start --num-cpus`.
    """
    node_id = ray.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    return max(Node.from_resources(resources).cpus_per_gpu, 1)


def find_job_working_directory() -> Path | None:
    """Return the directory that Ray unpacked for this job and deletes after it, if any."""
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        return None
    candidates = (Path.cwd(), *Path.cwd().parents)
    return next((path for path in candidates if path.parent.name == "working_dir_files"), None)


def verify_storage_access(storage_probe: StorageProbe) -> None:
    """Run `storage_probe` on every live node.

    Raises:
        RefusedError: A node cannot read the input, write the output or run this package.
        WorkerError: The probe hit a bug.
    """
    for object_ref, node in _run_on_nodes(_list_live_nodes(), _run_probe, storage_probe).items():
        try:
            result: str | Failure | None = ray.get(object_ref, timeout=0.1)
        except ray.exceptions.RayError as error:
            if node["NodeID"] not in (live_node["NodeID"] for live_node in _list_live_nodes()):
                continue  # the node has just left the cluster
            result = Failure(FailureKind.CRASH, _describe_ray_error(error))
        if isinstance(result, Failure):
            result.raise_if_bug()
            raise RefusedError(
                f"Node {node['NodeManagerAddress']} cannot run shardscan: {result.message}"
            )
        if result:
            raise RefusedError(
                f"{result} DATA and --out must be on storage that every node shares, "
                "such as an s3:// URL or a network mount at the same path."
            )


def _run_probe(storage_probe: StorageProbe) -> str | Failure | None:
    try:
        return storage_probe.find_access_error()
    except Exception as error:  # a Ray task's top level: the driver handles every failure
        return Failure.from_exception(error)


def _initialize_ray() -> None:
    try:
        ray.init(**LOGGING_OPTIONS)
    except Exception as error:  # Ray and gRPC raise many types for a bad address or token
        raise RefusedError(
            f"Cannot connect to the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: "
            f"{describe_error(error)} Use `ray job submit`, or unset RAY_ADDRESS to scan on "
            "this machine."
        ) from error


def _describe_ray_error(error: BaseException) -> str:
    """Return the last line of Ray's multi-line message, which is the most specific."""
    last_line = redact_credentials(str(error)).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:MAX_ERROR_MESSAGE_LENGTH]}"


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)


def _list_live_nodes() -> list[NodeRecord]:
    return [node for node in ray.nodes() if node["Alive"]]


def _run_on_nodes(
    nodes: list[NodeRecord], function: Callable[..., object], *arguments: object
) -> dict[Any, NodeRecord]:
    """Return each task's object ref with its node, once all have finished or timed out."""
    remote_function: Any = ray.remote(function)
    nodes_by_ref = {
        remote_function.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote(*arguments): node
        for node in nodes
    }
    ray.wait(list(nodes_by_ref), num_returns=len(nodes_by_ref), timeout=NODE_TASK_TIMEOUT_SECONDS)
    return nodes_by_ref
