import pytest

from tests.models.support import create_embedder


@pytest.fixture(scope="package")
def embedder(tiny_model):
    return create_embedder(tiny_model, 2)
