"""Processes that each hold a copy of one service object, and serve calls to its methods.

One parent imports the service's modules and forks them all, so they start at the cost of one and
share its memory. Each has its own socket, where a `multiprocessing.Pool` would pass every result
through one thread. They exit when the sockets close, and all of them end if one does.
"""

import importlib
import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache, partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from scanner.errors import ShardscanError, WorkerError, describe_error
from scanner.execution.failures import Failure, FailureKind
from scanner.storage.retry import disable_outage_warnings
from scanner.utils.process import describe_exit_code, start_python_process


class ServiceProcess:
    """A proxy of one process, for one thread at a time."""

    def __init__(self, connection: Connection, parent: subprocess.Popen[bytes]) -> None:
        self._connection, self._parent = connection, parent

    def install_service(self, service: object) -> None:
        """Send the object that serves later calls, without waiting for it to be unpickled."""
        with suppress(ConnectionError):  # the first call reports it
            self._connection.send_bytes(pickle.dumps(service))

    def call_method(self, method: str, *arguments: object) -> Any:
        """Return the result of the service's `method`.

        Raises:
            ShardscanError: The method raised it.
            WorkerError: The method raised an error that indicates a bug. It has the traceback.
            ChildProcessError: The method raised any other error, or a process of the pool died.
        """
        try:
            self._connection.send((method, arguments))
            result = self._connection.recv()
        except (EOFError, OSError):
            exit_description = describe_exit_code(self._parent.wait())
            raise ChildProcessError(f"a loader process died with {exit_description}") from None
        if isinstance(result, Exception):
            raise result
        return result


def start_processes(count: int, module_name: str, shared_fd: int) -> list[ServiceProcess]:
    """Start `count` processes, without waiting for them.

    Args:
        count: The number of processes.
        module_name: The module that the parent imports before it forks.
        shared_fd: A file descriptor that every process inherits.

    Returns:
        One proxy for each process. The processes exit once a proxy is garbage collected.
    """
    pipes = [Pipe() for _ in range(count)]
    with ExitStack() as stack:
        child_fds = [stack.enter_context(child_end).fileno() for _, child_end in pipes]
        parent = start_python_process(
            run_parent, stdin=subprocess.PIPE, pass_fds=[shared_fd, *child_fds]
        )
    assert parent.stdin
    with parent.stdin:
        pickle.dump((module_name, child_fds), parent.stdin)
    return [ServiceProcess(connection, parent) for connection, _ in pipes]


def run_parent() -> None:
    """Fork the processes, and exit with the status of the first one that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver handles Ctrl-C
    disable_outage_warnings()  # the driver reports an outage
    module_name, fds = pickle.load(sys.stdin.buffer)
    importlib.import_module(module_name)
    pids = set()
    for fd in fds:
        if not (pid := os.fork()):
            _serve_calls(Connection(fd))
            os._exit(0)
        pids.add(pid)
    ended_pid, status = os.wait()
    for pid in pids - {ended_pid}:
        os.kill(pid, signal.SIGKILL)
    if os.WIFSIGNALED(status):
        signal.raise_signal(os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _serve_calls(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        load_service = cache(partial(pickle.loads, connection.recv_bytes()))
        with suppress(Exception):  # it is not cached, so each call raises and reports it
            load_service()
        while True:
            request = connection.recv_bytes()
            try:
                method, arguments = pickle.loads(request)
                reply = pickle.dumps(getattr(load_service(), method)(*arguments))
            except Exception as error:  # the top level of the process; the proxy raises it
                reply = pickle.dumps(_to_picklable_error(error))
            connection.send_bytes(reply)


def _to_picklable_error(error: Exception) -> Exception:
    if isinstance(error, ShardscanError):
        return error
    if Failure.from_exception(error).kind is FailureKind.BUG:
        return WorkerError.from_exception(error)
    return ChildProcessError(describe_error(error))
