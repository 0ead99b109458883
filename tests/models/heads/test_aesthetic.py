"""The download of LAION's predictor, from a local server, and the published files."""

import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

from scanner import RefusedError
from scanner.models.heads import aesthetic
from scanner.models.weights import PINNED_MODELS, ModelSpec
from scanner.storage.location import Location

MODEL, CONTENT = PINNED_MODELS["ViT-B-32"], b"weights"


@pytest.fixture
def served_file(tmp_path, monkeypatch, reset_storage):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    head = aesthetic.PublishedHead("head.pth", hashlib.sha256(CONTENT).hexdigest())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(aesthetic, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(aesthetic.PUBLISHED_HEADS, MODEL.name, head)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield tmp_path / head.file_name
        server.shutdown()


def test_download_is_verified_and_cached(served_file):
    cache_file = served_file.parent / "cache/shardscan" / served_file.name
    with pytest.raises(RefusedError, match=r"Cannot download .* pass --aesthetic FILE"):
        aesthetic.download_aesthetic_file(MODEL)
    served_file.write_bytes(b"altered")
    with pytest.raises(RefusedError, match="has the SHA-256"):
        aesthetic.download_aesthetic_file(MODEL)
    assert not cache_file.exists()

    served_file.write_bytes(CONTENT)
    assert aesthetic.download_aesthetic_file(MODEL) == CONTENT
    cache_file.write_bytes(CONTENT[:3])
    assert aesthetic.download_aesthetic_file(MODEL) == CONTENT
    served_file.unlink()
    assert aesthetic.download_aesthetic_file(MODEL) == CONTENT


def test_model_without_a_published_head_is_refused():
    with pytest.raises(RefusedError, match="the run's model is other"):
        aesthetic.download_aesthetic_file(ModelSpec(name="other", source="a/b", revision="c"))


@pytest.mark.parametrize("name", aesthetic.PUBLISHED_HEADS)
def test_published_file_has_its_checksum_and_fits_only_its_model(name, shared_data):
    path = shared_data / "heads" / aesthetic.PUBLISHED_HEADS[name].file_name
    content = aesthetic.read_aesthetic_file(PINNED_MODELS[name], Location.parse(path))
    (layer,) = aesthetic.parse_published_head(content).layers
    expected = torch.load(path, weights_only=True)
    np.testing.assert_array_equal(layer.weight_OI, expected["weight"])
    np.testing.assert_array_equal(layer.bias_O, expected["bias"])
    other_model = next(model for model in PINNED_MODELS.values() if model.name != name)
    with pytest.raises(RefusedError, match=f"is the predictor for {name}"):
        aesthetic.read_aesthetic_file(other_model, Location.parse(path))
