"""Injects failures into every process that has this directory on its path.

An image's trailing marker kills or blocks the process that decodes it. A decoder ignores the bytes
after a JPEG's end, so the markers change no score. `tests.support.DecodeHooks` controls this.

An exception is injected into one method of the package, as `exception.json` describes.
`tests.execution.injection` writes that file.
"""

import builtins
import json
import os
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

from PIL import Image

SIGNAL_DIRECTORY = Path(os.environ["SHARDSCAN_TEST_SIGNALS"])
MODEL_WORKER_MODULE = "scanner.pipeline.worker.model_worker"
original_open = Image.open


def log_pid(file_name):
    with (SIGNAL_DIRECTORY / file_name).open("a") as log_file:
        log_file.write(f"{os.getpid()}\n")


def open_marked_image(file, *args, **kwargs):
    image_bytes = file.getvalue() if hasattr(file, "getvalue") else b""
    if image_bytes.endswith(b"<poison>"):
        os.kill(os.getpid(), signal.SIGKILL)
    if image_bytes.endswith(b"<gate>") and (SIGNAL_DIRECTORY / "gate-closed").exists():
        (SIGNAL_DIRECTORY / f"{os.getpid()}.waiting").touch()
        while (SIGNAL_DIRECTORY / "gate-closed").exists():
            time.sleep(0.05)
    if kwargs.get("formats"):  # a row of the dataset, not a worker's self-check
        log_pid("decoded")
    return original_open(file, *args, **kwargs)


def create_process_loader(preprocessor, thread_count):
    """Give a CPU worker the loader processes that otherwise only a GPU worker has."""
    import torch

    from scanner.pipeline.loading.process_loader import ProcessLoader

    loader = ProcessLoader(thread_count)
    loader.connect(preprocessor, torch.device("cpu"), [])
    return loader


def patch_module(module, injection):
    def raise_injected_exception(*_, **__):
        log_pid("raised")
        raise getattr(builtins, injection["exception_type"])(injection["message"])

    module_name, class_name, method_name = injection["target"].rsplit(".", 2)
    if module.__name__ == module_name:
        owner = getattr(module, class_name)
        assert hasattr(owner, method_name)
        setattr(owner, method_name, raise_injected_exception)
    if module.__name__ == MODEL_WORKER_MODULE and injection["use_process_loader"]:
        module.ThreadLoader = create_process_loader


class InjectingFinder:
    """Patches the pipeline's modules as they are imported."""

    def find_spec(self, name, path, target=None):
        file = SIGNAL_DIRECTORY / "exception.json"
        if not (name.startswith("scanner.pipeline.") and file.exists()):
            return None
        injection = json.loads(file.read_text())
        if injection["parent_pid"] not in (None, os.getppid()):
            return None
        spec = PathFinder.find_spec(name, path)
        execute_module = spec.loader.exec_module

        def execute_and_patch(module):
            execute_module(module)
            patch_module(module, injection)

        spec.loader.exec_module = execute_and_patch
        return spec


Image.open = open_marked_image
sys.meta_path.insert(0, InjectingFinder())
