"""The self-check of an execution path, and the fallback to the next one."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.tiny_model import save_tiny_model
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.models.clip.cpu_encoder import CpuEncoder
from scanner.models.clip.cpu_int8 import has_cpu_int8
from scanner.models.clip.embedder import Embedder
from scanner.models.clip.execution_paths import EncoderPath
from scanner.models.clip.open_clip_encoder import OpenClipEncoder
from scanner.models.weights import PINNED_MODELS
from tests.models.support import CPU, build_test_batch, create_embedder, get_warnings, load_model


def patch_image_outputs(monkeypatch, transform):
    """Make `CpuEncoder` apply `transform` to its image outputs."""
    encode_images = CpuEncoder.encode_images

    def encode_and_transform(encoder, pixels):
        return lambda: transform(encode_images(encoder, pixels)())

    monkeypatch.setattr(CpuEncoder, "encode_images", encode_and_transform)


@pytest.mark.parametrize(
    ("transform", "expected_warning"),
    [
        (lambda x: x * 1.02, "differ from open_clip's float32 by 2.0%"),
        (lambda x: x * torch.nan, "differ from open_clip's float32"),
        (lambda x: x.view(7, 11), "the path (float32) failed with RuntimeError"),
    ],
)
def test_incorrect_path_falls_back_to_open_clip(
    tiny_model, monkeypatch, caplog, transform, expected_warning
):
    patch_image_outputs(monkeypatch, transform)
    assert isinstance(create_embedder(tiny_model).encoder, OpenClipEncoder)
    assert expected_warning in get_warnings(caplog)[0]


def test_programming_error_in_a_path_propagates(tiny_model, monkeypatch):
    patch_image_outputs(monkeypatch, lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        create_embedder(tiny_model)


def test_failing_path_falls_back_by_one_step(tiny_model, monkeypatch, caplog):
    def fail_to_compile(model):
        raise RuntimeError("Failed to find C compiler")

    eager = EncoderPath("eager", lambda model: CpuEncoder(model, 1))
    paths = [EncoderPath("compiled", fail_to_compile), eager, eager._replace(description="slow")]
    monkeypatch.setattr("scanner.models.clip.embedder.list_paths", lambda *_: paths)
    assert create_embedder(tiny_model).description == "eager"
    assert get_warnings(caplog) == [
        "A worker is on a slower path (eager): the path (compiled) failed with RuntimeError: "
        "Failed to find C compiler."
    ]


def test_error_that_only_whitening_amplifies_causes_a_fallback(tiny_model, monkeypatch, caplog):
    def compute_amplified_norms(x):
        return np.linalg.norm(x - x.astype(np.float16), axis=1) * 1e4 + 1

    whitenings = {"image": SimpleNamespace(compute_norms=compute_amplified_norms)}
    exact_embedder = create_embedder(tiny_model)
    assert exact_embedder.verify_path(whitenings)
    assert (type(exact_embedder.encoder), get_warnings(caplog)) == (CpuEncoder, [])

    patch_image_outputs(monkeypatch, lambda x: x.half().float())
    rounding_embedder = create_embedder(tiny_model)
    assert get_warnings(caplog) == []
    assert not rounding_embedder.verify_path(whitenings)
    assert isinstance(rounding_embedder.encoder, OpenClipEncoder)
    assert "whitened norms differ" in get_warnings(caplog)[0]


def test_unsupported_architecture_runs_on_open_clip(tmp_path, caplog):
    resnet = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "head_width": 8}
    embedder = create_embedder(save_tiny_model(tmp_path, vision_cfg=resnet))
    pixels, _, expected, _ = build_test_batch(*load_model(tmp_path), 3)
    torch.testing.assert_close(embedder.encoder.encode_images(pixels)(), expected)
    assert "no fast path" in get_warnings(caplog)[0]


@pytest.mark.slow
@pytest.mark.skipif(not has_cpu_int8(), reason="needs AVX2")
def test_reduced_precision_falls_back_to_float32_if_whitening_amplifies_it(caplog):
    embedder = Embedder(PINNED_MODELS["ViT-B-32"], CPU, 2)
    whitening = Reference.load(BUILTIN_REFERENCE).whitenings["image"]
    assert embedder.verify_path({"image": whitening})
    assert embedder.description != "float32"
    assert not embedder.verify_path({"image": replace(whitening, matrix=50 * whitening.matrix)})
    assert (embedder.description, embedder.rounding_errors) == ("float32", None)
    assert ["would change" in warning for warning in get_warnings(caplog)] == [True]
