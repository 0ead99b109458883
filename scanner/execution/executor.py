"""Chooses where workers run: in subprocesses, on a private Ray, or on the job's cluster."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

import psutil
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from scanner.errors import RefusedError
from scanner.execution.dispatcher import Dispatcher
from scanner.execution.local_backend import SubprocessHandle
from scanner.execution.resources import (
    MAX_THREADS_PER_WORKER,
    Capacity,
    Node,
    WorkerAllocation,
    allocate_single_threaded_workers,
    allocate_workers,
    read_scalable_nodes,
)
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.worker import WorkerConfig, WorkerHandle, WorkerInitializer
from scanner.storage.location import Location
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

Device = Literal["auto", "cpu", "cuda"]


class Executor(ExitStack):
    """The compute resources of one command. Leaving its context disconnects from Ray.

    Ray and torch are imported only when they are needed.

    Args:
        device: The value of `--device`.
        worker_count: The value of `--workers`, or None to size each pool by its work.

    Raises:
        RefusedError: `device` is unknown, or `worker_count` is less than 1.
    """

    def __init__(self, device: str, worker_count: int | None) -> None:
        super().__init__()
        if device not in get_args(Device):
            raise RefusedError(
                f"--device must be auto, cpu or cuda, not {device!r}. "
                "To choose among GPUs, set CUDA_VISIBLE_DEVICES."
            )
        if worker_count is not None and worker_count < 1:
            raise RefusedError(f"--workers must be at least 1, not {worker_count}.")
        self._device, self._requested_worker_count = device, worker_count

    @property
    def requires_gpu(self) -> bool:
        """Whether a worker must fail, and not fall back to the CPU, if its GPU is unusable."""
        return self._device == "cuda"

    @property
    def uses_gpu(self) -> bool:
        """Whether workers get GPUs. It raises RefusedError if a required GPU is absent."""
        if self._device == "cpu":
            return False
        # Some autoscalers, such as KubeRay's, do not publish the nodes that they can add.
        if self.requires_gpu and self._is_on_cluster and self._requested_worker_count is not None:
            return True
        if self.requires_gpu and not self._initial_capacity.has_gpu:
            hint = " If the cluster can add GPUs, pass --workers." if self._is_on_cluster else ""
            raise RefusedError(f"--device cuda was requested, but no GPU was found.{hint}")
        return self._initial_capacity.has_gpu

    def validate_output_directory(self, output_directory: Location) -> None:
        """Raise RefusedError if Ray would delete `output_directory` at the end of the job."""
        if not (self._is_on_cluster and output_directory.is_local):
            return
        from scanner.execution.ray_backend import find_job_working_directory

        job_directory = find_job_working_directory()
        if job_directory and Path(output_directory.url).resolve().is_relative_to(job_directory):
            raise RefusedError(
                f"--out {output_directory} is inside the job's working directory, which Ray "
                "deletes when the job ends. Pass an absolute path on shared storage, or a URL "
                "such as s3://."
            )

    @contextmanager
    def use_driver_cores(self) -> Iterator[None]:
        """Let BLAS and torch use this machine's cores, since Ray limits a job's driver to one."""
        if not self._is_on_cluster:
            yield
            return
        thread_count = min(_count_local_cores(), MAX_THREADS_PER_WORKER)
        with threadpool_limits(thread_count, "blas"), ExitStack() as stack:
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(thread_count)
            yield

    def allocate_for_rows(self, row_count: int) -> WorkerAllocation:
        """Allocate GPU workers, or multithreaded CPU workers, to compute `row_count` rows."""
        # Indexing may have added nodes since `_initial_capacity` was read.
        capacity = self._read_capacity() if self._is_on_cluster else self._initial_capacity
        return allocate_workers(
            capacity,
            use_gpu=self.uses_gpu,
            worker_count=self._requested_worker_count,
            row_count=row_count,
        )

    def allocate_for_tasks(self, task_count: int, useful_worker_count: int) -> WorkerAllocation:
        """Allocate single-threaded CPU workers.

        Args:
            task_count: The number of tasks, which bounds the number of workers.
            useful_worker_count: The workers that are worth their start-up time. `--workers`
                overrides it.

        Returns:
            An allocation that exceeds a known core count only if `--workers` does.
        """
        capacity = self._read_capacity()
        worker_count = self._requested_worker_count or capacity.limit_to_cores(useful_worker_count)
        return allocate_single_threaded_workers(capacity, min(worker_count, task_count))

    def allocate_per_core(self, max_worker_count: int) -> WorkerAllocation:
        """Allocate one single-threaded CPU worker per core, regardless of `--workers`."""
        capacity = self._read_capacity()
        return allocate_single_threaded_workers(capacity, capacity.limit_to_cores(max_worker_count))

    def start_pool(
        self,
        allocation: WorkerAllocation,
        storage_probe: StorageProbe,
        initializer: WorkerInitializer | None = None,
        *,
        use_local_ray: bool = True,
    ) -> Dispatcher:
        """Create a pool of workers, on the cluster if there is one.

        Args:
            allocation: The size of the pool, from one of the `allocate_` methods.
            storage_probe: The files that every node must be able to access.
            initializer: Creates each worker's runtime, if the stages need one.
            use_local_ray: Whether several local workers run on a private Ray, which a command
                can start only once. Otherwise they are subprocesses, as a single worker always is.

        Returns:
            The pool's dispatcher, which the caller must close.

        Raises:
            RefusedError: A node fails `storage_probe`, or this machine has too few GPUs.
        """
        worker_count = allocation.worker_count
        use_ray = self._is_on_cluster or (use_local_ray and worker_count > 1)
        create_handle: Callable[[], WorkerHandle] = SubprocessHandle
        if use_ray:
            create_handle = self._create_ray_handle_factory(allocation, storage_probe)
        thread_count: int | Callable[[], int] = allocation.thread_count
        thread_description = format_count(allocation.thread_count, "thread")
        if allocation.use_gpu and self._is_on_cluster:
            from scanner.execution.ray_backend import count_gpu_worker_threads

            thread_count, thread_description = count_gpu_worker_threads, "one GPU's cores"
        logger.info(
            "Starting %s%s, with %s%s.",
            format_count(worker_count, "GPU worker" if allocation.use_gpu else "CPU worker"),
            " on Ray" if use_ray else "",
            thread_description,
            " each" if worker_count > 1 else "",
        )
        config = WorkerConfig(
            use_gpu=allocation.use_gpu,
            thread_count=thread_count,
            storage_probe=storage_probe,
            initializer=initializer,
        )
        return Dispatcher(create_handle, worker_count, config)

    def _create_ray_handle_factory(
        self, allocation: WorkerAllocation, storage_probe: StorageProbe
    ) -> Callable[[], WorkerHandle]:
        from scanner.execution import ray_backend

        if self._is_on_cluster:
            ray_backend.verify_storage_access(storage_probe)
        else:
            (local_node,) = self._initial_capacity.nodes
            if allocation.use_gpu and allocation.worker_count > local_node.gpu_count:
                raise RefusedError(
                    f"--workers {allocation.worker_count} needs a GPU for each, "
                    f"and this machine has {local_node.gpu_count}."
                )
            self.enter_context(ray_backend.start_private_cluster(local_node))
        return partial(ray_backend.RayActorHandle, allocation)

    @cached_property
    def _is_on_cluster(self) -> bool:
        """Connect if `ray job submit` set RAY_ADDRESS, or if the Python caller initialized Ray."""
        address = os.environ.get("RAY_ADDRESS", "")
        # An HTTP address only tells `ray job submit` where to send jobs.
        has_address = address not in ("", "local") and not address.startswith(
            ("http://", "https://")
        )
        if not has_address and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            return False
        from scanner.execution.ray_backend import connect_to_cluster

        self.enter_context(connect_to_cluster())
        return True

    def _read_capacity(self) -> Capacity:
        """Return the current nodes. Local GPUs are omitted, as counting them imports torch."""
        if self._is_on_cluster:
            from scanner.execution.ray_backend import list_nodes

            return Capacity(list_nodes(), read_scalable_nodes(), is_cluster=True)
        return Capacity([Node(_count_local_cores(), 0)])

    @cached_property
    def _initial_capacity(self) -> Capacity:
        """The nodes with their GPUs. It is cached, so that `uses_gpu` is constant in a command."""
        if self._is_on_cluster or self._device == "cpu":
            return self._read_capacity()
        import torch

        return Capacity([Node(_count_local_cores(), torch.cuda.device_count())])


def _count_local_cores() -> int:
    process = psutil.Process()
    core_count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return core_count or 1
