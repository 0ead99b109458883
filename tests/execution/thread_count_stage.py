"""A stage that reports the thread count of each real worker, without the cost of torch."""

import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from tests.execution.stub_stages import count_calls, log_call


class ThreadCountInitializer:
    def create_runtime(self, *, use_gpu, thread_count):
        return SimpleNamespace(description="a stub", batch_size=1, thread_count=thread_count)


@dataclass
class ThreadCountStage:
    """Blocks until `worker_count` workers have a task, so that each reports exactly once."""

    log_file: Path
    worker_count: int
    timeout_seconds = 300

    def run_task(self, task, context):
        log_call(self.log_file)
        while count_calls(self.log_file) < self.worker_count:
            time.sleep(0.05)
        return context.runtime.thread_count, context.thread_count
