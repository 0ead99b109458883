"""Loads an open_clip model, and wraps its forward pass and its pixel normalization."""

from typing import Any, cast

import open_clip
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scanner.errors import RefusedError, describe_error
from scanner.models.clip.tokenization import SubwordTokenizer
from scanner.models.families import get_text_config, uses_subword_tokenizer
from scanner.models.weights import ModelSpec, locate_tokenizer, locate_weights, read_model_config


class _SkipWeightInitialization(TorchFunctionMode):
    """Skips the random initialization of weights, which the checkpoint overwrites."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def load_open_clip(spec: ModelSpec) -> tuple[Any, Any, Any]:
    """Load the weights of `spec` on the CPU, in float32 whatever `spec.precision` is.

    Returns:
        open_clip's model, frozen and in evaluation mode, its image transform and its tokenizer.

    Raises:
        RefusedError: The weights cannot be located or loaded.
    """
    path, tokenizer_directory = locate_weights(spec), locate_tokenizer(spec)
    model_config = read_model_config(spec)
    name, options = f"local-dir:{path.parent if spec.file else path}", {}
    if spec.architecture:
        config = open_clip.get_pretrained_cfg(spec.architecture, spec.tag)
        name = spec.architecture
        # When `pretrained` is a path instead of a tag, open_clip does not apply the tag's config.
        options = {
            "pretrained": str(path),
            "force_quick_gelu": config.get("quick_gelu", False),
            **{
                f"image_{field}": config.get(field)
                for field in ("mean", "std", "interpolation", "resize_mode")
            },
        }
    try:
        with _SkipWeightInitialization():
            model, _, transform = open_clip.create_model_and_transforms(
                name, require_pretrained=True, **options
            )
        if tokenizer_directory and uses_subword_tokenizer(model_config):
            tokenizer = SubwordTokenizer(tokenizer_directory, get_text_config(model_config))
        else:
            tokenizer = open_clip.get_tokenizer(name)
    except Exception as error:  # open_clip raises arbitrary types for a bad config or checkpoint
        raise RefusedError(f"Cannot load the model {spec.name}: {describe_error(error)}") from error
    return model.eval().requires_grad_(False), transform, tokenizer


def embed_images(model: Any, inputs_BCHW: Tensor) -> Tensor:
    """Return the raw embeddings of open_clip's `model`. By default, CoCa would normalize them."""
    return cast(Tensor, model.encode_image(inputs_BCHW, normalize=False))


def embed_tokens(model: Any, tokens_BT: Tensor) -> Tensor:
    """Return the raw caption embeddings of open_clip's `model`, likewise."""
    return cast(Tensor, model.encode_text(tokens_BT, normalize=False))


class PixelNormalizer(torch.nn.Module):
    """Converts channels-last uint8 pixels to floats, standardized as in the model's training.

    Args:
        model: open_clip's model.
        pixel_count: The number of RGB pixels in the input's last dimension. A longer dimension
            vectorizes better.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, pixel_count: int = 1) -> None:
        super().__init__()
        config = open_clip.get_model_preprocess_cfg(model)
        self.register_buffer("mean", torch.tensor(config["mean"]).repeat(pixel_count) * 255)
        self.register_buffer("std", torch.tensor(config["std"]).repeat(pixel_count) * 255)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean).div_(self.std)
