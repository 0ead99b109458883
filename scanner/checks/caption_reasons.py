"""Decides whether a flagged caption gets a specific reason, or only `caption_unlikely`.

The directions are fitted on English examples, and they also respond to styles that are no defect:
a product title resembles keyword spam, and a terse alt text resembles scrambled words. So a reason
needs an English caption, and either a high severity or words that agree with it.

Importing this module does not import torch.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from scanner.checks.caption_languages import ENGLISH, match_languages

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.checks.inputs import FeatureBatch

MAX_CHARACTERS = 400  # about what the model reads
MIN_KEYWORD_COUNT = 5
MAX_FUNCTION_WORD_FRACTION = 0.13
WORD_PATTERN = re.compile(r"[a-z]{2,}|\ba\b")
_ARTICLES = "a|an|the"
_LINKS = "and|at|by|for|from|in|into|is|are|of|on|or|to|with|that|his|her|its|their"
FUNCTION_WORDS = frozenset(f"{_ARTICLES}|{_LINKS}".split("|"))
WRONG_ORDER_PATTERN = re.compile(
    rf"""
    \b(?i:({_ARTICLES}|his|its|their)\ ({_ARTICLES}|{_LINKS}))\b(?!-)
    | \b(?i:(at|from|into|of|with)\ (at|by|for|from|in|into|is|are|of|on|to|with))\b(?!-)
    | \b(?i:{_ARTICLES}|and|at|from|into|of|or|with|to|their)[\ .]*$
    | ^(and|are|is|of|or)\b
    | ^[a-z].*\ (A|[A-Z][a-z]+)\b  # the first word has moved
    | [a-z]{{3}}\.\ ([a-z]|\w+$)  # the last word has moved
    """,
    re.VERBOSE,
)


def is_keyword_list(caption: str) -> bool:
    """Return whether `caption` has several words, and almost no articles or prepositions."""
    words = WORD_PATTERN.findall(caption.lower())
    function_word_count = sum(word in FUNCTION_WORDS for word in words)
    max_function_word_count = MAX_FUNCTION_WORD_FRACTION * len(words)
    return len(words) >= MIN_KEYWORD_COUNT and function_word_count <= max_function_word_count


class _Requirement(NamedTuple):
    """From `min_severity`, `check_text` decides. From `sufficient_severity`, the reason holds."""

    min_severity: float
    sufficient_severity: float
    check_text: Callable[[str], object] = bool


REQUIREMENTS_BY_REASON = {
    "caption_scrambled": _Requirement(0.25, 1.0, WRONG_ORDER_PATTERN.search),
    "caption_keyword_spam": _Requirement(0.4, 0.8, is_keyword_list),
    "caption_prose": _Requirement(0.28, 0.28),
}


def confirm_caption_reason(batch: FeatureBatch, reason: str, severity_N: Tensor) -> Tensor | None:
    """Return `Score.name_applies_N` for one direction, which is None for a `--fault` reason."""
    if not (requirement := REQUIREMENTS_BY_REASON.get(reason)):
        return None
    severities = severity_N.where(match_languages(batch, [ENGLISH]), 0).cpu().numpy()
    is_confirmed_N = severities >= requirement.sufficient_severity
    for index in np.flatnonzero((severities >= requirement.min_severity) & ~is_confirmed_N):
        is_confirmed_N[index] = bool(requirement.check_text(batch.captions[index][:MAX_CHARACTERS]))
    return batch.to_bool_tensor(is_confirmed_N)
