"""The interface of a scorer. A built-in scorer is a module with a list `SCORERS` in `methods/`.

Read-only commands import every built-in scorer for its columns, so neither this module nor a module
in `methods/` may import torch at the top level.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

    from scanner.models.weights import ModelSpec
    from scanner.scorers.batch import ScorerBatch
    from scanner.scorers.output_columns import ColumnValues, OutputColumn

ScorerModality = Literal["image", "caption", "pair"]


@dataclass(frozen=True, kw_only=True)
class ScorerModel:
    """The CLIP model of a worker, as `Scorer.load` receives it.

    Attributes:
        device: The device of every tensor that the scorer receives.
        spec: The model's name and exact weights.
        embed_prompts: Returns one raw float32 embedding per text, on `device`. It may be called
            only during `Scorer.load`.
    """

    device: torch.device
    spec: ModelSpec
    embed_prompts: Callable[[Sequence[str]], torch.Tensor]


class Scorer(ABC):
    """Gives each row numbers or categories that mean the same in every data set.

    Attributes:
        columns: The columns that `score` returns, and that `scores` and `audit` publish.
        modality: "image", "caption", or "pair" for both. A row that lacks it is not passed to
            `score`, and its columns are NULL.
        uses_pixels: Whether `score` reads `batch.pixels`. If no scorer does, a worker releases them
            as soon as the model has read them, which saves about 1 GB on a GPU.
        version: Change it when the values change although the code does not, as with new weights.
            A run that has this custom scorer then scores its rows again.
    """

    columns: Sequence[OutputColumn]
    modality: ScorerModality
    uses_pixels = True
    version: str | int = ""

    def load(self, model: ScorerModel) -> None:  # noqa: B027
        """Load weights or embed prompts. Each worker calls it once, before `score`."""

    @abstractmethod
    def score(self, batch: ScorerBatch) -> Mapping[str, ColumnValues]:
        """Score at least one row. A row's values must not depend on the other rows.

        A worker calls it from one thread at a time, with gradients disabled.

        Returns:
            By column name, a tensor, array or list with one value per row. None, NaN and infinity
            become NULL.
        """
