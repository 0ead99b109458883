"""The peer: shards to W-CLIP norms in the open_clip loop that most people would write.

On a CPU it is float32, on all cores. On a GPU it is float16, behind a DataLoader on all cores.
"""

import argparse
import io
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from scanner.checks.reference.store import Reference
from scanner.models.weights import locate_weights
from scanner.storage.location import Location

Tower = Callable[[torch.Tensor], torch.Tensor]


class RowDataset(IterableDataset[dict[str, Any]]):
    """Each loader process reads its subset of the row groups."""

    def __init__(self, directory: Path, transform: Any, tokenizer: Any) -> None:
        self.transform, self.tokenizer = transform, tokenizer
        self.groups = [
            (path, group)
            for path in sorted(directory.glob("*.parquet"))
            for group in range(pq.read_metadata(path).num_row_groups)
        ]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker_info = get_worker_info()
        for path, group in (
            self.groups[worker_info.id :: worker_info.num_workers] if worker_info else self.groups
        ):
            for row in pq.ParquetFile(path).read_row_group(group).to_pylist():
                image = self.transform(Image.open(io.BytesIO(row["image"])))
                yield {
                    "id": row["id"],
                    "image": image,
                    "caption": self.tokenizer(row["caption"])[0],
                }


def compile_for_batch(encode: Tower, batch_size: int) -> Tower:
    """Return `encode` compiled for one shape. A smaller batch is padded to it."""
    compiled = torch.compile(encode, dynamic=False)

    def encode_padded(inputs: torch.Tensor) -> torch.Tensor:
        padding = inputs.new_zeros(batch_size - len(inputs), *inputs.shape[1:])
        return compiled(torch.cat([inputs, padding]) if len(padding) else inputs)[: len(inputs)]

    return encode_padded


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reference", required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--compile", action="store_true", help="apply torch.compile to both towers")
    options = parser.parse_args()

    reference, use_gpu = Reference.load(Location.parse(options.reference)), options.device == "cuda"
    name = f"{reference.model.architecture}-quickgelu"
    model, _, transform = open_clip.create_model_and_transforms(
        name,
        str(locate_weights(reference.model)),
        precision="fp16" if use_gpu else "fp32",
        device=options.device,
    )
    model.eval()
    encode_image, encode_text = (
        compile_for_batch(encode, options.batch) if options.compile else encode
        for encode in (model.encode_image, model.encode_text)
    )
    batches = DataLoader(
        RowDataset(options.data, transform, open_clip.get_tokenizer(name)),
        options.batch,
        num_workers=len(os.sched_getaffinity(0)) if use_gpu else 0,
        pin_memory=use_gpu,
    )
    ids, finish_times, images, captions = [], [], [], []
    for batch in batches:
        pixels = batch["image"].to(options.device, non_blocking=True)
        ids += batch["id"]
        images.append(encode_image(pixels.half() if use_gpu else pixels))
        captions.append(encode_text(batch["caption"].to(options.device, non_blocking=True)))
        finish_times += [time.time()] * len(
            pixels
        )  # a GPU lags by its queue, which has a bounded length
    norms = {
        f"{modality}_norm": reference.whitenings[modality].compute_norms(
            torch.cat(parts).float().cpu().numpy()
        )
        for modality, parts in (("image", images), ("caption", captions))
    }
    (options.out / "scores").mkdir(parents=True)
    scores = pa.table({"id": np.array(ids), "finished": finish_times, **norms})
    pq.write_table(scores, options.out / "scores/all.parquet")


if __name__ == "__main__":
    main()
