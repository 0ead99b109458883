"""The interface of a check. To add a check, put a module with a list `CHECKS` in `methods/`.

Read-only commands import every check for its declarations, so neither this module nor a module in
`methods/` may import torch at the top level.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import pyarrow as pa

from scanner.checks.metrics.names import METRIC_PARAM_PREFIXES
from scanner.checks.tensors import RESERVED_PREFIXES, TensorDict
from scanner.schema import MODALITIES
from scanner.scorers.output_columns import OutputColumn as OutputColumn

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.checks.inputs import FeatureBatch, ModalityFeatures
    from scanner.checks.mahalanobis import WhitenedFeatures
    from scanner.models.weights import ModelSpec

# A bank vector with a higher cosine to a row is that row itself, or a duplicate of it.
DUPLICATE_COSINE = 0.995
LOGIT_TOLERANCE = 1e-4  # classes whose logits differ by less have the same name

CheckModality = Literal["image", "caption", "pair"]
# Reduces the inliers' unit vectors to the bank of vectors that a reference stores.
type BankBuilder = Callable[[Tensor], Tensor]


class Score(NamedTuple):
    """One value per row, where higher is worse. A rule's values are booleans.

    Attributes:
        reason: The reason that the score reports, a key of `Check.reasons`.
        values_N: The value of each row.
        weight: The score's part of the false alarms, relative to the weights of all other scores.
        is_named: Whether the reason names a specific defect. Such reasons are listed first.
        severity_to_score: Maps a severity, from 0 (a clean row) to 1 (a typical defective row),
            to a value. None if the score has no known defect.
        min_value: A standalone check flags no row with a lower value.
        applies_N: The rows that the score holds for, or None for all. The others get no finding
            from it, and are left out of its calibration.
        name_applies_N: The rows that `reason` holds for, or None for all. The others are flagged
            as usual, but with the generic reason. For the modalities "image" and "caption" only.
        is_contradicted_N: The rows in which other evidence rules out the defect, if any. They get
            the generic reason too, and a fit does not exclude them as cases of the defect.
    """

    reason: str
    values_N: Tensor
    weight: float = 1.0
    is_named: bool = True
    severity_to_score: Callable[[float], float] | None = None
    min_value: float = -math.inf
    applies_N: Tensor | None = None
    name_applies_N: Tensor | None = None
    is_contradicted_N: Tensor | None = None

    def get_threshold(self, severity: float) -> float:
        """Return the value at `severity`, or -inf if the score has no known defect."""
        return self.severity_to_score(severity) if self.severity_to_score else -math.inf


class DefectExamples(NamedTuple):
    """Rows with one defect. `sources` has the same rows uncorrupted, or is None for `--fault`."""

    reason: str
    defective: ModalityFeatures
    sources: ModalityFeatures | None


@dataclass(frozen=True, kw_only=True)
class CheckInputs:
    """The rows to score.

    Attributes:
        batch: The rows' features and metadata.
        whitened: The whitened features of each modality that both the reference and `batch` have.
        metrics: Per-row metrics that the reference can compute, by name. See `metrics/names.py`.
        is_language_covered_N: Whether the reference covers the language of each row's caption.
    """

    batch: FeatureBatch
    whitened: dict[str, WhitenedFeatures]
    metrics: dict[str, Tensor]
    is_language_covered_N: Tensor


@dataclass(frozen=True, kw_only=True)
class FitInputs(CheckInputs):
    """The reference's sample, and the other data that a check may be fitted on.

    Attributes:
        inlier_masks: By modality, the distinct rows that show no defect.
        defect_examples: By modality, the corrupted rows and the `--fault` examples.
        whitening_params: By modality, the result of `mahalanobis.fit_whitening`.
        build_bank: Reduces unit vectors to the bank that the reference stores.
        is_trusted: Whether `--trusted` declares the sample clean.
        model: The model that computed the features.
    """

    inlier_masks: dict[str, Tensor]
    defect_examples: dict[str, list[DefectExamples]]
    whitening_params: dict[str, TensorDict]
    build_bank: BankBuilder
    is_trusted: bool
    model: ModelSpec


class Check(ABC):
    """A detection method. It gives a row at most one reason: that of its highest score.

    Among equal scores, such as a rule's, the first wins.

    Attributes:
        name: The prefix of the check's tensors in a reference. It must never change.
        modality: What the check finds defects in, and the prefix of its reasons. None if its
            reasons cover several modalities.
        reasons: The description of each reason that `score` can return.
        output_columns: The columns that `compute_columns` returns.
        is_rule: Whether the scores are booleans, which flag a row at any false-alarm rate.
        required_modalities: The check is fitted and run only if the reference has statistical
            checks for these, and it skips a row that lacks one. A statistical check that requires
            "caption" also skips the languages that the reference does not cover.
        selects_languages: Whether the check runs on those languages too, and excludes rows itself.
        required_metrics: The check is fitted and run only if `CheckInputs.metrics` has these.
        alpha_fraction: If positive, the check is standalone: it is no part of `ood_score`, and
            takes this fraction of the false-alarm rate. Its parameters must then include its own
            p-value curve, as `calibration.fit_p_value_curve` returns one.
        scores_are_p_values: Whether the check returns one score, which is the lowest false-alarm
            rate that flags the row. It needs no fit, and is no part of `ood_score`.
        is_additional: Whether a standalone check's fraction comes on top of the false-alarm rate,
            instead of reducing that of the other checks.
        has_custom_reasons: Whether `score` may also return the reasons that `--fault` defines.
    """

    name: str
    modality: CheckModality | None
    reasons: Mapping[str, str]
    output_columns: tuple[OutputColumn, ...] = ()
    is_rule = False
    required_modalities: tuple[str, ...] = ()
    selects_languages = False
    required_metrics: tuple[str, ...] = ()
    alpha_fraction = 0.0
    is_additional = False
    scores_are_p_values = False
    has_custom_reasons = False

    @property
    def has_params(self) -> bool:
        """Whether the check overrides `fit`, and so cannot run without fitted parameters."""
        return type(self).fit is not Check.fit

    def is_applicable(self, inputs: CheckInputs) -> bool:
        """Return whether `inputs` has the required modalities and metrics."""
        has_modalities = inputs.whitened.keys() >= {*self.required_modalities}
        return has_modalities and inputs.metrics.keys() >= {*self.required_metrics}

    def fit(self, inputs: FitInputs) -> TensorDict:
        """Fit the check's parameters. A fit calls this once per outlier removal round.

        Args:
            inputs: The sample, on the CPU. Use only the rows in `inputs.inlier_masks`.

        Returns:
            The tensors to store in the reference. If empty, the reference omits the check.
        """
        return {}

    @abstractmethod
    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        """Score a batch. A row's scores must not depend on the other rows.

        Args:
            params: What `fit` returned, as float64 on the batch's device.
            inputs: The rows to score.

        Returns:
            The scores, on the batch's device. A statistical check must return the same number in
            the same order for every batch, because each one is calibrated by its index.
        """

    def compute_columns(
        self, params: TensorDict, inputs: CheckInputs
    ) -> Mapping[str, Tensor | pa.Array]:
        """Compute the values of `output_columns`, from the same arguments as `score`.

        Returns:
            One value per row, by column name. A non-finite float in a tensor becomes NULL.
        """
        return {}


def get_reason_modality(reason: str) -> str:
    """Return the prefix of `reason`: "image", "caption", "pair" or "duplicate"."""
    return reason.partition("_")[0]


def validate_checks(checks: Sequence[Check]) -> None:
    """Reject declarations that would otherwise skip a check or overwrite another's tensors.

    Raises:
        ValueError: A name, a reason's prefix, a required modality or a required metric is invalid.
    """
    name_counts = Counter(check.name for check in checks)
    for check in checks:
        name = check.name
        if name_counts[name] > 1 or name in RESERVED_PREFIXES or not name.isidentifier():
            raise ValueError(
                f"Check name {name!r} must be a unique identifier, and none of "
                f"{sorted(RESERVED_PREFIXES)}."
            )
        if check.modality not in (None, *get_args(CheckModality)):
            raise ValueError(f"Check {name!r} has the unknown modality {check.modality!r}.")
        prefixes = (check.modality,) if check.modality else MODALITIES
        for reason in check.reasons:
            if get_reason_modality(reason) not in prefixes or not reason.isidentifier():
                raise ValueError(
                    f"Reason {reason!r} of check {name!r} must be an identifier that starts with "
                    f"its modality, {check.modality!r}."
                )
        unknown_names = {*check.required_modalities} - {*MODALITIES}
        unknown_names |= {*check.required_metrics} - METRIC_PARAM_PREFIXES.keys()
        if unknown_names:
            raise ValueError(
                f"Check {name!r} requires unknown modalities or metrics: {sorted(unknown_names)}."
            )
