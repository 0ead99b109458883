"""The Triton kernels against torch. Run with `pytest -m gpu`.

`test_interpreter.py` also runs them on the CPU, in Triton's interpreter.
"""

import os
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from scanner.models.clip.execution_paths import FUSED_CAPABILITY
from scanner.models.clip.int8 import build_rotation, rotate_channels
from scanner.models.clip.linear import FP8

pytestmark = pytest.mark.gpu
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ROW_COUNT = 131 if IS_INTERPRETED else 20_031  # fills no tile evenly
TOLERANCES = {torch.float16: 1e-3, torch.int8: 0.01, FP8: 0.04}


@pytest.fixture(autouse=True)
def _require_hopper_or_interpreter(monkeypatch, request):
    if IS_INTERPRETED:
        parameters = request.node.callspec.params
        if parameters["dtype"] == FP8 or parameters.get("epilogue") in ("quick_gelu", "residual"):
            pytest.skip("the interpreter misrounds FP8, and has no PTX and no atomic copy")
        properties = SimpleNamespace(multi_processor_count=2)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    elif not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != FUSED_CAPABILITY:
        pytest.skip("needs a Hopper GPU, and pytest -m gpu")
    torch.manual_seed(0)


def generate_normal(*shape):
    return torch.randn(shape, device="cpu" if IS_INTERPRETED else "cuda")


def assert_rows_close(actual, expected, tolerance):
    assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("width", [768, 1_024])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_layer_norm_matches_torch(width, dtype):
    from scanner.models.clip.kernels.layer_norm import apply_layer_norm

    x, gain, shift = (3 + generate_normal(ROW_COUNT, width)).half(), *generate_normal(2, width)
    expected, rotation = functional.layer_norm(x.float(), [width], gain, shift), None
    if dtype == torch.int8:
        rotation = build_rotation(x.device).half()
        expected = rotate_channels(expected, rotation.float())
    output, scales = apply_layer_norm(x, gain, shift, 1e-5, rotation, dtype)
    actual = output if scales is None else output.float() * scales[:, None]
    assert_rows_close(actual, expected, 1.3 * TOLERANCES[dtype])


@pytest.mark.parametrize("epilogue", ["none", "quick_gelu", "gelu", "residual"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_linear_matches_torch(dtype, epilogue):
    from scanner.models.clip.kernels.linear import apply_linear

    x, weight = ((20 * generate_normal(n, 512)).clamp(-99, 99).to(dtype) for n in (ROW_COUNT, 768))
    bias, output = generate_normal(768), generate_normal(ROW_COUNT, 768).half()
    row_scales, column_scales = (0.01 + generate_normal(n).abs() / 200 for n in (ROW_COUNT, 768))
    y = x.float() @ weight.float().T * row_scales[:, None] * column_scales + bias
    expected = {
        "none": y,
        "quick_gelu": y * torch.sigmoid(1.702 * y),
        "gelu": functional.gelu(y),
        "residual": y + output,
    }[epilogue]
    options = {"accumulate": True} if epilogue == "residual" else {"activation": epilogue}
    apply_linear(
        x, weight, bias, output, row_scales=row_scales, column_scales=column_scales, **options
    )
    assert_rows_close(output, expected, 2e-3)


@pytest.mark.parametrize(
    ("length", "causal"), [(257, False), (197, False), (50, False), (16, True), (77, True)]
)
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_attention_matches_torch(length, causal, dtype):
    from scanner.models.clip.kernels.attention import apply_attention

    qkv = (2 * generate_normal(2 * length, 3 * 128)).half()
    q, k, v = qkv.float().view(2, length, 3, 2, 64).permute(2, 0, 3, 1, 4)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    expected = 4 * heads.transpose(1, 2).reshape(2 * length, -1)
    assert_rows_close(apply_attention(qkv, length, causal, dtype, 4.0), expected, TOLERANCES[dtype])
