"""Identifies the language of each caption."""

from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from scanner.scorers.base import Scorer
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.output_columns import ColumnValues, OutputColumn

if TYPE_CHECKING:
    from scanner.scorers.language_identifier import BatchLanguageIdentifier


class LanguageScorer(Scorer):
    """Runs `BatchLanguageIdentifier`."""

    modality = "caption"
    columns = (
        OutputColumn(
            "language",
            "The caption's language as an ISO 639-1 code, or NULL if no language fits it.",
            pa.string(),
        ),
    )

    @cached_property
    def _identifier(self) -> "BatchLanguageIdentifier":
        """Loaded on first use and not in `load`, since a data set may have no captions."""
        from scanner.scorers.language_identifier import BatchLanguageIdentifier

        return BatchLanguageIdentifier()

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        return {"language": self._identifier.identify_languages(batch.captions)}


SCORERS = [LanguageScorer()]
