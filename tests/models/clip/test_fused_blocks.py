"""The fused GPU path on the CPU, with torch implementations of its kernels."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from benchmarks.tiny_model import TINY_CONFIG, save_tiny_model
from scanner.models.clip.cuda_encoder import CudaEncoder
from scanner.models.clip.int8 import INT8_MAX, rotate_channels
from scanner.models.clip.linear import FP8, FP8_MAX, Fp8Linear, FusedLinear
from scanner.models.clip.loading import load_open_clip
from scanner.models.clip.open_clip_encoder import OpenClipEncoder
from scanner.models.weights import resolve_model

pytest.importorskip("triton")
CPU = torch.device("cpu")


def apply_layer_norm(x, gain, shift, eps, rotation, dtype):
    y = functional.layer_norm(x.float(), gain.shape, gain, shift, eps)
    if dtype == torch.float16:
        return y.half(), None
    y = y if rotation is None else rotate_channels(y, rotation.float())
    scales = y.abs().amax(1) / (FP8_MAX if dtype == FP8 else INT8_MAX)
    y = y / scales[:, None]
    return (y if dtype == FP8 else y.round()).to(dtype), scales


def apply_linear(x, weight, bias, output, *, column_scales, row_scales=None, **epilogue):
    assert x.dtype == weight.dtype
    y = x.float() @ weight.float().T * (1 if row_scales is None else row_scales[:, None])
    y = y * (1 if column_scales is None else column_scales) + bias
    if epilogue.get("activation") == "quick_gelu":
        y = y * torch.sigmoid(1.702 * y) * epilogue["output_scale"]
    output.copy_(y + output if epilogue.get("accumulate") else y)


def apply_attention(qkv, length, causal, dtype, output_scale):
    q, k, v = qkv.float().view(len(qkv) // length, length, 3, -1, 64).permute(2, 0, 3, 1, 4)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return (output_scale * heads.transpose(1, 2).reshape(len(qkv), -1)).to(dtype)


@pytest.mark.parametrize(
    ("precision", "min_error", "max_error"),
    [("float16", 0, 0.002), ("int8", 0.002, 0.02), ("fp8", 0.02, 0.08)],
)
def test_fused_blocks_match_open_clip(tmp_path, monkeypatch, precision, min_error, max_error):
    from scanner.models.clip import fused_blocks

    for kernel in (apply_layer_norm, apply_linear, apply_attention):
        monkeypatch.setattr(fused_blocks, kernel.__name__, kernel)
    vision = TINY_CONFIG["vision_cfg"] | {"width": 128, "head_width": 64}
    text = TINY_CONFIG["text_cfg"] | {"width": 64, "heads": 1}
    directory = save_tiny_model(tmp_path, vision_cfg=vision, text_cfg=text)
    model, _, tokenizer = load_open_clip(resolve_model(str(directory)))
    float16 = fused_blocks.FusedPolicy(torch.float16, FusedLinear, FusedLinear, device=CPU)
    statistics = torch.stack([torch.rand(3, 2, 128) / 4, 1 + torch.rand(3, 2, 128)], 2)
    changes = {
        "float16": {},
        "int8": {"calibration": statistics},
        "fp8": {"low_precision_linear": Fp8Linear},
    }
    image_policy = replace(float16, **changes[precision])
    encoders = CudaEncoder(model, CPU, image_policy, float16, 4), OpenClipEncoder(model, CPU, 2)

    pixels = torch.randint(256, (6, 32, 32, 3), dtype=torch.uint8)
    actual, expected = (encoder.encode_images(pixels)() for encoder in encoders)
    assert min_error < (actual - expected).norm() / expected.norm() < max_error
    tokens = tokenizer(["cat " * 50, "a dog", "red " * 20])
    actual, expected = (encoder.encode_captions(tokens)() for encoder in encoders)
    assert (actual - expected).norm() / expected.norm() < 0.002
