"""The rows that a scorer receives. Importing this module does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.scorers.base import ScorerModality


class MaskedTensor(NamedTuple):
    """A tensor for the M of N rows that have it."""

    present_N: NDArray[np.bool_]
    values_M: Tensor


class ScorerBatch:
    """The rows that have a scorer's modality.

    Each tensor is on the model's device, and is a copy that the scorer may modify. It is created
    on first access, so an unused attribute costs nothing.

    Args:
        table: The metadata and the earlier scorers' columns, for all N rows.
        tensors: The tensors of all N rows, by attribute name.
        row_indices: The indices of the batch's rows among the N rows.
        modality: The scorer's modality.
    """

    def __init__(
        self,
        table: pa.Table,
        tensors: Mapping[str, MaskedTensor],
        row_indices: NDArray[np.int64],
        modality: ScorerModality,
    ) -> None:
        self._table, self._tensors = table, tensors
        self._row_indices, self._modality = row_indices, modality

    def __len__(self) -> int:
        return len(self._row_indices)

    @cached_property
    def pixels(self) -> Tensor:
        """The model's resized RGB inputs: uint8, of shape (rows, height, width, 3)."""
        return self._select_rows("pixels", "image")

    @cached_property
    def corners(self) -> Tensor:
        """The four corners of each image, at the scale of `pixels`, as one uint8 RGB image."""
        return self._select_rows("corners", "image")

    @cached_property
    def image_embeddings(self) -> Tensor:
        """CLIP's raw image embeddings: float32, neither normalized nor whitened."""
        return self._select_rows("image_embeddings", "image")

    @cached_property
    def hidden_features(self) -> Tensor:
        """The image tower's concatenated hidden features: float32, of width 0 if it has none."""
        return self._select_rows("hidden_features", "image")

    @cached_property
    def caption_embeddings(self) -> Tensor:
        """CLIP's raw caption embeddings: float32, neither normalized nor whitened."""
        return self._select_rows("caption_embeddings", "caption")

    @cached_property
    def captions(self) -> list[str]:
        """The full captions, with "" for a row that has none."""
        return list(self.get_column("caption").fill_null("").to_pylist())

    @cached_property
    def widths(self) -> Tensor:
        """The original images' widths in pixels, after orientation: int64."""
        return self._get_sizes("width")

    @cached_property
    def heights(self) -> Tensor:
        """The original images' heights in pixels, after orientation: int64."""
        return self._get_sizes("height")

    def get_column(self, name: str) -> pa.Array:
        """Return `shard`, `row`, `id`, `label`, or a column of an earlier scorer.

        Raises:
            KeyError: There is no such column.
        """
        return self._table[name].take(self._row_indices).combine_chunks()

    def _select_rows(self, name: str, modality: ScorerModality) -> Tensor:
        self._require_modality(name, modality)
        if name not in self._tensors:
            raise AttributeError(f"batch.{name} is unavailable, since uses_{name} is false.")
        present_N, values_M = self._tensors[name]
        indices = (present_N.cumsum() - 1)[self._row_indices]
        return values_M.index_select(0, self._copy_to_device(indices))

    def _get_sizes(self, column_name: str) -> Tensor:
        self._require_modality(f"{column_name}s", "image")
        return self._copy_to_device(self.get_column(column_name).to_numpy().astype(np.int64))

    def _copy_to_device(self, array: NDArray[np.int64]) -> Tensor:
        import torch

        from scanner.models.cuda import copy_to_device

        device = self._tensors["image_embeddings"].values_M.device
        return copy_to_device(torch.from_numpy(array), device)

    def _require_modality(self, name: str, modality: ScorerModality) -> None:
        if self._modality not in (modality, "pair"):
            raise AttributeError(
                f"batch.{name} requires the modality {modality!r} or 'pair', "
                f"not {self._modality!r}."
            )
