"""The architectures that have an optimized path and hidden features: OpenAI's ViTs, and SigLIP."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import open_clip
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor, nn

from scanner.models.clip.siglip_tower import AttentionPool, SiglipImageTower, is_siglip_vit
from scanner.models.clip.towers import ImageTower, PrecisionPolicy, TextTower


class Architecture(NamedTuple):
    """The parts of an open_clip model that the encoders use.

    Attributes:
        image_blocks: The image tower's transformer blocks.
        text_blocks: The text tower's.
        image_token_count: The length of an image's sequence.
        embedding_size: The number of leading columns of a tower's output that are the embedding.
        is_causal: Whether a caption's embedding is independent of the padding after it.
        build_image_tower: Returns the optimized image tower.
        build_text_tower: Returns the optimized text tower.
        build_attention_pool: Returns the image tower's pooling. None if it has a class token.
    """

    image_blocks: Sequence[nn.Module]
    text_blocks: Sequence[nn.Module]
    image_token_count: int
    embedding_size: int
    is_causal: bool
    build_image_tower: Callable[[PrecisionPolicy], nn.Module]
    build_text_tower: Callable[[PrecisionPolicy], TextTower]
    build_attention_pool: Callable[[], AttentionPool] | None = None


def find_architecture(model: Any) -> Architecture | None:
    """Return the architecture of an open_clip model, or None if only open_clip can run it."""
    if _is_openai_vit(model):
        return Architecture(
            image_blocks=model.visual.transformer.resblocks,
            text_blocks=model.transformer.resblocks,
            image_token_count=len(model.visual.positional_embedding),
            embedding_size=model.text_projection.shape[1],
            is_causal=True,
            build_image_tower=lambda policy: ImageTower(model, policy),
            build_text_tower=lambda policy: TextTower(model, policy),
        )
    if _is_siglip(model):
        trunk, text = model.visual.trunk, model.text
        return Architecture(
            image_blocks=trunk.blocks,
            text_blocks=text.transformer.resblocks,
            image_token_count=trunk.patch_embed.num_patches,
            embedding_size=text.text_projection.out_features,
            is_causal=False,
            build_image_tower=lambda policy: SiglipImageTower(model, policy),
            build_text_tower=lambda policy: TextTower(text, policy),
            build_attention_pool=lambda: AttentionPool(trunk),
        )
    return None


def get_architecture(model: Any) -> Architecture:
    """Return the result of `find_architecture`, which must not be None."""
    architecture = find_architecture(model)
    assert architecture, f"a {type(model).__name__} of this structure has no optimized path"
    return architecture


def _is_openai_vit(model: Any) -> bool:
    return (
        type(model) is open_clip.CLIP
        and type(model.visual) is VisionTransformer
        and model.visual.attn_pool is None
        and model.visual.pool_type == "tok"
        and model.text_pool_type == "argmax"
        and model.attn_mask is not None
        and isinstance(model.text_projection, Tensor)
        and _has_plain_blocks(model.visual)
        and _has_plain_blocks(model)
    )


def _is_siglip(model: Any) -> bool:
    return (
        type(model) is open_clip.CustomTextCLIP
        and model.logit_bias is not None  # so its family is "siglip", which the identity records
        and is_siglip_vit(model.visual)
        and type(text := model.text) is TextTransformer
        and text.pool_type == "last"
        and text.attn_mask is None
        and text.cls_emb is None
        and not text.use_pad_mask
        and isinstance(text.text_projection, nn.Linear)
        and _has_plain_blocks(text)
    )


def _has_plain_blocks(tower: Any) -> bool:
    return all(
        type(block) is ResidualAttentionBlock and isinstance(block.ls_1, nn.Identity)
        for block in tower.transformer.resblocks
    )
