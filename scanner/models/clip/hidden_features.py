"""Features from a tower's intermediate blocks, which show defects that the embedding ignores.

Shapes in names: B sequences, T tokens in one, N tokens in all, W width, D embedding size.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Consecutive groups of sequences of equal length, each as (sequence count, token count).
SequenceLayout = tuple[tuple[int, int], ...]


class HiddenFeatureSpec(NamedTuple):
    """One feature vector of each sequence.

    Attributes:
        depth: The fraction of the tower's blocks that precede it.
        is_pooled_token: True for the pooled token, False for the mean token.
    """

    depth: float
    is_pooled_token: bool


TEXT_HIDDEN_FEATURES = (
    HiddenFeatureSpec(1 / 3, is_pooled_token=True),
    HiddenFeatureSpec(1 / 2, is_pooled_token=True),
    HiddenFeatureSpec(2 / 3, is_pooled_token=True),
    HiddenFeatureSpec(7 / 12, is_pooled_token=False),
)
IMAGE_HIDDEN_FEATURES = (
    *TEXT_HIDDEN_FEATURES,
    HiddenFeatureSpec(5 / 6, is_pooled_token=True),  # only the denoiser uses these two
    HiddenFeatureSpec(5 / 6, is_pooled_token=False),
)
MEAN_FEATURE_INDEX = 3  # of the mean token, in both tuples
DENOISER_FEATURE_COUNT = 4  # the denoiser's input is this many last features of an image


class TokenPooler(Protocol):
    """Reduces a block's output to one vector for each sequence."""

    def pool_tokens(self, x_NW: Tensor) -> Tensor:
        """Return the pooled token, as the tower pools its last block."""

    def average_tokens(self, x_NW: Tensor) -> Tensor:
        """Return the mean token."""


class IndexPooler:
    """The `TokenPooler` of a tower that pools one token. The mean omits the first token.

    Args:
        layout: The sequences in each block's output.
        pooled_indices_B: The index of each sequence's pooled token among all N tokens.
    """

    def __init__(self, layout: SequenceLayout, pooled_indices_B: Tensor) -> None:
        self._layout, self._pooled_indices_B = layout, pooled_indices_B

    def pool_tokens(self, x_NW: Tensor) -> Tensor:
        return x_NW[self._pooled_indices_B]

    def average_tokens(self, x_NW: Tensor) -> Tensor:
        means, first_token, first_sequence = [], 0, 0
        for count, length in self._layout:
            group_BTW = x_NW[first_token : first_token + count * length].view(count, length, -1)
            positions_T = torch.arange(length, device=x_NW.device)
            pooled_indices_B1 = self._pooled_indices_B[first_sequence:][:count, None]
            # An image's pooled token is at position 0. A caption's is the last that counts.
            pooled_B1 = (pooled_indices_B1 - first_token) % length
            mask = ((positions_T > 0) & ((positions_T <= pooled_B1) | (pooled_B1 == 0)))[..., None]
            means.append(group_BTW.where(mask, 0).sum(1, dtype=torch.float32) / mask.sum(1))
            first_token, first_sequence = first_token + count * length, first_sequence + count
        return torch.cat(means)


class HiddenFeatureCollector:
    """Collects the hidden features of one forward pass. None comes from the last block.

    Args:
        specs: The features to collect.
        block_count: The number of blocks in the tower.
        pooler: Computes a feature from a block's output.
    """

    def __init__(
        self, specs: Sequence[HiddenFeatureSpec], block_count: int, pooler: TokenPooler
    ) -> None:
        self._specs, self._pooler = specs, pooler
        self._block_indices = [
            min(max(round(spec.depth * block_count), 1), block_count - 1) - 1 for spec in specs
        ]
        self._features: dict[int, Tensor] = {}

    def record_block_output(self, block_index: int, x_NW: Tensor) -> None:
        """Compute the features that come from the block at `block_index`, if any."""
        for index, spec in enumerate(self._specs):
            if self._block_indices[index] == block_index:
                self._features[index] = (
                    self._pooler.pool_tokens(x_NW)
                    if spec.is_pooled_token
                    else self._pooler.average_tokens(x_NW)
                )

    def concat_features(self, embeddings_BD: Tensor) -> Tensor:
        """Return one row for each sequence: its embedding, then its features in `specs` order."""
        features = (feature.float() for _, feature in sorted(self._features.items()))
        return torch.cat([embeddings_BD, *features], 1)
