"""Replaces a worker's device work with recorded results, which leaves the host's own cost."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from scanner.checks import inputs as check_inputs
from scanner.checks import mahalanobis
from scanner.checks.duplicates import signatures
from scanner.checks.methods import CHECKS
from scanner.checks.metrics.runner import MetricRunner
from scanner.models.clip.encoder import Encoder
from scanner.models.cuda import TensorFuture
from scanner.pipeline.loading.pixel_stats import STATS_WIDTH
from scanner.pipeline.worker import feature_extractor, wclip_scores
from scanner.scorers.corner_network import CornerNetwork
from scanner.scorers.methods import SCORERS

# Scorers of captions run on the host, so their cost is measured.
IMAGE_SCORER_COUNTS = Counter(type(scorer) for scorer in SCORERS if scorer.modality == "image")
# Each function of tensor math, with the number of times that a batch calls it.
TENSOR_FUNCTIONS: list[tuple[object, str, int]] = [
    (feature_extractor, "find_finite_rows", 2),
    *((owner, "score", period) for owner, period in IMAGE_SCORER_COUNTS.items()),
    (check_inputs, "build_modality_features", 2),
    (MetricRunner, "compute_metrics", 1),
    (mahalanobis, "whiten_features", 2),
    (wclip_scores, "whiten_embeddings", 2),
    (wclip_scores, "compute_cosines", 1),
    (signatures, "compute_vectors", 1),
    *((check, "score", 1) for check in CHECKS if not check.is_rule),
]


class ReplayEncoder:
    """An encoder that runs `encoder` on each tower's first batch, and then repeats the outputs."""

    def __init__(self, encoder: Encoder, max_rows: int) -> None:
        self.encoder, self._max_rows = encoder, max_rows
        self.inputs: dict[str, Tensor] = {}  # the first batch, by tower
        self._outputs: dict[str, Tensor] = {}

    def encode_images(self, pixels_BHWC: Tensor) -> TensorFuture:
        return self._replay("encode_images", pixels_BHWC)

    def encode_captions(self, tokens_BT: Tensor) -> TensorFuture:
        return self._replay("encode_captions", tokens_BT)

    def _replay(self, tower: str, inputs: Tensor) -> TensorFuture:
        if tower not in self.inputs:
            outputs = getattr(self.encoder, tower)(inputs)()
            self.inputs[tower] = inputs
            self._outputs[tower] = outputs[torch.arange(self._max_rows) % len(outputs)]
        return lambda: self._outputs[tower][: len(inputs)]


@contextmanager
def replay_tensor_math(batch_size: int, device: torch.device) -> Iterator[None]:
    """Compute the first batch's tensors, and reuse them. Each batch must have `batch_size` rows."""
    stats = torch.randint(256, (batch_size, STATS_WIDTH), dtype=torch.uint8, device=device)
    log_odds = torch.zeros(batch_size, dtype=torch.float64, device=device)
    with ExitStack() as stack:
        # The two functions of pixels never run, since the caller's decoder need not return any.
        stack.enter_context(patch.object(CornerNetwork, "compute_log_odds", lambda *_: log_odds))
        stack.enter_context(
            patch.object(feature_extractor, "compute_pixel_stats", lambda *_: stats)
        )
        for owner, name, period in TENSOR_FUNCTIONS:
            stack.enter_context(patch.object(owner, name, _cycle(getattr(owner, name), period)))
        yield


def _cycle(function: Callable[..., Any], period: int) -> Callable[..., Any]:
    results: list[Any] = []
    call_indices = count()

    def replay(*arguments: object) -> Any:
        if (index := next(call_indices)) < period:
            results.append(function(*arguments))
        return results[index % period]

    return replay
