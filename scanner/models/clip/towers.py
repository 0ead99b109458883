"""CLIP's two transformers, reduced to the computation that the embedding depends on.

Sequences are packed into one matrix, so captions of any length share the linear layers without
padding. The last block computes only the pooled token after attention. Each row of a tower's
output is the raw embedding followed by the hidden features. SigLIP shares the text tower.

Shapes in names: B sequences, T tokens in one, N tokens in all, W width, D embedding size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from open_clip.transformer import QuickGELU, VisionTransformer
from timm.layers import GELU, GELUTanh
from torch import Tensor, nn
from torch.nn import functional

from scanner.models.clip.hidden_features import (
    IMAGE_HIDDEN_FEATURES,
    TEXT_HIDDEN_FEATURES,
    HiddenFeatureCollector,
    HiddenFeatureSpec,
    IndexPooler,
    SequenceLayout,
)
from scanner.models.clip.linear import Activation, LinearType
from scanner.models.clip.loading import PixelNormalizer


@dataclass(frozen=True)
class PrecisionPolicy:
    """The data type and the kernels of a tower.

    Attributes:
        dtype: The type of the residual stream.
        high_precision_linear: For the layers whose rounding affects the embedding most.
        low_precision_linear: For all other layers. It may round more coarsely than `dtype`.
        compile_backend: The backend of `torch.compile`, or None to run eagerly.
        calibration: The statistics from `int8.load_calibration`, for subclasses that use INT8.
    """

    dtype: torch.dtype
    high_precision_linear: LinearType
    low_precision_linear: LinearType
    compile_backend: str | None = None
    calibration: Tensor | None = None

    def build_block(self, source: Any, index: int, *, is_last: bool, causal: bool) -> nn.Module:
        """Return a module with the interface of `Block`.

        Args:
            source: The open_clip block that the module computes.
            index: The block's index in its tower.
            is_last: Whether it is the tower's last block.
            causal: Whether a token attends only to itself and earlier tokens.
        """
        linear_type = self.high_precision_linear if is_last else self.low_precision_linear
        block = Block(source, self.low_precision_linear, linear_type, causal=causal)
        block.to(self.dtype)
        if self.compile_backend and not is_last:
            # All blocks share one compiled graph, which keeps a worker's startup short.
            block.compile(backend=self.compile_backend, dynamic=False, fullgraph=True)
        return block


def supports_fusion(model: Any) -> bool:
    """Return whether the Triton kernels handle the widths and lengths of both towers."""
    return isinstance(model.visual, VisionTransformer) and all(
        len(tower.positional_embedding) <= 257
        and get_activation(block) != "tanh_gelu"
        and block.attn.head_dim == 64
        and not any(width % 256 for width in block.mlp.c_fc.weight.shape)
        for tower in (model.visual, model)
        for block in tower.transformer.resblocks
    )


def find_activation(module: Any) -> Activation | None:
    """Return the name of an activation module of open_clip or timm, if a linear layer has it."""
    if isinstance(module, QuickGELU):
        return "quick_gelu"
    if isinstance(module, GELUTanh):
        return "tanh_gelu"
    if isinstance(module, nn.GELU | GELU):
        return "tanh_gelu" if getattr(module, "approximate", None) == "tanh" else "gelu"
    return None


def get_activation(block: Any) -> Activation:
    """Return the activation of an open_clip block's MLP."""
    activation = find_activation(block.mlp.gelu)
    assert activation, f"no linear layer has the activation {block.mlp.gelu}"
    return activation


def copy_layer_norm(source: Any) -> nn.Module:
    """Copy a LayerNorm, so that a change of its type or device does not affect `source`."""
    if isinstance(source, nn.Identity):
        return source
    norm = nn.LayerNorm(source.normalized_shape, source.eps)
    norm.load_state_dict(source.state_dict())
    return norm.requires_grad_(False)


def copy_parameter(tensor: Tensor) -> nn.Parameter:
    """Return a frozen copy of `tensor`."""
    return nn.Parameter(tensor.clone(), requires_grad=False)


class Block(nn.Module):
    """A pre-norm transformer block: attention, then an MLP, each with a residual connection.

    Args:
        source: The open_clip block that supplies the weights.
        qkv_type: The class of the query, key and value projection.
        linear_type: The class of the other three linear layers.
        causal: Whether a token attends only to itself and earlier tokens.
    """

    def __init__(
        self, source: Any, qkv_type: LinearType, linear_type: LinearType, *, causal: bool
    ) -> None:
        super().__init__()
        attention, mlp = source.attn, source.mlp
        self.head_count, self.causal = attention.num_heads, causal
        self.attention_norm = copy_layer_norm(source.ln_1)
        self.mlp_norm = copy_layer_norm(source.ln_2)
        self.qkv = qkv_type(attention.in_proj_weight, attention.in_proj_bias)
        self.out = linear_type(attention.out_proj.weight, attention.out_proj.bias)
        self.up, self.down = linear_type.build_mlp(mlp.c_fc, get_activation(source), mlp.c_proj)

    def forward(self, x_NW: Tensor, layout: SequenceLayout, keep_B: Tensor | None = None) -> Tensor:
        """Return the output of every token, or only of the tokens at the indices `keep_B`."""
        attended_NW = self._apply_attention(self.qkv(self.attention_norm(x_NW)), layout)
        if keep_B is not None:
            x_NW, attended_NW = x_NW[keep_B], attended_NW[keep_B]
        x_NW = self.out(attended_NW, x_NW)
        return cast(Tensor, self.down(self.up(self.mlp_norm(x_NW)), x_NW))

    def _apply_attention(self, qkv: Tensor, layout: SequenceLayout) -> Tensor:
        outputs, start = [], 0
        for count, length in layout:
            group = qkv[start : (start := start + count * length)]
            q, k, v = group.view(count, length, 3, self.head_count, -1).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
            outputs.append(heads.transpose(1, 2).reshape(count * length, -1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class Backbone(nn.Module):
    """The blocks in `policy.dtype`, then the final LayerNorm and the projection in float64.

    Whitening amplifies the embedding's rounding errors about 1,000 times, hence float64.
    """

    def __init__(
        self,
        transformer: Any,
        norm: Any,
        projection: Tensor | nn.Linear,
        policy: PrecisionPolicy,
        feature_specs: Sequence[HiddenFeatureSpec],
        *,
        causal: bool,
    ) -> None:
        super().__init__()
        self.dtype, self._feature_specs = policy.dtype, feature_specs
        sources = transformer.resblocks
        self.blocks = nn.ModuleList(
            policy.build_block(source, index, is_last=source is sources[-1], causal=causal)
            for index, source in enumerate(sources)
        )
        self.norm = copy_layer_norm(norm).double()
        self.projection_bias = None
        if isinstance(projection, nn.Linear):
            self.projection_bias = copy_parameter(projection.bias.double())
            projection = projection.weight.T
        self.projection = copy_parameter(projection.double())

    def forward(self, x_NW: Tensor, layout: SequenceLayout, pooled_indices_B: Tensor) -> Tensor:
        """Return the embedding of each token in `pooled_indices_B`, and the hidden features."""
        *hidden_blocks, last_block = self.blocks
        x_NW, sequence_count = x_NW.to(self.dtype), len(pooled_indices_B)
        collector = HiddenFeatureCollector(
            self._feature_specs, len(self.blocks), IndexPooler(layout, pooled_indices_B)
        )
        for index, block in enumerate(hidden_blocks):
            collector.record_block_output(index, x_NW := block(x_NW, layout))
        # A single row selects another kernel, which rounds differently. It is duplicated, since
        # a score must not depend on the batch size.
        keep_B = pooled_indices_B.expand(max(sequence_count, 2))
        x_BW = last_block(x_NW, layout, keep_B)[:sequence_count]
        embeddings_BD = self.norm(x_BW.double()) @ self.projection
        if self.projection_bias is not None:
            embeddings_BD += self.projection_bias
        return collector.concat_features(embeddings_BD.float())


class PatchEmbedding(nn.Module):
    """Normalizes uint8 crops, and applies the patch convolution `source` as a linear layer."""

    def __init__(
        self, model: Any, source: Any, grid_size: tuple[int, int], policy: PrecisionPolicy
    ) -> None:
        super().__init__()
        self.grid_size, self.patch_size, self.dtype = grid_size, source.kernel_size, policy.dtype
        self.normalizer = PixelNormalizer(model, math.prod(self.patch_size))
        weight = source.weight.permute(0, 2, 3, 1).flatten(1)  # channels last
        self.linear = policy.high_precision_linear(weight, source.bias).to(policy.dtype)

    def forward(self, pixels_BHWC: Tensor) -> Tensor:
        """Return the float32 embedding of each patch of each crop."""
        count, (rows, columns), (height, width) = len(pixels_BHWC), self.grid_size, self.patch_size
        grid_pixels = pixels_BHWC[:, : rows * height, : columns * width]
        patches = grid_pixels.reshape(count, rows, height, columns, width, 3).transpose(2, 3)
        inputs = self.normalizer(patches.reshape(count * rows * columns, -1))
        x_NW: Tensor = self.linear(inputs.to(self.dtype))
        return x_NW.view(count, rows * columns, -1).float()


class ImageTower(nn.Module):
    """Maps uint8 crops to raw embeddings and `IMAGE_HIDDEN_FEATURES`."""

    def __init__(self, model: Any, policy: PrecisionPolicy) -> None:
        super().__init__()
        visual = model.visual
        self.token_count = len(visual.positional_embedding)
        self.patch_embedding = PatchEmbedding(model, visual.conv1, visual.grid_size, policy)
        self.class_token = copy_parameter(visual.class_embedding)
        self.positional_embedding = copy_parameter(visual.positional_embedding)
        self.norm = copy_layer_norm(visual.ln_pre)
        self.backbone = Backbone(
            visual.transformer,
            visual.ln_post,
            visual.proj,
            policy,
            IMAGE_HIDDEN_FEATURES,
            causal=False,
        )

    def forward(self, pixels_BHWC: Tensor) -> Tensor:
        count, x_BTW = len(pixels_BHWC), self.patch_embedding(pixels_BHWC)
        x_BTW = torch.cat([self.class_token.expand(count, 1, -1), x_BTW], dim=1)
        x_NW = self.norm(x_BTW.add_(self.positional_embedding)).flatten(0, 1)
        pooled_indices_B = torch.arange(count, device=x_NW.device) * self.token_count
        return cast(Tensor, self.backbone(x_NW, ((count, self.token_count),), pooled_indices_B))


class TextTower(nn.Module):
    """Maps token ids to raw embeddings and `TEXT_HIDDEN_FEATURES`.

    Args:
        source: The open_clip module that has the text tower's layers.
        policy: The data type and the kernels.
    """

    def __init__(self, source: Any, policy: PrecisionPolicy) -> None:
        super().__init__()
        self.is_causal = source.attn_mask is not None
        # It is never cast, so it shares the memory of `source`: 0.8 GB for SigLIP 2.
        self.token_embedding = nn.Parameter(source.token_embedding.weight, requires_grad=False)
        self.positional_embedding = copy_parameter(source.positional_embedding)
        self.backbone = Backbone(
            source.transformer,
            source.ln_final,
            source.text_projection,
            policy,
            TEXT_HIDDEN_FEATURES,
            causal=self.is_causal,
        )

    def forward(self, groups_BT: Sequence[Tensor]) -> Tensor:
        """Return the outputs of all captions, in order.

        Args:
            groups_BT: Groups of captions, each truncated to at least the `compute_caption_lengths`
                of all of its captions.
        """
        inputs, pooled_indices, start = [], [], 0
        for tokens_BT in groups_BT:
            count, length = tokens_BT.shape
            x_BTW = self.token_embedding[tokens_BT] + self.positional_embedding[:length]
            inputs.append(x_BTW.flatten(0, 1))
            starts_B = start + torch.arange(count, device=tokens_BT.device) * length
            lengths_B = compute_caption_lengths(tokens_BT, is_causal=self.is_causal)
            pooled_indices.append(starts_B + lengths_B - 1)
            start += count * length
        layout = tuple((tokens_BT.shape[0], tokens_BT.shape[1]) for tokens_BT in groups_BT)
        return cast(Tensor, self.backbone(torch.cat(inputs), layout, torch.cat(pooled_indices)))


def compute_caption_lengths(tokens_BT: Tensor, *, is_causal: bool) -> Tensor:
    """Return each caption's token count up to its pooled token. Later tokens have no effect.

    CLIP's causal tower pools the end-of-text token, which has the highest id. SigLIP's attends to
    the padding, and pools the last position.
    """
    if is_causal:
        return tokens_BT.argmax(dim=1) + 1
    return tokens_BT.new_full((len(tokens_BT),), tokens_BT.shape[1])
