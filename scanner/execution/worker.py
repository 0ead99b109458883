"""The interfaces of stages and workers, and the actor that runs in each worker process."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from scanner.errors import StorageError
from scanner.execution.failures import Failure
from scanner.execution.storage_probe import StorageProbe
from scanner.storage.retry import disable_outage_warnings
from scanner.utils.logging import WarningCollector
from scanner.utils.text import format_count

MAX_TASKS_IN_FLIGHT = 2  # per worker: one is computed while the next is read
TASK_TIMEOUT_SECONDS = 15 * 60  # for tasks that the dispatcher sizes by throughput
LONG_TASK_TIMEOUT_SECONDS = 12 * TASK_TIMEOUT_SECONDS  # for tasks of a fixed size or a high cost


class WorkerRuntime(Protocol):
    """State that a worker creates once and keeps between tasks, such as a loaded model."""

    @property
    def description(self) -> str:
        """Completes the log line "Running on ..."."""

    @property
    def batch_size(self) -> int:
        """The dispatcher requests tasks whose row count is a multiple of this."""


class WorkerInitializer(Protocol):
    """Creates a worker's runtime. It is pickled on the driver and called in the worker."""

    def create_runtime(self, *, use_gpu: bool, thread_count: int) -> WorkerRuntime:
        """Return the runtime for a worker with these resources."""


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    """What a task can use on its worker. `runtime` is None in a pool without an initializer."""

    use_gpu: bool
    thread_count: int
    runtime: WorkerRuntime | None = None


class Stage[Task, Result](Protocol):
    """One step of a pipeline. The driver pickles it with each task, and a worker runs it."""

    @property
    def timeout_seconds(self) -> float:
        """A worker that has a task and does not reply for this long is replaced."""

    def run_task(self, task: Task, context: WorkerContext) -> Result:
        """Run `task` on a worker.

        A task is repeated after a crash, so this must be idempotent. Unless the task queue marks
        its tasks exclusive, up to MAX_TASKS_IN_FLIGHT threads call it concurrently.

        Args:
            task: An item of the stage's task queue.
            context: The worker's resources and runtime.

        Returns:
            A small picklable value. Bulk output goes to storage.
        """


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """Everything that a worker needs to start.

    A `thread_count` that depends on the worker's node is a function, which the worker calls.
    """

    use_gpu: bool
    thread_count: int | Callable[[], int]
    storage_probe: StorageProbe
    initializer: WorkerInitializer | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """The reply of a worker that has started. The fields are those of its `WorkerRuntime`."""

    description: str
    batch_size: int
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class TaskResult:
    """The reply to a finished task. `value` is what the stage's `run_task` returned."""

    value: Any
    warnings: Sequence[str] = ()


type Reply = WorkerInfo | TaskResult | Failure
type MethodName = Literal["start", "run_task"]


class WorkerHandle(Protocol):
    """The driver's connection to one worker process. Each backend implements it."""

    def call(self, method: MethodName, *arguments: object) -> Future[Reply]:
        """Call a method of the `WorkerActor`. If the process dies, the reply is a `Failure`."""

    def kill(self) -> None:
        """Terminate the process without waiting for its tasks."""


class WorkerActor:
    """One worker. Each method returns a reply, and never raises."""

    _context: WorkerContext

    def start(self, config: WorkerConfig) -> Reply:
        """Verify access to the storage, and run the initializer of `config`."""
        return _capture_failure(lambda: self._initialize(config))

    def run_task[Task](self, task: Task, stage: Stage[Task, Any]) -> Reply:
        """Run one task of `stage`. `start` must have succeeded."""
        return _capture_failure(lambda: TaskResult(stage.run_task(task, self._context)))

    def _initialize(self, config: WorkerConfig) -> WorkerInfo:
        if access_error := config.storage_probe.find_access_error():
            raise StorageError(access_error)
        thread_count, description_suffix = config.thread_count, ""
        if callable(thread_count):
            thread_count = thread_count()
            description_suffix = f", with {format_count(thread_count, 'thread')}"
        self._context = WorkerContext(use_gpu=config.use_gpu, thread_count=thread_count)
        if config.initializer is None:
            return WorkerInfo(description="a GPU" if config.use_gpu else "the CPU", batch_size=1)
        runtime = config.initializer.create_runtime(
            use_gpu=config.use_gpu, thread_count=thread_count
        )
        self._context = replace(self._context, runtime=runtime)
        return WorkerInfo(
            description=runtime.description + description_suffix, batch_size=runtime.batch_size
        )


class WorkerServer:
    """The entry point of a worker process, on every backend.

    Backends transport only bytes. Unpickling a request imports the stage's modules, so it
    happens here, where its errors are classified like those of the stage itself.
    """

    def __init__(self) -> None:
        disable_outage_warnings()  # the driver reports an outage
        self._warning_collector = WarningCollector().install()
        self._actor = WorkerActor()

    def handle_request(self, request: bytes) -> bytes:
        """Run a request from `encode_request`. Return the pickled `Reply`, with new warnings."""
        try:
            method, arguments = pickle.loads(request)
            reply: Reply = getattr(self._actor, method)(*arguments)
            return pickle.dumps(replace(reply, warnings=self._warning_collector.drain()))
        except Exception as error:  # the worker's top level: the driver handles every failure
            return pickle.dumps(Failure.from_exception(error))


def encode_request(method: MethodName, arguments: tuple[object, ...]) -> bytes:
    """Serialize a call of a `WorkerActor` method for `WorkerServer.handle_request`."""
    return pickle.dumps((method, arguments))


def _capture_failure(operation: Callable[[], Reply]) -> Reply:
    try:
        return operation()
    except Exception as error:  # the worker's top level: the driver handles every failure
        return Failure.from_exception(error)
