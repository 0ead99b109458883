"""The ways to run a model on a device, from the fastest to the slowest."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanner.models.clip.cpu_encoder import CpuEncoder
from scanner.models.clip.cpu_int8 import CpuInt8Policy, has_cpu_int8
from scanner.models.clip.cuda_encoder import CudaEncoder
from scanner.models.clip.encoder import Encoder
from scanner.models.clip.int8 import load_calibration
from scanner.models.clip.linear import (
    Bfloat16Linear,
    Fp8Linear,
    FusedLinear,
    has_cpu_bfloat16,
    select_float32_linear,
)
from scanner.models.clip.towers import PrecisionPolicy, supports_fusion
from scanner.models.weights import ModelSpec

logger = logging.getLogger(__name__)

# The largest relative error of a raw embedding. Each is about five times the usual rounding.
TOLERANCE, ROUNDED_TOLERANCE, FP8_TOLERANCE = 0.01, 0.05, 0.4
CPU_INT8_NOISE_MARGIN = 1.6  # measured on 32×32 images, screenshots and documents
FUSED_CAPABILITY = 9  # Hopper, whose instructions the Triton kernels use
INT8_MODELS = ("ViT-B-32", "ViT-L-14")  # those with a calibration
# With `--precision auto`, a path is used only where its scores have been measured.
AUTO_INT8_MODELS: dict[str, tuple[str, ...]] = {"cpu": ("ViT-B-32",), "cuda": ()}
FUSED_PRECISIONS = ("int8", "fp8")


class EncoderPath(NamedTuple):
    """One way to run a model. `tolerance` bounds the relative error of its raw embeddings."""

    description: str
    build_encoder: Callable[[Any], Encoder]  # from open_clip's model
    tolerance: float = TOLERANCE
    # Set if the path is disabled when its whitened rounding errors are too large. It is the
    # factor by which the errors of unusual images may exceed those of the probe images.
    noise_margin: float | None = None


def list_paths(
    spec: ModelSpec, model: Any, device: torch.device, thread_count: int
) -> list[EncoderPath]:
    """Return the optimized paths that `spec.precision` allows, fastest first.

    Args:
        spec: The model's weights and precision.
        model: An open_clip model that has an `Architecture`.
        device: The device to run on.
        thread_count: The number of threads of a CPU path.
    """
    is_auto_int8 = spec.precision == "auto" and spec.name in AUTO_INT8_MODELS[device.type]
    is_calibrated = spec.allows_approximations and spec.name in INT8_MODELS
    use_int8 = is_calibrated and (spec.precision == "int8" or is_auto_int8)
    if device.type == "cuda":
        paths = _list_gpu_paths(spec, model, device, use_int8)
    else:
        paths = _list_cpu_paths(spec, model, thread_count, use_int8)
    if spec.precision == "int8" and "INT8" not in paths[0].description:
        logger.warning(
            "A worker ignores --precision int8, which needs %s on a Hopper GPU or an x86 CPU.",
            " or ".join(INT8_MODELS),
        )
    return paths


def _list_cpu_paths(
    spec: ModelSpec, model: Any, thread_count: int, use_int8: bool
) -> list[EncoderPath]:
    def create_path(description: str, policy: PrecisionPolicy, *limits: float) -> EncoderPath:
        build = partial(CpuEncoder, thread_count=thread_count, image_policy=policy)
        return EncoderPath(description, build, *limits)

    linear_type = select_float32_linear()
    float32 = PrecisionPolicy(torch.float32, linear_type, linear_type)
    if spec.precision == "fp8":
        fp8 = replace(float32, low_precision_linear=Fp8Linear)
        return [create_path("FP8 and float32", fp8, FP8_TOLERANCE)]
    float32_path = create_path("float32", float32)
    if (
        spec.allows_approximations
        and has_cpu_bfloat16()
        and not (use_int8 and spec.precision == "int8")
    ):
        bfloat16 = replace(float32, low_precision_linear=Bfloat16Linear)
        return [create_path("bfloat16 and float32", bfloat16, ROUNDED_TOLERANCE, 1.0), float32_path]
    if use_int8 and has_cpu_int8():
        token_count = len(model.visual.positional_embedding)
        int8 = CpuInt8Policy(
            torch.float32,
            linear_type,
            linear_type,
            calibration=load_calibration(spec),
            token_count=token_count,
        )
        limits = ROUNDED_TOLERANCE, CPU_INT8_NOISE_MARGIN
        return [create_path("INT8 and float32", int8, *limits), float32_path]
    return [float32_path]


def _list_gpu_paths(
    spec: ModelSpec, model: Any, device: torch.device, use_int8: bool
) -> list[EncoderPath]:
    if spec.precision == "float32":
        return []
    is_fp8 = spec.precision == "fp8"
    name, tolerance = ("FP8 and float16", FP8_TOLERANCE) if is_fp8 else ("float16", TOLERANCE)

    def build_encoder(kernels: str, model: Any, calibration: Tensor | None = None) -> Encoder:
        backend = "inductor" if kernels == "compiled" else None
        text_policy = PrecisionPolicy(torch.float16, FusedLinear, FusedLinear, backend)
        if kernels == "fused":
            from scanner.models.clip.fused_blocks import FusedPolicy

            text_policy = FusedPolicy(torch.float16, FusedLinear, FusedLinear, device=device)
        linear_type = Fp8Linear if is_fp8 else FusedLinear
        image_policy = replace(
            text_policy, low_precision_linear=linear_type, calibration=calibration
        )
        return CudaEncoder(model, device, image_policy, text_policy)

    can_fuse = (
        spec.precision in FUSED_PRECISIONS
        and torch.cuda.get_device_capability(device)[0] == FUSED_CAPABILITY
        and supports_fusion(model)
    )
    paths = [
        EncoderPath(f"{name}, {kernels}", partial(build_encoder, kernels), tolerance)
        for kernels in ["fused"] * can_fuse + ["compiled", "eager"]
    ]
    if use_int8 and can_fuse:
        build_int8 = partial(build_encoder, "fused", calibration=load_calibration(spec))
        paths.insert(0, EncoderPath("INT8 and float16, fused", build_int8, ROUNDED_TOLERANCE, 1.0))
    return paths
