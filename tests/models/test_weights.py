"""Resolving `--model` to exact weights."""

import pytest

from benchmarks.tiny_model import save_tiny_model
from scanner import RefusedError
from scanner.models.hub import download_file
from scanner.models.weights import PINNED_MODELS, ModelSpec, locate_weights, resolve_model


def test_aliases_resolve_to_pinned_model():
    expected = PINNED_MODELS["ViT-L-14"]
    assert resolve_model("ViT-L/14") is resolve_model("ViT-L-14-quickgelu:openai") is expected


def test_unknown_model_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"Unknown model 'ViT-H-14'.*weights tag"):
        resolve_model("ViT-H-14")
    with pytest.raises(RefusedError, match=r"Tags for ViT-B-32: .*laion2b"):
        resolve_model("ViT-B-32:nonsense")
    with pytest.raises(RefusedError, match="not a model directory"):
        resolve_model(str(tmp_path))


def test_model_directory_is_identified_by_its_content(tmp_path, tiny_model):
    spec = resolve_model(str(save_tiny_model(tmp_path)))
    assert spec.identity == resolve_model(str(tiny_model)).identity
    save_tiny_model(tmp_path, seed=1)
    with pytest.raises(RefusedError, match="have changed since the run or reference was created"):
        locate_weights(spec)


def test_model_spec_keeps_stored_keys_and_identity():
    spec = ModelSpec(name="tiny", source="/models/tiny", revision="abc").with_precision("fp8")
    assert spec.model_dump() == {
        "name": "tiny",
        "source": "/models/tiny",
        "revision": "abc",
        "architecture": None,
        "tag": None,
        "file": None,
        "precision": "fp8",
    }
    assert spec.identity == "folder@abc+fp8"


def test_invalid_repository_name_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match=r"Cannot download owner/in valid .* A hint\."):
        download_file("owner/in valid", ["config.json"], None, "A hint.")
