"""The catalog of every reason that `audit` can report, except those that `--fault` defines.

The checks declare most entries. This module imports no torch, so read-only commands can use it.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from scanner.checks.base import Check, get_reason_modality
from scanner.checks.common_reasons import REVIEW_DROPPED
from scanner.checks.methods import CHECKS
from scanner.schema import Status

CUSTOM_REASON_DESCRIPTION = "The row resembles the --fault examples of this defect."
# The duplicate search finds these over the whole dataset, so no check declares them.
DATASET_REASON_DESCRIPTIONS = {
    "caption_boilerplate": "The same caption occurs on many images that it does not describe.",
    "duplicate_exact": "Another row, which is kept, has the same image bytes.",
    "duplicate_near": "Another row, which is kept, has the same image, such as resized or cropped.",
}
STATUS_REASONS = frozenset(f"image_{status}" for status in Status if status is not Status.OK)


class ReasonKind(StrEnum):
    """What reports a reason."""

    STATUS = auto()  # the image is unusable
    RULE = auto()  # only rules
    DATASET = auto()  # the duplicate search, or a review
    STATISTICAL = auto()  # at least one statistical check, so clean rows get it too


class Reason(NamedTuple):
    """A catalog entry.

    Attributes:
        name: The value in the column `reasons`.
        modality: "image", "caption" or "pair". Duplicates are "image".
        kind: What reports the reason.
        description: One sentence, for the report.
    """

    name: str
    modality: str
    kind: ReasonKind
    description: str

    @property
    def is_rule(self) -> bool:
        """Whether the reason is deterministic, and so has no false alarms."""
        return self.kind is not ReasonKind.STATISTICAL


def build_reason_catalog(checks: Iterable[Check]) -> dict[str, Reason]:
    """Merge the reasons that `checks` declare with the dataset-wide ones.

    Returns:
        The entries by name, in alphabetical order.

    Raises:
        ValueError: Two declarations of one reason have different descriptions.
    """
    catalog: dict[str, Reason] = {}
    for reason in _iterate_declarations(checks):
        previous = catalog.setdefault(reason.name, reason)
        if previous.description != reason.description:
            raise ValueError(
                f"Reason {reason.name!r} has two descriptions: {previous.description!r} and "
                f"{reason.description!r}. Declare it once, in checks/common_reasons.py."
            )
        if not reason.is_rule:
            catalog[reason.name] = reason
    return dict(sorted(catalog.items()))


def _iterate_declarations(checks: Iterable[Check]) -> Iterator[Reason]:
    for name, description in DATASET_REASON_DESCRIPTIONS.items():
        modality = "caption" if get_reason_modality(name) == "caption" else "image"
        yield Reason(name, modality, ReasonKind.DATASET, description)
    yield Reason(REVIEW_DROPPED, "pair", ReasonKind.DATASET, "A review marked the row as drop.")
    for check in checks:
        check_kind = ReasonKind.RULE if check.is_rule else ReasonKind.STATISTICAL
        for name, description in check.reasons.items():
            kind = ReasonKind.STATUS if name in STATUS_REASONS else check_kind
            yield Reason(name, get_reason_modality(name), kind, description)


REASON_CATALOG = build_reason_catalog(CHECKS)
RULE_REASONS = frozenset(name for name, reason in REASON_CATALOG.items() if reason.is_rule)


def describe_reason(name: str) -> str:
    """Return a reason's description. A name outside the catalog comes from `--fault`."""
    return REASON_CATALOG[name].description if name in REASON_CATALOG else CUSTOM_REASON_DESCRIPTION
