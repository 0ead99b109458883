"""Fixtures that the whole test suite shares."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest

import scanner
from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE
from benchmarks.loopback import restrict_to_loopback
from benchmarks.s3_server import BUCKET, S3Server
from benchmarks.tiny_model import save_tiny_model, save_tiny_siglip
from scanner.storage.filesystem import reset_connections
from scanner.storage.location import Location
from tests.support import DecodeHooks, write_shards


def pytest_configure(config):
    home_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(home_directory.cleanup)
    restrict_to_loopback(Path(home_directory.name))
    os.environ.update(
        RAY_worker_niceness="0",  # at Ray's default of 15, a parallel test starves the actors
        GOMP_SPINCOUNT="5000",  # a busy-waiting OpenMP thread starves parallel tests
        OPENBLAS_THREAD_TIMEOUT="4",  # the same for NumPy's threads in subprocesses
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects tests
def pytest_collection_modifyitems(items):
    """Mark the tests that use the S3 server as slow: it rejects writes for its first 15 s."""
    for item in items:
        if "s3_server" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _hide_gpu_unless_selected(request):
    """Most tests assume the CPU defaults, so a GPU is visible only under `pytest -m gpu`."""
    if request.config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a small CLIP model with random weights."""
    return save_tiny_model(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """The directory of a small SigLIP model with random weights."""
    return save_tiny_siglip(tmp_path_factory.mktemp("model") / "tiny-siglip")


@pytest.fixture(scope="session")
def reference_data(tmp_path_factory):
    """A directory with 320 generated rows in two shards."""
    return write_shards(tmp_path_factory.mktemp("reference-data"), [200, 120])


@pytest.fixture(scope="session")
def reference(tmp_path_factory, tiny_model, reference_data):
    """The directory of a reference fitted on `reference_data` with `tiny_model`."""
    directory = tmp_path_factory.mktemp("reference")
    scanner.fit(reference_data, directory, model=tiny_model, device="cpu")
    return directory


@pytest.fixture
def hooks(tmp_path_factory, monkeypatch):
    """Fault injection for the image decoding of every process that the test starts."""
    hooks = DecodeHooks(tmp_path_factory.mktemp("signals"))
    hooks.install(monkeypatch)
    yield hooks
    hooks.reset()  # releases any process that a failed test left blocked


@pytest.fixture
def reset_storage():
    """A function that resets this process's storage clients and outage history."""
    reset_connections()
    yield reset_connections
    reset_connections()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A SeaweedFS server on loopback."""
    if not (weed_path := shutil.which("weed")):
        message = "SeaweedFS's `weed` is not on the PATH. `make seaweedfs` installs it."
        (pytest.fail if os.environ.get("SHARDSCAN_TEST_REQUIRE_S3") else pytest.skip)(message)
    server = S3Server(weed_path, tmp_path_factory.mktemp("s3"))
    try:
        server.launch()
        yield server
    finally:
        server.close()


@pytest.fixture
def s3(s3_server, reset_storage, monkeypatch):
    """An empty directory on `s3_server`, with the credentials set in the environment."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.start()  # an earlier test may have left it stopped
    return Location(f"s3://{BUCKET}/{secrets.token_hex(4)}")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the external data sets. The test is skipped without it."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(MISSING_DATA_MESSAGE)
    return DATA_DIRECTORY
