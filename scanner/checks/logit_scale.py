"""Stores a model's logit scale among a check's parameters. Importing it does not import torch."""

from scanner.checks.tensors import TensorDict
from scanner.models.families import CLIP_LOGIT_SCALE

LOGIT_SCALE_KEY = "logit_scale"


def encode_logit_scale(logit_scale: float) -> TensorDict:
    """Return the parameter that stores `logit_scale`. CLIP's is the default, and has none."""
    import torch

    if logit_scale == CLIP_LOGIT_SCALE:
        return {}
    return {LOGIT_SCALE_KEY: torch.tensor([logit_scale], dtype=torch.float64)}


def decode_logit_scale(params: TensorDict) -> float:
    """Return the value that `encode_logit_scale` stored in `params`."""
    return float(params.get(LOGIT_SCALE_KEY, CLIP_LOGIT_SCALE))
