"""Train the scorers' heads for one model, or the corner network, and write them into the package.

docs/scorers.md describes the sources and their format.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from safetensors.torch import save_file
from torch import Tensor

from scanner.models.weights import PINNED_MODELS, ModelSpec
from scanner.scorers.heads import WEIGHTS_DIRECTORY
from scripts.train_scorers.corners import train_corner_network
from scripts.train_scorers.features import FeatureCache
from scripts.train_scorers.heads import HEADS, summarize_head, train_head
from scripts.train_scorers.sources import list_example_sets


def train_heads(spec: ModelSpec, sources: Path, cache: Path, fraction: float) -> dict[str, Tensor]:
    """Return the tensors of a model's heads, and print their cross-validated errors."""
    feature_cache = FeatureCache(spec, cache)
    example_sets = [*list_example_sets(sources, fraction)]
    config = open_clip.get_pretrained_cfg(spec.architecture, spec.tag)
    is_center_crop = config["resize_mode"] == "shortest"
    matrices = [
        feature_cache.get_features(
            f"{s.source}.{s.variant}",
            len(s.rows),
            partial(s.render_image, is_center_crop=is_center_crop),
        )
        for s in example_sets
    ]
    features_NW = torch.from_numpy(np.concatenate(matrices))
    examples = [row for example_set in example_sets for row in example_set.rows]
    embedding_size = open_clip.get_model_config(spec.architecture)["embed_dim"]
    tensors: dict[str, Tensor] = {}
    for name, head_spec in HEADS.items():
        head, head_examples = train_head(head_spec, examples, features_NW, embedding_size)
        print(f"{name}, {len(head_examples)} examples. Right when held out:")
        print(summarize_head(head_spec, head, head_examples), flush=True)
        tensors |= {f"{name}.weight": head.weight_WC, f"{name}.bias": head.bias_C}
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*PINNED_MODELS, "corners"])
    parser.add_argument("sources", type=Path, help="a directory with one Parquet file per source")
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the features")
    parser.add_argument("--fraction", type=float, default=1, help="of the examples, for the heads")
    options = parser.parse_args()
    if options.target == "corners":
        tensors = train_corner_network(options.sources).state_dict()
    else:
        spec = PINNED_MODELS[options.target]
        tensors = train_heads(spec, options.sources, options.cache, options.fraction)
    contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous_tensors, WEIGHTS_DIRECTORY / f"{options.target}.safetensors")


if __name__ == "__main__":
    main()
