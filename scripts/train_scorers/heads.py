"""Defines each head's targets, example weights and folds, and trains the heads of one model."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from scanner.scorers.methods.content_type import CONTENT_TYPES
from scripts.train_scorers.regression import Head, fit_head, fit_threshold
from scripts.train_scorers.sources import PICTORIAL_TYPES

FOLD_COUNT = 3
Example = dict[str, Any]


def _is_picture(example: Example) -> bool:
    return example["content_type"] in PICTORIAL_TYPES


class HeadSpec(NamedTuple):
    """One head.

    Attributes:
        get_target: Returns an example's class index, or None to leave it out.
        get_fold_key: Examples with the same key are held out together.
        penalty: The L2 penalty.
        get_weight: Returns an example's weight within its class.
        class_balance: 0 weights a class by its size, and 1 weights all classes equally.
        uses_hidden_features: False for a head on the embedding alone.
        flagged_fraction: The share of the calibration examples with a probability above 0.5.
        is_calibration_example: Selects those among the held-out examples of class 0.
    """

    get_target: Callable[[Example], int | None]
    get_fold_key: Callable[[Example], str]
    penalty: float
    get_weight: Callable[[Example], float] = lambda _: 1
    class_balance: float = 0.5
    uses_hidden_features: bool = True
    flagged_fraction: float | None = None
    is_calibration_example: Callable[[Example], bool] = _is_picture


def _get_content_type_index(example: Example) -> int | None:
    name = example["content_type"]
    return None if name is None else CONTENT_TYPES.index(name)


def _select_watermarks(*, on_products: bool) -> Callable[[Example], int | None]:
    def get_target(example: Example) -> int | None:
        is_excluded = example["is_watermarked"] and example["is_product"] != on_products
        return None if is_excluded else example["is_watermarked"]

    return get_target


HEADS = {
    "blur": HeadSpec(itemgetter("is_blurred"), itemgetter("group"), 0.01, flagged_fraction=0.0015),
    # Shops' marks are small. One head with a threshold low enough for them would flag the
    # signatures that a few percent of everyday photos have.
    "shop_watermark": HeadSpec(
        _select_watermarks(on_products=True),
        itemgetter("group"),
        0.4,
        get_weight=lambda example: 1 if example["is_product"] else 0.12,
        flagged_fraction=0.046,
        is_calibration_example=itemgetter("is_product"),
    ),
    "watermark": HeadSpec(
        _select_watermarks(on_products=False), itemgetter("group"), 0.03, flagged_fraction=0.0012
    ),
    "generated": HeadSpec(
        lambda example: example["generator"] != "none",
        lambda example: example["group" if example["generator"] == "none" else "repository"],
        0.02,
        get_weight=itemgetter("weight"),
    ),
    "content_type": HeadSpec(
        _get_content_type_index,
        itemgetter("source"),
        0.03,
        class_balance=0.8,
        uses_hidden_features=False,
    ),
}


def train_head(
    spec: HeadSpec, examples: Sequence[Example], features_NW: Tensor, embedding_size: int
) -> tuple[Head, list[Example]]:
    """Return the calibrated head, and the examples that have a target, in its logits' order."""
    indices = [i for i, example in enumerate(examples) if spec.get_target(example) is not None]
    examples = [examples[index] for index in indices]
    targets_N = torch.tensor([spec.get_target(example) for example in examples]).long()
    fold_keys = [*map(spec.get_fold_key, examples)]
    folds_N = torch.from_numpy(np.unique(fold_keys, return_inverse=True)[1] % FOLD_COUNT)
    weights_N = torch.tensor([*map(spec.get_weight, examples)], dtype=torch.float32)
    weights_N *= targets_N.bincount(weights_N).pow(-spec.class_balance)[targets_N]
    inputs_NW = features_NW[indices, : None if spec.uses_hidden_features else embedding_size]
    head = fit_head(inputs_NW, targets_N, weights_N, folds_N, spec.penalty)
    if spec.flagged_fraction:
        selected_N = torch.tensor([*map(spec.is_calibration_example, examples)]) & (targets_N == 0)
        log_odds_M = head.held_out_logits_NC[selected_N].diff()[:, 0]
        scale, offset = fit_threshold(log_odds_M, spec.flagged_fraction)
        offset_C = torch.tensor([0, offset])
        head = Head(
            scale * head.weight_WC,
            scale * head.bias_C + offset_C,
            scale * head.held_out_logits_NC + offset_C,
        )
    return head, examples


def summarize_head(spec: HeadSpec, head: Head, examples: Sequence[Example]) -> str:
    """Return the held-out accuracy of each source or variant, and a positive class's AUROC."""
    names_N = np.array([e["source" if e["variant"] == "plain" else "variant"] for e in examples])
    targets_N = np.array([*map(spec.get_target, examples)], int)
    logits_NC = head.held_out_logits_NC.numpy()
    is_negative_N = (targets_N == 0) & [*map(spec.is_calibration_example, examples)]
    lines = []
    for name, target in sorted({*zip(names_N, targets_N, strict=True)}):
        selected_N = (names_N == name) & (targets_N == target)
        accuracy = (logits_NC[selected_N].argmax(1) == target).mean()
        lines.append(f"  {name}, class {target}: {accuracy:.1%} of {selected_N.sum()}")
        if target and logits_NC.shape[1] == 2:
            rows_N = selected_N | is_negative_N
            auroc = roc_auc_score(targets_N[rows_N], np.diff(logits_NC[rows_N])[:, 0])
            lines[-1] += f", AUROC {auroc:.3f}"
    return "\n".join(lines)
