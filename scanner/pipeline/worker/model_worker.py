"""The runtime of a worker that holds the model, and the data flow of a row task."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from scanner.checks.features import RawFeatures
from scanner.checks.reference.store import Reference
from scanner.data.reader import ShardReader
from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.clip.embedder import Embedder
from scanner.models.clip.preprocessing import TorchResizeCrop
from scanner.models.cuda import create_priority_stream, use_stream
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.models.weights import ModelSpec
from scanner.pipeline.loading.gpu_decoding import create_gpu_decoders
from scanner.pipeline.loading.preprocessing import Preprocessor
from scanner.pipeline.loading.process_loader import STREAM_COUNT, ProcessLoader
from scanner.pipeline.loading.thread_loader import ThreadLoader
from scanner.pipeline.stages.base import RowStage, RowTaskResult
from scanner.pipeline.worker.feature_extractor import RANGE_INDEX_COLUMN, FeatureExtractor
from scanner.pipeline.worker.reference_evaluator import ReferenceEvaluator
from scanner.runs.parts import RowRange, RowTask, WrittenPart, count_rows
from scanner.scorers.base import ScorerModel
from scanner.scorers.custom import CustomScorer
from scanner.scorers.methods import SCORERS
from scanner.scorers.runner import ScorerRunner
from scanner.storage.location import Location
from scanner.utils.concurrency import (
    MAX_PARALLEL_REQUESTS,
    map_in_threads,
    map_with_prefetch,
    pack_items,
)
from scanner.utils.hashing import compute_digest

if TYPE_CHECKING:
    from scanner.pipeline.worker.denoiser_training import DenoiserTrainingRunner

SCORING_BATCH_SIZES = {"cpu": 256, "cuda": 2_048}


class ModelWorker:
    """The `WorkerRuntime` that holds one model on one device.

    Args:
        model: The model to load.
        device: The device that runs the model and the checks.
        thread_count: The CPU threads, or on a GPU the decoder processes, that it may use.
        custom_scorers: The user's scorers.

    Attributes:
        embedder: The loaded model.
        extractor: Reads rows and passes them through `embedder`.
        scorer_runners: Run the built-in scorers.
        custom_column_names: The columns of `custom_scorers`.
        custom_scorers_digest: Identifies the code that computes those columns.
        scoring_batch_size: The rows that the checks process at once.
        can_reuse_sample_features: False once a reference has forced `embedder` onto another
            execution path, whose features would differ from those that the fit stored.
        training_runner: The denoiser training in progress, if any.
    """

    def __init__(
        self,
        model: ModelSpec,
        device: torch.device,
        thread_count: int,
        custom_scorers: Sequence[CustomScorer] = (),
    ) -> None:
        # The loader's processes start while the model loads.
        process_loader = ProcessLoader(thread_count) if device.type == "cuda" else None
        self.embedder = embedder = Embedder(model, device, thread_count)
        self._max_scoring_batch_size = SCORING_BATCH_SIZES[device.type]
        preprocessor = Preprocessor(embedder.cropper, embedder.tokenizer)
        if process_loader:
            gpu_decoders = []
            if isinstance(embedder.cropper, TorchResizeCrop):  # the resize that the kernel computes
                gpu_decoders = create_gpu_decoders(embedder.cropper, STREAM_COUNT)
            process_loader.connect(preprocessor, device, gpu_decoders)
            self.extractor = FeatureExtractor(
                embedder, process_loader, self._max_scoring_batch_size
            )
        else:
            thread_loader = ThreadLoader(preprocessor, thread_count)
            self.extractor = FeatureExtractor(embedder, thread_loader, embedder.batch_size)
        self.scoring_batch_size = AdaptiveBatchSize(self._max_scoring_batch_size)
        self.can_reuse_sample_features = True
        self.training_runner: DenoiserTrainingRunner | None = None
        self._thread_count = thread_count
        self._scoring_stream = create_priority_stream(device)
        scorer_model = ScorerModel(device=device, spec=model, embed_prompts=self._embed_prompts)
        with use_stream(self._scoring_stream):
            self.scorer_runners = [ScorerRunner(scorer, scorer_model) for scorer in SCORERS]
            self._custom_runners = [
                ScorerRunner.from_custom_scorer(scorer, scorer_model) for scorer in custom_scorers
            ]
        self.custom_column_names = [
            column.name for scorer in custom_scorers for column in scorer.columns
        ]
        self.custom_scorers_digest = compute_digest(
            [(scorer.name, scorer.digest) for scorer in custom_scorers]
        )
        self._evaluators: dict[Location, ReferenceEvaluator] = {}
        self._passthrough_reader, self._passthrough_lock = ShardReader(), threading.Lock()
        self._lock = threading.Lock()
        self._last_finish_time = 0.0

    @property
    def description(self) -> str:
        """The device and the model's execution path."""
        is_gpu = self.embedder.device.type == "cuda"
        device_name = torch.cuda.get_device_name() if is_gpu else "the CPU"
        return f"{device_name} ({self.embedder.description})"

    @property
    def batch_size(self) -> int:
        """The rows that the model embeds at once."""
        return self.embedder.batch_size

    def run_row_task(self, task: RowTask, stage: RowStage) -> RowTaskResult:
        """Embed the rows of `task`, and have `stage` process and write them.

        Two threads may call it concurrently, so that one task is read while another is embedded.
        Each part is written as soon as its rows are complete.

        Args:
            task: The row ranges, each of which becomes one part.
            stage: Supplies the steps that differ between stages.

        Returns:
            The written parts, and the throughput.
        """
        start_time = time.monotonic()
        with self._lock:
            input_spec = stage.prepare_worker(self)
        cached_tables = map_in_threads(partial(stage.read_cached_features, self), task)
        uncached_ranges = list(starmap(_exclude_rows, zip(task, cached_tables, strict=True)))

        def assemble_part(index: int, tables: list[pa.Table]) -> tuple[int, pa.Table]:
            if not len(cached_tables[index]):
                return index, pa.concat_tables(tables)
            for batch in cached_tables[index].to_batches(self._max_scoring_batch_size):
                features = RawFeatures.from_table(pa.table(batch), self.embedder.device)
                tables.append(stage.process_batch(self, features))
            return index, pa.concat_tables(tables).sort_by("row")

        def write_part(indexed_table: tuple[int, pa.Table]) -> tuple[int, WrittenPart]:
            index, table = indexed_table
            return index, stage.write_part(self, task[index], table)

        runners = self.scorer_runners + (self._custom_runners if stage.runs_custom_scorers else [])
        with (
            self.extractor.extract_features(uncached_ranges, input_spec, runners) as batches,
            use_stream(self._scoring_stream),
        ):
            batch_groups = pack_items(batches, len, self._max_scoring_batch_size)
            outputs = (
                (features.table[RANGE_INDEX_COLUMN], stage.process_batch(self, features))
                for features in map(RawFeatures.concat, batch_groups)
            )
            parts = starmap(assemble_part, _group_by_range(outputs, uncached_ranges))
            written_parts = dict(map_with_prefetch(write_part, parts, MAX_PARALLEL_REQUESTS))

        with self._lock:
            # Time spent waiting for the previous task does not count toward this one.
            start_time = max(start_time, self._last_finish_time)
            self._last_finish_time = time.monotonic()
            return RowTaskResult(
                written_parts=[written_parts[index] for index in range(len(task))],
                embedded_row_count=count_rows(uncached_ranges),
                seconds=self._last_finish_time - start_time,
            )

    def load_evaluator(self, reference_directory: Location) -> ReferenceEvaluator:
        """Return the cached evaluator of a reference, loading it on the first call.

        The first call must come from `RowStage.prepare_worker`, which holds the worker's lock. It
        verifies the model's execution path under the reference's whitenings.
        """
        if reference_directory not in self._evaluators:
            reference = Reference.load(reference_directory)
            self.can_reuse_sample_features &= self.embedder.verify_path(reference.whitenings)
            with use_stream(self._scoring_stream):
                evaluator = ReferenceEvaluator(reference, self.embedder.device, self._thread_count)
            self._evaluators[reference_directory] = evaluator
        return self._evaluators[reference_directory]

    def load_denoiser(self, reference_directory: Location) -> DenoiserInputSpec:
        """Load a reference's image denoiser, and return its input spec.

        Its threads use the default stream, as the model does.
        """
        return self.load_evaluator(reference_directory).load_denoiser(self.embedder)

    def read_kept_columns(
        self, row_range: RowRange
    ) -> tuple[Sequence[pa.ChunkedArray], str | None]:
        """Return the `--keep` columns of `row_range`, and their first read error, if any."""
        with self._passthrough_lock:
            return self._passthrough_reader.read_kept_columns(row_range.shard, row_range.rows)

    def use_all_threads(self) -> None:
        """Give the calling thread all of the worker's CPU threads, for an exclusive task."""
        torch.set_num_threads(self._thread_count)

    def embed_texts(self, texts: Sequence[str]) -> NDArray[Any]:
        """Return one raw embedding per text. No row task may run concurrently."""
        self.use_all_threads()
        return self._embed_prompts(texts).cpu().numpy()

    def _embed_prompts(self, texts: Sequence[str]) -> torch.Tensor:
        outputs_NW = self.embedder.encoder.encode_captions(self.embedder.tokenizer(texts))()
        return self.embedder.split_outputs(outputs_NW)[0].clone()


def _group_by_range(
    outputs: Iterable[tuple[pa.ChunkedArray, pa.Table]], row_ranges: Sequence[RowRange]
) -> Iterator[tuple[int, list[pa.Table]]]:
    """Yield each range's index and rows, once all of its rows have arrived.

    Args:
        outputs: Tables, each with the index in `row_ranges` of each of its rows.
        row_ranges: The ranges to complete. An empty one is yielded at once.
    """
    missing_counts = [len(row_range.rows) for row_range in row_ranges]
    yield from ((index, []) for index, count in enumerate(missing_counts) if not count)
    slices_by_index: dict[int, list[pa.Table]] = {}
    for index_column, table in outputs:
        indices = index_column.to_numpy()
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(indices)) + 1, len(table)]):
            index = int(indices[start])
            slices_by_index.setdefault(index, []).append(table[start:stop])
            missing_counts[index] -= stop - start
            if not missing_counts[index]:
                yield index, slices_by_index.pop(index)


def _exclude_rows(row_range: RowRange, table: pa.Table) -> RowRange:
    if not len(table):
        return row_range
    return replace(row_range, rows=sorted(set(row_range.rows) - set(table["row"].to_pylist())))
