"""Where a worker's time goes: each stage by itself, on full-size images.

A scan overlaps the stages. On a GPU the slowest sets its rate, and on a CPU their sum does. The
last row is a GPU worker's whole path with the device's results replayed, on either device.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from benchmarks.baselines import DATA_DIRECTORY, MISSING_DATA_MESSAGE, get_default_reference
from benchmarks.contents import CONTENTS, write_shards
from benchmarks.replay import ReplayEncoder, replay_tensor_math
from scanner.checks.features import RawFeatures
from scanner.checks.reference.store import Reference
from scanner.data.columns import ColumnOptions
from scanner.data.discovery import discover_shards
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing, parse_roots
from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.cuda import TensorFuture
from scanner.pipeline.loading.preprocessing import Preprocessor
from scanner.pipeline.loading.process_loader import STREAM_COUNT, ProcessLoader
from scanner.pipeline.stages.score import ScoreStage
from scanner.pipeline.worker.feature_extractor import FeatureExtractor
from scanner.pipeline.worker.model_worker import SCORING_BATCH_SIZES, ModelWorker
from scanner.pipeline.worker.reference_evaluator import ReferenceEvaluator
from scanner.runs.parts import RowRange, count_rows
from scanner.storage.location import Location

GPU_BATCH_SIZE = SCORING_BATCH_SIZES["cuda"]
OUTPUT_NAMES = ("sample", "scores", "embeddings", "signatures")
BATCH_COUNTS = {"cpu": 2, "cuda": 14}


class RowCost(NamedTuple):
    seconds: float
    worker_cpu_seconds: float  # in the process whose threads share one interpreter lock
    loader_cpu_seconds: float


def measure_cost(run: Callable[[], object], row_count: int) -> RowCost:
    """Return the cost of one of `row_count` rows in the second of two calls of `run`."""

    def read_clocks() -> Any:
        children = (sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))
        return np.array([time.perf_counter(), time.process_time(), sum(children)])

    run()
    before = read_clocks()
    run()
    return RowCost(*(read_clocks() - before) / row_count)


def measure_loading(worker: ModelWorker, row_ranges: list[RowRange]) -> tuple[RowCost, RawFeatures]:
    """Return the cost of loading the rows, and one scoring batch of features."""
    batches: list[RawFeatures] = []
    batch_size = SCORING_BATCH_SIZES[worker.embedder.device.type]

    def extract_all() -> None:
        is_warmup = not batches  # the timed call runs no scorer
        runners = worker.scorer_runners if is_warmup else []
        with worker.extractor.extract_features(row_ranges, None, runners) as results:
            for batch in results:
                if is_warmup and sum(map(len, batches)) < batch_size:
                    batches.append(batch)

    return measure_cost(extract_all, count_rows(row_ranges)), RawFeatures.concat(batches)


def measure_tower(encode: Callable[[Tensor], TensorFuture], inputs: Tensor) -> RowCost:
    def encode_batches() -> None:
        for wait in [encode(inputs) for _ in range(3)]:
            wait()

    return measure_cost(encode_batches, 3 * len(inputs))


def measure_host(worker: ModelWorker, row_ranges: list[RowRange], stage: ScoreStage) -> RowCost:
    """Return the cost of shards to scores, without the decoder, the model and the checks' math."""
    embedder, loader = worker.embedder, ProcessLoader(len(os.sched_getaffinity(0)))

    def decode_nothing(files: object, spans: Any, sizes: object) -> Tensor:
        return torch.empty(len(spans), 1, 1, 3, dtype=torch.uint8, device=embedder.device)

    preprocessor = Preprocessor(embedder.cropper, embedder.tokenizer)
    loader.connect(preprocessor, embedder.device, [decode_nothing] * STREAM_COUNT)
    worker.extractor = FeatureExtractor(embedder, loader, GPU_BATCH_SIZE)
    worker.scoring_batch_size = AdaptiveBatchSize(GPU_BATCH_SIZE)
    with replay_tensor_math(GPU_BATCH_SIZE, embedder.device):
        return measure_cost(
            partial(worker.run_row_task, tuple(row_ranges), stage), count_rows(row_ranges)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["ViT-B-32", "ViT-L-14"], default="ViT-B-32")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--content", choices=CONTENTS, default="photos")
    parser.add_argument("--references", type=Path, help="cache directory for fitted references")
    options = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        sys.exit(MISSING_DATA_MESSAGE)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    thread_count = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        reference_directory = get_default_reference(
            options.references or scratch_directory, options.model, options.precision
        )
        reference = Reference.load(reference_directory)
        worker = ModelWorker(reference.model, device, thread_count)
        write_shards(
            scratch_directory / "data", BATCH_COUNTS[device.type] * GPU_BATCH_SIZE, options.content
        )
        run = Location.parse(scratch_directory / "run")
        dataset = discover_shards(
            FileListing(parse_roots(scratch_directory / "data"), output_directory=run),
            ColumnOptions(),
            IndexCache(run),
        )
        row_ranges = [
            RowRange(shard=shard, key=f"0_{index}", rows=range(shard.row_count))
            for index, shard in enumerate(dataset.shards)
        ]
        worker.embedder.encoder = replay = ReplayEncoder(worker.embedder.encoder, GPU_BATCH_SIZE)
        loading_cost, features = measure_loading(worker, row_ranges)
        costs = {"Read, decode, crop and tokenize": loading_cost}
        for tower, inputs in replay.inputs.items():
            costs[f"The model: {tower}"] = measure_tower(getattr(replay.encoder, tower), inputs)
        score = partial(
            ReferenceEvaluator(reference, device, thread_count).score_batch, with_signatures=True
        )
        costs["Checks and signatures"] = measure_cost(
            lambda: [score(features) for _ in range(4)], 4 * len(features)
        )
        outputs: dict[str, Any] = {f"{name}_directory": run / name for name in OUTPUT_NAMES}
        stage = ScoreStage(reference_directory=reference_directory, kept_columns=(), **outputs)
        costs["Shards to scores, device replayed"] = measure_host(worker, row_ranges, stage)

    print(f"{options.model}, {worker.embedder.description}, {thread_count} threads, {device}")
    print("| Stage | Rows/s | CPU µs per row: worker | Loaders |")
    print("|---|---|---|---|")
    for name, (seconds, worker_cpu, loader_cpu) in costs.items():
        print(
            f"| {name} | {1 / seconds:,.0f} | {worker_cpu * 1e6:,.0f} | {loader_cpu * 1e6:,.0f} |"
        )


if __name__ == "__main__":
    main()
