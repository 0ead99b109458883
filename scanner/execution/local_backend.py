"""Runs a worker in a subprocess, which avoids Ray's start-up time and isolates a crash.

Requests and replies are pickled over the subprocess's standard input and output.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

from scanner.execution.failures import Failure, FailureKind
from scanner.execution.worker import MethodName, Reply, WorkerServer, encode_request
from scanner.storage.filesystem import get_worker_environment
from scanner.utils.process import describe_exit_code, start_python_process


class SubprocessHandle:
    """A `WorkerHandle` that starts its worker as a child of this process."""

    def __init__(self) -> None:
        self._process = start_python_process(
            serve_requests,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | get_worker_environment(),
        )
        self._request_ids = itertools.count()
        self._pending_replies: dict[int, Future[Reply]] = {}
        self._exit_failure: Failure | None = None
        self._lock = threading.Lock()
        self._reader_thread = threading.Thread(target=self._read_replies, daemon=True)
        self._reader_thread.start()

    def call(self, method: MethodName, *arguments: object) -> Future[Reply]:
        """Send a request, and return the future of its reply."""
        assert self._process.stdin
        request_id, future = next(self._request_ids), Future[Reply]()
        with self._lock:
            if self._exit_failure:
                future.set_result(self._exit_failure)
                return future
            self._pending_replies[request_id] = future
        with suppress(BrokenPipeError):  # the reader thread reports the exit
            pickle.dump((request_id, encode_request(method, arguments)), self._process.stdin)
            self._process.stdin.flush()
        return future

    def kill(self) -> None:
        """Kill the process, and wait for its exit."""
        self._process.kill()
        self._reader_thread.join()
        with suppress(BrokenPipeError), self._process:  # closes the pipes
            pass

    def _read_replies(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                request_id, reply = pickle.load(self._process.stdout)
                self._pending_replies.pop(request_id).set_result(pickle.loads(reply))
        self._process.kill()
        exit_status = describe_exit_code(self._process.wait())
        with self._lock:
            self._exit_failure = Failure(FailureKind.CRASH, f"the worker died with {exit_status}")
        for future in self._pending_replies.values():
            future.set_result(self._exit_failure)


def serve_requests() -> None:
    """Handle each request in its own thread, and exit when the driver closes standard input."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver handles Ctrl-C
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not corrupt the reply stream
    server, write_lock = WorkerServer(), threading.Lock()

    def send_reply(request_id: int, request: bytes) -> None:
        reply = server.handle_request(request)
        with write_lock, suppress(BrokenPipeError):
            pickle.dump((request_id, reply), reply_stream)
            reply_stream.flush()

    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            threading.Thread(target=send_reply, args=message, daemon=True).start()
    os._exit(0)  # does not wait for tasks whose results have no receiver
