"""Pools that start on a cluster with only a head node, which has no CPUs. Nodes join later."""

import os
import tarfile
from concurrent.futures import Future
from contextlib import closing
from threading import Thread

import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.loopback import start_ray_cluster
from benchmarks.monitoring import wait_until
from scanner.data.columns import ColumnOptions
from scanner.execution.executor import Executor
from scanner.execution.resources import (
    Capacity,
    Node,
    allocate_single_threaded_workers,
    allocate_workers,
)
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.pipeline.context import open_pipeline
from scanner.pipeline.stages import index
from scanner.storage.location import Location
from scanner.utils.progress import track_progress
from tests.execution.thread_count_stage import ThreadCountInitializer, ThreadCountStage
from tests.support import write_shards

HEAD = Node(0, 0)
TIMEOUT_SECONDS = 120


@pytest.mark.parametrize(
    ("nodes", "scalable_nodes", "expected_worker_count"),
    [
        ([HEAD], [], 100),
        ([HEAD], [Node(16, 1)] * 2, 32),
        ([HEAD, Node(16, 1)], [Node(16, 1)] * 2, 32),
        ([HEAD, Node(4, 0)], [], 4),
    ],
)
def test_default_pool_is_limited_to_known_cores(nodes, scalable_nodes, expected_worker_count):
    capacity = Capacity(nodes, scalable_nodes, is_cluster=True)
    assert capacity.limit_to_cores(100) == expected_worker_count
    assert capacity.limit_to_cores(0) == 1


@pytest.mark.parametrize(
    ("capacity", "expected_cpus"),
    [
        (Capacity([HEAD], is_cluster=True), 1),
        (Capacity([HEAD, Node(2, 0)], is_cluster=True), 1),
        (Capacity([Node(2, 0)]), 0),
    ],
)
def test_cpu_workers_share_cores_only_on_a_local_machine(capacity, expected_cpus):
    assert allocate_single_threaded_workers(capacity, 3).cpus_per_worker == expected_cpus
    allocation = allocate_workers(capacity, use_gpu=False, worker_count=3, row_count=10)
    assert allocation.cpus_per_worker == expected_cpus


@pytest.mark.parametrize(("worker_count", "expected_cpus"), [(1, 16), (2, 1)])
def test_gpu_reservation_fits_nodes_of_unknown_size(worker_count, expected_cpus):
    capacity = Capacity([HEAD, Node(16, 1)], is_cluster=True)
    allocation = allocate_workers(capacity, use_gpu=True, worker_count=worker_count, row_count=10)
    assert allocation.cpus_per_worker == expected_cpus


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, reference):
    directory = tmp_path_factory.mktemp("scanned")
    data = write_shards(directory / "data", [5, 5, 5])
    scanner.scan(data, directory / "run", reference=reference, device="cpu", duplicates=False)
    return directory / "run"


@pytest.fixture(scope="module")
def connected_cluster(run_directory):  # the scan must finish before this process connects
    import ray

    with start_ray_cluster([]) as cluster:
        ray.init(address=cluster.address, log_to_driver=False)
        try:
            yield cluster
        finally:
            ray.shutdown()


@pytest.fixture
def cluster(connected_cluster, monkeypatch):
    # Ray would validate the simulated GPUs against it.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield connected_cluster
    for node in list(connected_cluster.worker_nodes):
        connected_cluster.remove_node(node)


def start_in_thread(function):
    """Return the future of `function()`. A daemon thread lets a deadlocked test fail and exit."""
    future = Future()

    def set_result():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=set_result, daemon=True).start()
    return future


def list_resource_demands(cluster):
    """Return the resources of each pending actor, as Ray reports them to an autoscaler."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand
    groups = [group for demand in demands for group in demand.bundles_by_count]
    return [group.bundle for group in groups for _ in range(group.count)]


def wait_for_demands(cluster, future, expected_demands):
    wait_until(lambda: future.done() or list_resource_demands(cluster) == expected_demands)
    assert not future.done(), f"finished without a worker node: {future.result()}"


@pytest.mark.slow
def test_export_requests_cpus_and_finishes_on_fewer_cpus_than_workers(
    tmp_path, cluster, run_directory, monkeypatch
):
    monkeypatch.setattr("scanner.pipeline.export.tasks.MAX_TASKS_PER_BATCH", 1)
    future = start_in_thread(
        lambda: scanner.export(run_directory, tmp_path, where="true", workers=3)
    )
    wait_for_demands(cluster, future, [{"CPU": 1}] * 3)

    cluster.add_node(num_cpus=1)

    future.result(TIMEOUT_SECONDS)
    assert pq.read_table(tmp_path).num_rows == 15
    wait_until(lambda: not list_resource_demands(cluster))


@pytest.mark.slow
def test_tar_indexing_requests_cpus_and_the_scan_uses_the_new_node(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(index, "INDEX_TASK_BYTES", 1)
    (tmp_path / "data").mkdir()
    (tmp_path / "caption").write_text("a red bicycle")
    for shard_index in range(3):
        with tarfile.open(tmp_path / f"data/{shard_index}.tar", "w") as tar:
            tar.add(tmp_path / "caption", f"{shard_index}.txt")

    def index_and_allocate():
        with open_pipeline(
            tmp_path / "data", tmp_path / "run", metadata_names=[], device="auto", worker_count=None
        ) as context:
            assert not context.executor.uses_gpu
            dataset = index.index_dataset(context, ColumnOptions())
            return dataset.row_count, context.executor.allocate_for_rows(1).cpus_per_worker

    future = start_in_thread(index_and_allocate)
    wait_for_demands(cluster, future, [{"CPU": 1}] * 3)

    cluster.add_node(num_cpus=2)

    assert future.result(TIMEOUT_SECONDS) == (3, 2)


@pytest.mark.slow
def test_gpu_workers_divide_the_cores_of_their_own_node(tmp_path, cluster):
    lease_file = tmp_path / "lease"
    lease_file.touch()
    storage_probe = StorageProbe(input_sizes={}, lease_file=Location(os.fspath(lease_file)))

    def collect_thread_counts():
        thread_counts = []
        with Executor("cuda", 3) as executor:
            allocation = executor.allocate_for_rows(10**6)
            with (
                closing(
                    executor.start_pool(allocation, storage_probe, ThreadCountInitializer())
                ) as dispatcher,
                track_progress("Counting", completed=0, total=3) as progress,
            ):
                dispatcher.run_stage(
                    ThreadCountStage(tmp_path / "calls", worker_count=3),
                    FifoTaskQueue([range(start, start + 1) for start in range(3)], "Counting"),
                    progress,
                    lambda _task, result: thread_counts.append(result),
                )
        return sorted(thread_counts)

    future = start_in_thread(collect_thread_counts)
    wait_for_demands(cluster, future, [{"CPU": 1, "GPU": 1}] * 3)

    cluster.add_node(num_cpus=5, num_gpus=2)
    cluster.add_node(num_cpus=3, num_gpus=1)

    assert future.result(TIMEOUT_SECONDS) == [(2, 2), (2, 2), (3, 3)]
