"""INT8's conditioning, and its layer for a CPU."""

import pytest
import torch
from torch.nn import functional

from scanner.models.clip.cpu_int8 import Int8NormLinear, has_cpu_int8
from scanner.models.clip.execution_paths import INT8_MODELS
from scanner.models.clip.int8 import (
    NormLinear,
    build_rotation,
    condition_for_int8,
    load_calibration,
    rotate_channels,
)
from scanner.models.weights import PINNED_MODELS

WIDTH, TOKEN_COUNT, EPS = 256, 10, 1e-5
needs_int8 = pytest.mark.skipif(not has_cpu_int8(), reason="needs AVX2")


@pytest.fixture
def layer():
    """A layer with an outlier channel, as CLIP's have."""
    torch.manual_seed(0)
    gain, shift = 1 + torch.rand(WIDTH), torch.randn(WIDTH) / 10
    gain[7], shift[7] = 30, 50
    return NormLinear(gain, shift, torch.randn(96, WIDTH) / 16, torch.randn(96))


def apply_norm(x, layer):
    return functional.layer_norm(x.to(layer.gain), [WIDTH], layer.gain, layer.shift, EPS)


def compute_row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / (expected - expected.mean(0)).norm(dim=1)


def test_conditioning_preserves_outputs_for_any_statistics(layer):
    x, statistics = torch.randn(40, WIDTH), torch.rand(2, WIDTH)
    statistics[1, :3] = 0
    conditioned = condition_for_int8(layer, statistics)
    rotated = rotate_channels(apply_norm(x, conditioned), build_rotation(x.device))
    expected = functional.linear(apply_norm(x, layer), layer.weight, layer.bias)
    actual = functional.linear(rotated, conditioned.weight, conditioned.bias)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=1e-4)


@needs_int8
def test_int8_layer_is_accurate_despite_an_outlier_and_exact_for_class_tokens(layer):
    x = torch.randn(4 * TOKEN_COUNT, WIDTH)
    normalized = apply_norm(x, layer)
    conditioned = condition_for_int8(layer, torch.stack([normalized.mean(0), normalized.std(0)]))
    int8_layer = Int8NormLinear(conditioned, EPS, TOKEN_COUNT)
    actual = int8_layer(x)
    errors = compute_row_errors(actual, functional.linear(normalized, layer.weight, layer.bias))
    assert errors[::TOKEN_COUNT].max() < 1e-5
    assert 1e-3 < errors.median() < 0.01
    assert torch.equal(
        int8_layer(x[TOKEN_COUNT:][:TOKEN_COUNT]), actual[TOKEN_COUNT:][:TOKEN_COUNT]
    )


@needs_int8
def test_int8_products_do_not_saturate_when_all_operands_are_at_their_peak():
    ones = torch.ones(WIDTH)
    shift = rotate_channels(ones[None], build_rotation(ones.device).float())[0]  # rotates to ones
    layer = NormLinear(0 * ones, shift, torch.stack([ones, -ones]), torch.zeros(2))
    actual = Int8NormLinear(layer, EPS, TOKEN_COUNT)(torch.randn(TOKEN_COUNT, WIDTH))
    expected = torch.tensor([1.0, -1.0]).expand(TOKEN_COUNT, 2) * WIDTH
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("name", INT8_MODELS)
def test_each_int8_model_has_a_calibration(name):
    statistics = load_calibration(PINNED_MODELS[name])
    assert statistics.shape == {"ViT-B-32": (12, 2, 2, 768), "ViT-L-14": (24, 2, 2, 1_024)}[name]
    assert statistics.isfinite().all()
