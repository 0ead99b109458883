"""Decides which languages the statistical checks of a reference cover.

A correct caption in a language that the reference lacks is an outlier under every check, so it is
neither fitted nor checked. A caption in no language, such as gibberish, is always checked.

Importing this module does not import torch.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from scanner.checks.tensors import TensorDict

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.checks.inputs import FeatureBatch

logger = logging.getLogger(__name__)

ENGLISH = "en"
LANGUAGES_KEY = "languages"
MIN_ROW_COUNT = 100
# The false alarms fall on the rarest covered language, so its row count must be at least this
# fraction of the most frequent language's.
MIN_RELATIVE_FREQUENCY = 1 / 3
MIN_LOGGED_FRACTION = 0.02


def select_frequent_languages(
    batch: FeatureBatch, mask_N: Tensor, readable_languages: Collection[str]
) -> list[str]:
    """Return the most frequent language of the rows in `mask_N`, and those nearly as frequent.

    `readable_languages`, the model's, affect only the warning about the other rows.
    """
    counts = Counter(batch.table["language"].filter(mask_N.numpy()).drop_null().to_pylist())
    if not counts:
        return [ENGLISH]
    max_count = max(counts.values())
    min_count = min(max(MIN_ROW_COUNT, MIN_RELATIVE_FREQUENCY * max_count), max_count)
    languages = sorted(language for language, count in counts.items() if count >= min_count)
    skipped_count = sum(count for count in counts.values() if count < min_count)
    if skipped_count >= MIN_LOGGED_FRACTION * counts.total():
        exception = f" Only pair_mismatch also runs, in {', '.join(readable_languages)}."
        logger.warning(
            f"{skipped_count / counts.total():.0%} of the sample's captions are in languages other "
            f"than {', '.join(languages)}. Each is too rare for statistical checks, so those "
            "captions and their pairs are checked by fixed rules alone."
            + (exception if readable_languages else "")
        )
    return languages


def encode_languages(languages: list[str]) -> TensorDict:
    """Return the parameter that stores `languages`. English alone is the default, and has none."""
    import torch

    if languages == [ENGLISH]:
        return {}
    return {LANGUAGES_KEY: torch.tensor(list(" ".join(languages).encode()), dtype=torch.uint8)}


def decode_languages(params: TensorDict) -> list[str]:
    """Return the languages that `encode_languages` stored in `params`."""
    if LANGUAGES_KEY not in params:
        return [ENGLISH]
    return bytes(params[LANGUAGES_KEY].tolist()).decode().split()


def match_languages(batch: FeatureBatch, languages: Collection[str | None]) -> Tensor:
    """Return a mask of the rows in one of `languages`, where None matches a NULL `language`."""
    return batch.to_bool_tensor(pc.is_in(batch.table["language"], pa.array(languages, pa.string())))


def find_covered_rows(batch: FeatureBatch, params: TensorDict) -> Tensor:
    """Return a mask of the rows in one of the languages in `params`, or in no language."""
    return match_languages(batch, [*decode_languages(params), None])
