"""The order of a GPU's execution paths."""

from types import SimpleNamespace

import pytest
import torch

from scanner.models.clip import execution_paths
from scanner.models.weights import PINNED_MODELS
from tests.models.support import get_warnings


@pytest.mark.parametrize(
    ("name", "precision", "capability", "expected_paths"),
    [
        ("ViT-L-14", "auto", 9, "float16, compiled; float16, eager"),
        ("ViT-L-14", "int8", 9, "INT8 and float16, fused; float16, fused; float16, compiled"),
        ("ViT-B-16", "int8", 9, "float16, fused; float16, compiled; float16, eager"),
        ("ViT-L-14", "int8", 8, "float16, compiled; float16, eager"),
        ("ViT-L-14", "fp8", 9, "FP8 and float16, fused; FP8 and float16, compiled"),
    ],
)
def test_gpu_paths_are_listed_fastest_first(
    monkeypatch, caplog, name, precision, capability, expected_paths
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(execution_paths, "supports_fusion", lambda _: True)
    spec = PINNED_MODELS[name].with_precision(precision)
    paths = execution_paths.list_paths(spec, SimpleNamespace(), torch.device("cuda"), 1)
    assert "; ".join(path.description for path in paths).startswith(expected_paths)
    assert bool(get_warnings(caplog)) == (precision == "int8" and "INT8" not in expected_paths)
