"""Runs scorers on the model's outputs, inside a worker's forward pass."""

import copy
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from scanner.models.batch_size import AdaptiveBatchSize
from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import MaskedTensor, ScorerBatch
from scanner.scorers.custom import CustomScorer, report_scorer_errors
from scanner.scorers.output_columns import to_output_array

MAX_BATCH_SIZE = 2_048

# Given a description of what fails, returns a context manager that may translate an exception.
type ErrorHandler = Callable[[str], AbstractContextManager[object]]


class ScorerRunner:
    """Loads a scorer, and appends its columns to tables. It is thread-safe.

    Args:
        scorer: The scorer, which is copied, since `load` binds it to one model.
        model: The argument of `Scorer.load`.
        handle_errors: Wraps each call of the scorer.

    Attributes:
        uses_pixels: Whether `append_columns` needs the tensor "pixels".
    """

    def __init__(
        self, scorer: Scorer, model: ScorerModel, handle_errors: ErrorHandler = nullcontext
    ) -> None:
        self._scorer, self._handle_errors = copy.copy(scorer), handle_errors
        self.uses_pixels = scorer.uses_pixels and scorer.modality != "caption"
        self._batch_size, self._lock = AdaptiveBatchSize(MAX_BATCH_SIZE), threading.Lock()
        with torch.no_grad(), handle_errors("failed in load()"):
            self._scorer.load(model)

    @classmethod
    def from_custom_scorer(cls, scorer: CustomScorer, model: ScorerModel) -> Self:
        """Import and load a user's scorer, whose exceptions become a `RefusedError`."""
        return cls(scorer.create_instance(), model, partial(report_scorer_errors, scorer.name))

    @torch.no_grad()
    def append_columns(self, table: pa.Table, tensors: Mapping[str, MaskedTensor]) -> pa.Table:
        """Return `table` with the scorer's columns, which are NULL where its modality is absent.

        Args:
            table: The rows' metadata.
            tensors: The rows' tensors, by the name of their attribute in `ScorerBatch`.
        """
        masks = {name: tensors[f"{name}_embeddings"].present_N for name in ("image", "caption")}
        masks["pair"] = masks["image"] & masks["caption"]
        present_N = masks[self._scorer.modality]
        if not self.uses_pixels:  # also if they exist for another scorer
            tensors = {name: tensor for name, tensor in tensors.items() if name != "pixels"}
        torch.set_num_threads(1)  # the model uses the other cores
        with self._lock:
            outputs = self._batch_size.run_with_oom_retry(
                partial(self._score_rows, table, tensors, np.flatnonzero(present_N))
            )
        output_indices = pa.array(present_N.cumsum() - 1, mask=~present_N)
        for name, _, data_type in self._scorer.columns:
            column = pa.chunked_array([arrays[name] for arrays in outputs], data_type)
            table = table.append_column(name, column.take(output_indices))
        return table

    def _score_rows(
        self,
        table: pa.Table,
        tensors: Mapping[str, MaskedTensor],
        row_indices: NDArray[np.int64],
        batch_size: int,
    ) -> list[dict[str, pa.Array]]:
        """Return the scorer's columns for each `batch_size` of `row_indices`."""
        outputs, scorer = [], self._scorer
        for start in range(0, len(row_indices), batch_size):
            batch = ScorerBatch(table, tensors, row_indices[start:][:batch_size], scorer.modality)
            shard, row = (table[name][row_indices[start]] for name in ("shard", "row"))
            with self._handle_errors(f"failed on the batch that starts at row {row} of {shard}"):
                outputs.append(_convert_output(scorer, scorer.score(batch), len(batch)))
        return outputs


def _convert_output(scorer: Scorer, output: object, row_count: int) -> dict[str, pa.Array]:
    """Validate the result of `Scorer.score`, and convert it to the declared types."""
    names = [column.name for column in scorer.columns]
    if not isinstance(output, Mapping) or output.keys() != set(names):
        actual = f"the keys {[*output]}" if isinstance(output, Mapping) else type(output).__name__
        raise ValueError(f"score() must return a dict with the keys {names}, not {actual}.")
    arrays = {}
    for name, _, data_type in scorer.columns:
        try:
            arrays[name] = to_output_array(output[name], data_type)
        except ValueError as error:
            raise ValueError(f"score() returned an invalid column {name!r}: {error}.") from None
        if len(arrays[name]) != row_count:
            raise ValueError(
                f"score() returned {len(arrays[name])} values of {name!r} for {row_count} rows."
            )
    return arrays
