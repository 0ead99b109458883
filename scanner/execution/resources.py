"""Decides how many workers a set of nodes runs, and the resources of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

# More threads than this contend for the interpreter lock, so more workers are faster.
MAX_THREADS_PER_WORKER = 16
MIN_ROWS_PER_WORKER = 256
MIN_ROWS_PER_NEW_NODE = 100_000  # a node takes minutes to start
# Each worker holds a copy of the model, so some cores may stay idle in exchange for fewer workers.
MIN_CORE_UTILIZATION = 0.9
AUTOSCALER_CONFIG_PATH = "~/ray_bootstrap_config.yaml"  # `ray up` writes it on the head node


class Node(NamedTuple):
    """The resources of one machine."""

    cpu_count: int
    gpu_count: int

    @classmethod
    def from_resources(cls, resources: Mapping[str, float]) -> Self:
        """Create a node from Ray's resource quantities, by name."""
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))

    @property
    def cpus_per_gpu(self) -> int:
        """Each GPU's equal fraction of the cores, up to MAX_THREADS_PER_WORKER."""
        return min(self.cpu_count // self.gpu_count, MAX_THREADS_PER_WORKER)


@dataclass(frozen=True)
class Capacity:
    """The nodes on which a pool can run.

    Attributes:
        nodes: The running nodes.
        scalable_nodes: The worker nodes that an autoscaler may run, if it publishes them.
        is_cluster: Whether `nodes` are those of a Ray cluster, which other nodes may join.
    """

    nodes: list[Node]
    scalable_nodes: list[Node] = field(default_factory=list)
    is_cluster: bool = False

    @property
    def has_gpu(self) -> bool:
        """Whether any running or scalable node has a GPU."""
        return any(node.gpu_count for node in self.nodes + self.scalable_nodes)

    def limit_to_cores(self, worker_count: int) -> int:
        """Limit `worker_count` to the running or scalable cores, if any is known. Return >= 1."""
        core_count = max(count_cores(self.nodes), count_cores(self.scalable_nodes))
        return max(min(worker_count, core_count or worker_count), 1)

    def must_share_cores(self, worker_count: int) -> bool:
        """Return whether `worker_count` CPU workers must reserve 0 CPUs in order to start.

        That is never so on a cluster. Ray would schedule such actors on a head node that has no
        CPUs, and its autoscaler would add no node. Surplus actors stay pending instead.
        """
        return not self.is_cluster and worker_count > count_cores(self.nodes)


@dataclass(frozen=True, kw_only=True)
class WorkerAllocation:
    """The size of a pool.

    Attributes:
        worker_count: The number of workers.
        cpus_per_worker: The CPUs that each reserves from Ray. It is 0 if workers share cores.
        use_gpu: Whether each also reserves one GPU.
    """

    worker_count: int
    cpus_per_worker: int
    use_gpu: bool

    @property
    def thread_count(self) -> int:
        """The compute threads of each worker, unless it sizes them on its own node."""
        return max(self.cpus_per_worker, 1)


def allocate_workers(
    capacity: Capacity, *, use_gpu: bool, worker_count: int | None, row_count: int
) -> WorkerAllocation:
    """Allocate one worker per GPU, or CPU workers that together fill the cores.

    Args:
        capacity: The nodes to allocate on.
        use_gpu: Whether each worker takes a GPU.
        worker_count: The value of `--workers`, or None to derive it from `row_count`.
        row_count: The amount of work. A small job gets fewer workers and adds no node.

    Returns:
        An allocation of at least one worker.
    """
    all_nodes = capacity.nodes + capacity.scalable_nodes
    if use_gpu:
        cpus_per_worker = min(
            (node.cpus_per_gpu for node in all_nodes if node.gpu_count), default=1
        )
    else:
        sizing_nodes = capacity.nodes if count_cores(capacity.nodes) else all_nodes
        cpus_per_worker = _choose_cpus_per_worker(sizing_nodes, worker_count)

    def count_slots(nodes: list[Node]) -> int:
        if use_gpu:
            return sum(node.gpu_count for node in nodes)
        return _count_cpu_slots(nodes, cpus_per_worker)

    if worker_count is None:
        worker_count = max(
            min(count_slots(capacity.nodes), math.ceil(row_count / MIN_ROWS_PER_WORKER)),
            min(count_slots(capacity.scalable_nodes), math.ceil(row_count / MIN_ROWS_PER_NEW_NODE)),
            1,
        )
    elif not use_gpu and capacity.must_share_cores(worker_count):
        cpus_per_worker = 0
    elif use_gpu and capacity.is_cluster and worker_count > count_slots(all_nodes):
        cpus_per_worker = min(cpus_per_worker, 1)  # the reservation must fit nodes of unknown size
    return WorkerAllocation(
        worker_count=worker_count, cpus_per_worker=cpus_per_worker, use_gpu=use_gpu
    )


def allocate_single_threaded_workers(capacity: Capacity, worker_count: int) -> WorkerAllocation:
    """Allocate `worker_count` CPU workers, which reserve one core each unless they must share."""
    cpus_per_worker = 0 if capacity.must_share_cores(worker_count) else 1
    return WorkerAllocation(
        worker_count=worker_count, cpus_per_worker=cpus_per_worker, use_gpu=False
    )


def count_cores(nodes: list[Node]) -> int:
    """Return the total CPU count of `nodes`."""
    return sum(node.cpu_count for node in nodes)


def read_scalable_nodes() -> list[Node]:
    """Return the worker nodes that this cluster's autoscaler may run, largest first.

    Ray has no API for this, so it is read from AUTOSCALER_CONFIG_PATH, if that file exists.
    """
    path = Path(AUTOSCALER_CONFIG_PATH).expanduser()
    config: dict[str, Any] = yaml.safe_load(path.read_bytes()) or {} if path.is_file() else {}
    max_node_count = config.get("max_workers", 0)
    nodes: list[Node] = []
    for node_type in config.get("available_node_types", {}).values():
        node = Node.from_resources(node_type.get("resources", {}))
        nodes += [node] * node_type.get("max_workers", max_node_count)
    nodes.sort(key=lambda node: (node.gpu_count, node.cpu_count), reverse=True)
    return nodes[:max_node_count]


def _count_cpu_slots(nodes: list[Node], cpus_per_worker: int) -> int:
    return sum(node.cpu_count // cpus_per_worker for node in nodes)


def _choose_cpus_per_worker(nodes: list[Node], worker_count: int | None) -> int:
    """Return the largest size that fits `worker_count` times, or else that uses enough cores."""
    sizes = range(1, MAX_THREADS_PER_WORKER + 1)
    slot_counts = {size: _count_cpu_slots(nodes, size) for size in sizes}
    fitting_sizes = [size for size in sizes if slot_counts[size] >= (worker_count or 1)]
    if worker_count:
        return max(fitting_sizes, default=1)
    min_used_cores = MIN_CORE_UTILIZATION * count_cores(nodes)
    return max(
        (size for size in fitting_sizes if slot_counts[size] * size >= min_used_cores), default=1
    )
