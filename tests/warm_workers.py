"""A pytest plugin that forks a scan's single worker from a process that has imported torch.

That saves 4 s per scan. Commands that run as subprocesses, workers without a model, and tests that
change the environment all start their workers as the product does.
"""

import multiprocessing
import os
from contextlib import ExitStack
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import pytest

from scanner.execution import executor, local_backend

FORK_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = ["scanner.pipeline.worker.model_worker", __name__]


def get_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def serve_requests(request_pipe, reply_pipe, working_directory):
    os.dup2(request_pipe.fileno(), 0)
    os.dup2(reply_pipe.fileno(), 1)
    os.chdir(working_directory)
    with open(0) as stdin, patch("sys.stdin", stdin):
        local_backend.serve_requests()


class ForkedProcess(ExitStack):
    """The subset of `subprocess.Popen` that `SubprocessHandle` uses."""

    def __init__(self, *_, **__):
        super().__init__()
        request_reader, request_writer = FORK_CONTEXT.Pipe(duplex=False)
        reply_reader, reply_writer = FORK_CONTEXT.Pipe(duplex=False)
        with request_reader, request_writer, reply_reader, reply_writer:
            self._process = FORK_CONTEXT.Process(
                target=serve_requests, args=(request_reader, reply_writer, Path.cwd())
            )
            self._process.start()
            self.stdin = self.enter_context(os.fdopen(os.dup(request_writer.fileno()), "wb"))
            self.stdout = self.enter_context(os.fdopen(os.dup(reply_reader.fileno()), "rb"))
        self.kill = self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


@pytest.fixture(autouse=True, scope="session")
def _fork_model_workers(_hide_gpu_unless_selected):
    session_environment = get_environment()

    def create_handle(config):
        # A CUDA context does not survive a fork.
        if config.use_gpu or not config.initializer or get_environment() != session_environment:
            return local_backend.SubprocessHandle()
        FORK_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
        forkserver.ensure_running()
        with patch.object(local_backend, "start_python_process", ForkedProcess):
            return local_backend.SubprocessHandle()

    class DeferredHandle:
        """Creates its process at the `start` call, whose config decides whether it is forked."""

        def call(self, method, *arguments):
            if method == "start":
                self._handle = create_handle(*arguments)
            return self._handle.call(method, *arguments)

        def kill(self):
            self._handle.kill()

    with patch.object(executor, "SubprocessHandle", DeferredHandle):
        yield
