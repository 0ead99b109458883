"""SigLIP's image tower: a timm ViT without a class token, whose output is pooled by attention.

Shapes in names: B images, T tokens in one, N tokens in all, W width, H heads, K a head's width.
"""

import copy
from types import SimpleNamespace
from typing import Any, cast

import torch
from timm.layers import Attention, AttentionPoolLatent, Mlp, PatchEmbed
from timm.models import vision_transformer
from torch import Tensor, nn

from scanner.models.clip.hidden_features import IMAGE_HIDDEN_FEATURES, HiddenFeatureCollector
from scanner.models.clip.towers import (
    PatchEmbedding,
    PrecisionPolicy,
    copy_layer_norm,
    copy_parameter,
    find_activation,
)


def is_siglip_vit(visual: Any) -> bool:
    """Return whether `SiglipImageTower` computes open_clip's image tower `visual`."""
    trunk: Any = getattr(visual, "trunk", None)
    if type(trunk) is not vision_transformer.VisionTransformer:
        return False
    pool, blocks = trunk.attn_pool, trunk.blocks
    return (
        type(pool) is AttentionPoolLatent
        and type(trunk.patch_embed) is PatchEmbed
        and not trunk.num_prefix_tokens
        and not trunk.dynamic_img_size
        and not [*visual.head.parameters(), *trunk.head.parameters()]
        and all(type(block) is vision_transformer.Block for block in blocks)
        and all(type(block.attn) is Attention for block in blocks)
        and all(type(block.mlp) is Mlp and find_activation(block.mlp.act) for block in blocks)
        and _are_identities(trunk.norm_pre, trunk.fc_norm, pool.q_norm)
        and all(_are_identities(block.ls1, block.attn.q_norm) for block in blocks)
    )


def _are_identities(*modules: Any) -> bool:
    return all(module is None or isinstance(module, nn.Identity) for module in modules)


def _adapt_block(block: Any) -> SimpleNamespace:
    """Return a timm block's layers under the names that they have in an open_clip block."""
    attention, mlp = block.attn, block.mlp
    return SimpleNamespace(
        ln_1=block.norm1,
        ln_2=block.norm2,
        attn=SimpleNamespace(
            num_heads=attention.num_heads,
            in_proj_weight=attention.qkv.weight,
            in_proj_bias=attention.qkv.bias,
            out_proj=attention.proj,
        ),
        mlp=SimpleNamespace(c_fc=mlp.fc1, gelu=mlp.act, c_proj=mlp.fc2),
    )


class AttentionPool(nn.Module):
    """The final LayerNorm, and attention from one learned query, followed by an MLP.

    The query is constant, so it is folded into the key projection, and the value projection is
    applied after the weighted sum. No matrix of W × W is then applied to each token. The layers
    after that sum are in float64, like the projection of `Backbone`.

    As the `TokenPooler` of earlier blocks, it replaces a class token.
    """

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        pool, self.token_count = trunk.attn_pool, trunk.patch_embed.num_patches
        query_HK = pool.q(pool.latent[0, 0]).view(pool.num_heads, -1).double() * pool.scale
        keys_HKW, values_HKW = pool.kv.weight.double().view(2, *query_HK.shape, -1)
        # The key's bias adds the same logit to all tokens, and so has no effect.
        self.keys_WH = copy_parameter(torch.einsum("hk,hkw->wh", query_HK, keys_HKW).float())
        self.values_HKW = copy_parameter(values_HKW)
        self.value_bias = copy_parameter(pool.kv.bias.chunk(2)[1].double())
        self.token_norm = copy_layer_norm(trunk.norm)
        self.out = copy.deepcopy(pool.proj).double()
        self.mlp = copy.deepcopy(nn.Sequential(pool.norm, pool.mlp)).double()

    def forward(self, x_NW: Tensor) -> Tensor:
        x_BW = self.out(self.pool_tokens(x_NW))
        return cast(Tensor, (x_BW + self.mlp(x_BW)).float())

    def pool_tokens(self, x_NW: Tensor) -> Tensor:
        """Return the concatenated outputs of the attention heads, in float64."""
        x_BTW = self.token_norm(x_NW.float()).unflatten(0, (-1, self.token_count))
        sums_BHW = (x_BTW @ self.keys_WH).softmax(1).mT @ x_BTW
        heads_BHK = torch.einsum("bhw,hkw->bhk", sums_BHW.double(), self.values_HKW)
        return heads_BHK.flatten(1) + self.value_bias

    def average_tokens(self, x_NW: Tensor) -> Tensor:
        """Return the mean of each image's tokens."""
        return x_NW.view(-1, self.token_count, x_NW.shape[1]).mean(1, dtype=torch.float32)


class SiglipImageTower(nn.Module):
    """Maps uint8 images to raw embeddings and `IMAGE_HIDDEN_FEATURES`."""

    def __init__(self, model: Any, policy: PrecisionPolicy) -> None:
        super().__init__()
        trunk, self.dtype = model.visual.trunk, policy.dtype
        self.patch_embedding = PatchEmbedding(
            model, trunk.patch_embed.proj, trunk.patch_embed.grid_size, policy
        )
        self.positional_embedding = copy_parameter(trunk.pos_embed)
        # The pooling reads every token of the last block, so that block is like the others.
        self.blocks = nn.ModuleList(
            policy.build_block(_adapt_block(block), index, is_last=False, causal=False)
            for index, block in enumerate(trunk.blocks)
        )
        self.pool = AttentionPool(trunk)

    def forward(self, pixels_BHWC: Tensor) -> Tensor:
        x_BTW = self.patch_embedding(pixels_BHWC).add_(self.positional_embedding)
        x_NW, layout = x_BTW.flatten(0, 1).to(self.dtype), ((len(x_BTW), self.pool.token_count),)
        collector = HiddenFeatureCollector(IMAGE_HIDDEN_FEATURES, len(self.blocks), self.pool)
        for index, block in enumerate(self.blocks):
            collector.record_block_output(index, x_NW := block(x_NW, layout))
        return collector.concat_features(self.pool(x_NW))
