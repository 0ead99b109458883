"""Edge cases of the reduced-precision linear layers."""

import pytest
import torch

from scanner.models.clip.linear import Bfloat16Linear, Fp8Linear, has_cpu_bfloat16


def test_fp8_linear_handles_zeros_and_values_near_float16_max():
    weight = torch.full((16, 4096), 1e-4)
    x_NW = torch.tensor([[0.0], [60_000], [1e-3]]).expand(3, 4096)
    actual = Fp8Linear(weight, None).half()(x_NW.half())
    torch.testing.assert_close(actual.float(), x_NW @ weight.T, rtol=0.01, atol=0)


@pytest.mark.skipif(not has_cpu_bfloat16(), reason="needs AVX-512 BF16")
def test_bfloat16_linear_keeps_bias_in_float32():
    """The rounding error of a bias is the same for every token, so it would accumulate."""
    layer = Bfloat16Linear(-torch.eye(64), torch.full((64,), 1 + 2**-10))
    assert (layer(torch.ones(16, 64)) == 2**-10).all()
