"""The model's outputs for a batch: vectors on a device, and the other columns in an Arrow table.

Shape suffixes: N rows, M rows that have the modality, D the embedding size, W the size of the
concatenated hidden features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from scanner.schema import MODALITIES, VECTOR_KINDS, from_vector_column, to_vector_column


class TowerOutputs(NamedTuple):
    """The float32 outputs of one tower. Their widths are unspecified if no row is present."""

    present_N: NDArray[np.bool_]
    embeddings_MD: Tensor
    hidden_features_MW: Tensor


@dataclass(frozen=True)
class RawFeatures:
    """A batch of rows, as the model returns it.

    Attributes:
        table: The feature columns other than the vectors.
        vectors: The tower outputs, by modality.
    """

    table: pa.Table
    vectors: dict[str, TowerOutputs]

    def __len__(self) -> int:
        return len(self.table)

    @classmethod
    def from_table(cls, table: pa.Table, device: torch.device) -> Self:
        """Move the vector columns of a stored feature table to `device`."""
        vectors = {}
        for modality in MODALITIES:
            names = [f"{modality}_{kind}" for kind in VECTOR_KINDS]
            (embeddings, present_N), (hidden, _) = (
                from_vector_column(table[name]) for name in names
            )
            hidden = hidden.reshape(len(embeddings), hidden.shape[1])  # the width may be 0
            matrices = (torch.tensor(matrix, device=device) for matrix in (embeddings, hidden))
            vectors[modality] = TowerOutputs(present_N, *matrices)
            table = table.drop_columns(names)
        return cls(table, vectors)

    def to_table(self) -> pa.Table:
        """Return `table` with the vectors as list columns. The inverse of `from_table`."""
        table = self.table
        for modality, (present_N, *matrices) in self.vectors.items():
            for kind, matrix in zip(VECTOR_KINDS, matrices, strict=True):
                column = to_vector_column(matrix.cpu().numpy(), present_N)
                table = table.append_column(f"{modality}_{kind}", column)
        return table

    @classmethod
    def concat(cls, batches: Sequence[Self]) -> Self:
        """Return the rows of `batches`, in order."""
        if len(batches) == 1:
            return batches[0]
        vectors = {}
        for modality in MODALITIES:
            masks, *matrices = zip(*(batch.vectors[modality] for batch in batches), strict=True)
            nonempty = ([*filter(len, chunks)] or chunks for chunks in matrices)
            vectors[modality] = TowerOutputs(np.concatenate(masks), *map(torch.cat, nonempty))
        return cls(pa.concat_tables(batch.table for batch in batches), vectors)

    def split(self, batch_size: int) -> list[Self]:
        """Return views of at most `batch_size` consecutive rows each."""
        starts = range(0, len(self), batch_size)
        return [self._slice_rows(start, start + batch_size) for start in starts]

    def _slice_rows(self, start: int, stop: int) -> Self:
        vectors = {}
        for modality, (present_N, embeddings_MD, hidden_MW) in self.vectors.items():
            rows = slice(present_N[:start].sum(), present_N[:stop].sum())
            vectors[modality] = TowerOutputs(
                present_N[start:stop], embeddings_MD[rows], hidden_MW[rows]
            )
        return type(self)(self.table[start:stop], vectors)
