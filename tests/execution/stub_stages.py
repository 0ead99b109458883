"""Stages and initializers that real worker processes import, without the cost of torch."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

logger = logging.getLogger("scanner.stub_stages")


def count_calls(log_file):
    return len(log_file.read_text().split()) if log_file.exists() else 0


def log_call(log_file):
    with log_file.open("a") as file:
        file.write(f"{os.getpid()}\n")


@dataclass
class SumStage:
    """Raises `error` in its first `failure_count` calls, and then returns the task's sum."""

    log_file: Path
    error: Exception | None = None
    failure_count: int = 0
    timeout_seconds = 300

    def run_task(self, task, context):
        log_call(self.log_file)
        logger.warning("A warning from task %s.", task.start)
        if count_calls(self.log_file) <= self.failure_count:
            raise self.error
        return sum(task)


class UnpicklableResultStage:
    timeout_seconds = 300

    def run_task(self, task, context):
        return threading.Lock()


@dataclass
class WaitingStage:
    """Blocks until `log_file` has `call_count` lines."""

    log_file: Path
    call_count: int
    timeout_seconds = 300

    def run_task(self, task, context):
        while count_calls(self.log_file) < self.call_count:
            time.sleep(0.05)
        time.sleep(1)  # lets the last failure reach the driver first
        return sum(task)


@dataclass
class FailingInitializer:
    """Raises `error` in every process, or in all but the one that creates `success_file`."""

    log_file: Path
    error: Exception
    success_file: Path | None = None

    def create_runtime(self, *, use_gpu, thread_count):
        if not (self.success_file and self._is_first_process()):
            log_call(self.log_file)
            raise self.error
        return SimpleNamespace(description="a stub", batch_size=1)

    def _is_first_process(self):
        try:
            self.success_file.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
