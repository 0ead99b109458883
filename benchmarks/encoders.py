"""Compare a reference's model on its optimized CPU path with open_clip's plain loop.

Both go from image files and captions to embeddings on one thread, in alternating batches.
"""

import argparse
import io
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import open_clip
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor

from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE, compute_agreement
from scanner.checks.reference.store import Reference
from scanner.models.clip.embedder import Embedder
from scanner.models.clip.loading import embed_images, embed_tokens, load_open_clip
from scanner.models.weights import ModelSpec, locate_tokenizer
from scanner.storage.location import Location

BATCH_SIZE = 16
# By modality, a function from the cells of that column to raw embeddings.
Pipeline = dict[str, Callable[[Sequence[Any]], Tensor]]


def open_image(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file)).convert("RGB")


def build_open_clip_pipeline(spec: ModelSpec) -> Pipeline:
    """Return open_clip's own transform, tokenizer and forward pass."""
    model, transform, tokenizer = load_open_clip(spec)
    if directory := locate_tokenizer(spec):
        tokenizer = open_clip.get_tokenizer(f"local-dir:{directory}")
    return {
        "image": lambda files: embed_images(
            model, torch.stack([transform(open_image(file)) for file in files])
        ),
        "caption": lambda captions: embed_tokens(model, tokenizer(captions)),
    }


def build_optimized_pipeline(embedder: Embedder) -> Pipeline:
    """Return a worker's preprocessing and encoder, which also compute the hidden features."""

    def embed_files(files: Sequence[bytes]) -> Tensor:
        pixels = np.stack([embedder.cropper(open_image(file)) for file in files])
        return embedder.split_outputs(embedder.encoder.encode_images(torch.from_numpy(pixels))())[0]

    def embed_captions(captions: Sequence[str]) -> Tensor:
        outputs = embedder.encoder.encode_captions(embedder.tokenizer(captions))()
        return embedder.split_outputs(outputs)[0]

    return {"image": embed_files, "caption": embed_captions}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="supplies the model and the whitenings")
    parser.add_argument("--rows", type=int, default=48, help="at most 96")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    reference = Reference.load(Location.parse(options.reference))
    embedder = Embedder(reference.model, torch.device("cpu"), 1)
    pipelines = {
        "open_clip": build_open_clip_pipeline(reference.model),
        "shardscan": build_optimized_pipeline(embedder),
    }
    table = pq.read_table(DATA_DIRECTORY / "coco-full").slice(0, options.rows)
    print(f"{reference.model.name} ({embedder.description}), {len(table)} rows")
    for modality, whitening in reference.whitenings.items():
        seconds: dict[str, float] = defaultdict(float)
        norms = defaultdict(list)
        for cells in batched(table[modality].to_pylist(), BATCH_SIZE):
            for name, pipeline in pipelines.items():
                start_time = time.process_time()
                embeddings_BD = pipeline[modality]([*cells])
                seconds[name] += time.process_time() - start_time
                norms[name].append(whitening.compute_norms(embeddings_BD.numpy()))
        times = (f"{name} {1000 * total / len(table):.0f} ms" for name, total in seconds.items())
        agreement = compute_agreement(*map(np.concatenate, norms.values()))
        print(f"One {modality}: {', '.join(times)}. Whitened norms: {agreement}")


if __name__ == "__main__":
    main()
