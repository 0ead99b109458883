"""Injects an exception into real worker processes, through tests/hooks/sitecustomize.py."""

import json

WORKER_START = "scanner.pipeline.worker.model_worker.ModelWorker.__init__"
WORKER_TASK = "scanner.pipeline.worker.reference_evaluator.ReferenceEvaluator.score_batch"
LOADER_PROCESS = "scanner.pipeline.loading.loader_service.DecoderService.preprocess_chunk"


def inject_exception(hooks, target, exception_type, message, *, parent_pid=None):
    """Make the method `target` raise, in all new processes or in the children of `parent_pid`."""
    injection = {
        "target": target,
        "exception_type": exception_type.__name__,
        "message": message,
        "parent_pid": parent_pid,
        "use_process_loader": target == LOADER_PROCESS,
    }
    (hooks.directory / "exception.json").write_text(json.dumps(injection))


def get_raising_pids(hooks):
    """Return a process id for each time that the injected exception was raised."""
    log_file = hooks.directory / "raised"
    return [int(line) for line in log_file.read_text().split()] if log_file.exists() else []
