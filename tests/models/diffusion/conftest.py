import pytest

from benchmarks.tiny_model import save_tiny_pipeline


@pytest.fixture(scope="package")
def tiny_pipeline(tmp_path_factory):
    """The directory of a Stable Diffusion pipeline with random weights."""
    return save_tiny_pipeline(tmp_path_factory.mktemp("pipeline"))
