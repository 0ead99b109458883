"""Converts source rows to features: a status, a size, the model's vectors and scorer columns.

Reading, preprocessing and the model each have their own threads, so they overlap each other and
the caller's scoring. While one task is in the model, the next is already being read. Pixels and
vectors stay on the model's device.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from scanner.checks.features import RawFeatures, TowerOutputs
from scanner.models.clip.embedder import Embedder
from scanner.models.cuda import TensorFuture, create_future
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.loading.pixel_stats import (
    STATS_WIDTH,
    build_stats_columns,
    compute_pixel_stats,
)
from scanner.pipeline.loading.thread_loader import LoadedChunk, Loader
from scanner.runs.parts import RowRange
from scanner.schema import INTERNAL_COLUMN_PREFIX, Status
from scanner.scorers.batch import MaskedTensor
from scanner.scorers.heads import has_trained_heads
from scanner.scorers.runner import ScorerRunner
from scanner.utils.concurrency import PrefetchIterator, pack_items

RANGE_INDEX_COLUMN = f"{INTERNAL_COLUMN_PREFIX}range"  # each row's index into `row_ranges`
PREFETCH_BATCHES = 2
READ_TASK_ROWS = 1_024  # smaller ranges share a read task, and so fill its chunks


class _PendingChunk(NamedTuple):
    range_indices: NDArray[np.int64]
    future: Future[LoadedChunk]


class _EncodedBatch(NamedTuple):
    metadata: pa.Table
    has_image_N: NDArray[np.bool_]
    has_caption_N: NDArray[np.bool_]
    pixels: TensorFuture | None
    corners: TensorFuture
    pixel_stats: TensorFuture | None
    image_outputs: TensorFuture | None
    caption_outputs: TensorFuture | None


class FeatureExtractor:
    """Reads and embeds rows. It is thread-safe, and embeds concurrent tasks in arrival order.

    Args:
        embedder: The model.
        loader: Reads and preprocesses the rows.
        batch_size: The maximum rows in one call of the model.
    """

    def __init__(self, embedder: Embedder, loader: Loader, batch_size: int) -> None:
        self._embedder, self._loader, self._batch_size = embedder, loader, batch_size
        self._read_threads = [ThreadPoolExecutor(1, "read") for _ in range(loader.reader_count)]
        self._load_threads = _create_executor(loader.thread_count, "load")
        self._encode_thread = _create_executor(1, "encode")
        # Each reader's last shard. The reader that was assigned least recently comes first.
        self._last_shards = dict.fromkeys(range(loader.reader_count), "")
        self._lock = threading.Lock()

    @contextmanager
    def extract_features(
        self,
        row_ranges: Sequence[RowRange],
        input_spec: DenoiserInputSpec | None,
        scorer_runners: Sequence[ScorerRunner] = (),
    ) -> Iterator[Iterator[RawFeatures]]:
        """Start reading and embedding rows. Leaving the block cancels the remaining work.

        Args:
            row_ranges: The rows to read.
            input_spec: The denoiser input to render into the column `picture`, if any.
            scorer_runners: Append their columns to each batch, on the thread that iterates.

        Yields:
            An iterator of batches. The rows of one range are in order, but ranges may interleave:
            the column RANGE_INDEX_COLUMN identifies each row's range.
        """
        loader = self._loader
        nonempty_indices = [index for index, row_range in enumerate(row_ranges) if row_range.rows]
        read_tasks = pack_items(
            nonempty_indices, lambda index: len(row_ranges[index].rows), READ_TASK_ROWS
        )
        capacity = loader.max_chunks_in_flight + self._batch_size // loader.chunk_size
        keep_pixels = any(runner.uses_pixels for runner in scorer_runners)
        encode_batch = partial(self._encode_batch, keep_pixels=keep_pixels)
        # Two tasks that joined the two queues in opposite orders would deadlock.
        with self._lock:
            sources = [
                self._assign_reader(row_ranges, indices, input_spec) for indices in read_tasks
            ]
            chunks = PrefetchIterator(sources, capacity)
            groups = pack_items(chunks, lambda chunk: len(chunk.range_indices), self._batch_size)
            encode_source = map(encode_batch, groups), self._encode_thread
            batches = PrefetchIterator([encode_source], PREFETCH_BATCHES)
        with closing(chunks), closing(batches):
            yield map(partial(self._collect_batch, scorer_runners), batches)

    def _assign_reader(
        self,
        row_ranges: Sequence[RowRange],
        indices: list[int],
        input_spec: DenoiserInputSpec | None,
    ) -> tuple[Iterable[_PendingChunk], ThreadPoolExecutor]:
        """Keep a shard on one reader, as seeking in a row group or a gzip stream rereads it."""
        task, last_shards = [row_ranges[index] for index in indices], self._last_shards
        reader_index = min(last_shards, key=lambda index: last_shards[index] != task[0].shard.name)
        del last_shards[reader_index]
        last_shards[reader_index] = task[-1].shard.name

        def submit_chunks() -> Iterator[_PendingChunk]:
            range_indices = np.repeat(indices, [len(row_range.rows) for row_range in task])
            for job in self._loader.read_chunks(reader_index, task, input_spec):
                yield _PendingChunk(
                    range_indices[: job.row_count], self._load_threads.submit(job.load)
                )
                range_indices = range_indices[job.row_count :]

        return submit_chunks(), self._read_threads[reader_index]

    def _encode_batch(self, group: list[_PendingChunk], *, keep_pixels: bool) -> _EncodedBatch:
        chunks, view_futures = zip(*(chunk.future.result() for chunk in group), strict=True)
        metadata = pa.Table.from_batches([chunk.metadata for chunk in chunks]).combine_chunks()
        range_indices = np.concatenate([chunk.range_indices for chunk in group])
        views = [get().split(self._embedder.cropper.view_heights, 1) for get in view_futures]
        pixels, corners, overviews = map(torch.cat, zip(*views, strict=True))
        tokens = torch.from_numpy(np.concatenate([chunk.tokens_CT for chunk in chunks]))
        encoder = self._embedder.encoder
        return _EncodedBatch(
            metadata.append_column(RANGE_INDEX_COLUMN, pa.array(range_indices)),
            np.concatenate([chunk.has_image_N for chunk in chunks]),
            np.concatenate([chunk.has_caption_N for chunk in chunks]),
            create_future(pixels) if keep_pixels else None,
            create_future(corners),
            create_future(compute_pixel_stats(pixels, overviews)) if len(pixels) else None,
            encoder.encode_images(pixels) if len(pixels) else None,
            encoder.encode_captions(tokens) if len(tokens) else None,
        )

    def _collect_batch(
        self, scorer_runners: Sequence[ScorerRunner], batch: _EncodedBatch
    ) -> RawFeatures:
        """Wait for the device's results, and run the scorers while the pixels still exist."""
        vectors = {
            "image": self._collect_outputs(batch.image_outputs, batch.has_image_N),
            "caption": self._collect_outputs(batch.caption_outputs, batch.has_caption_N),
        }
        stats = batch.pixel_stats() if batch.pixel_stats else torch.empty(0, STATS_WIDTH).byte()
        table = batch.metadata
        for name, column in build_stats_columns(stats.cpu().numpy(), batch.has_image_N).items():
            table = table.append_column(name, column)
        overflowed_N = batch.has_image_N & ~vectors["image"].present_N
        statuses = pc.if_else(overflowed_N, Status.NOT_FINITE.value, table["status"])
        index = table.schema.get_field_index("status")
        table = table.set_column(index, table.field(index), statuses)
        has_heads = pa.repeat(has_trained_heads(self._embedder.spec), len(table))
        table = table.append_column("has_trained_heads", has_heads)
        images, captions = vectors["image"], vectors["caption"]
        tensors = {
            "corners": MaskedTensor(batch.has_image_N, batch.corners()),
            "image_embeddings": MaskedTensor(images.present_N, images.embeddings_MD),
            "hidden_features": MaskedTensor(images.present_N, images.hidden_features_MW),
            "caption_embeddings": MaskedTensor(captions.present_N, captions.embeddings_MD),
        }
        if batch.pixels:
            tensors["pixels"] = MaskedTensor(batch.has_image_N, batch.pixels())
        for runner in scorer_runners:
            table = runner.append_columns(table, tensors)
        return RawFeatures(table, vectors)

    def _collect_outputs(
        self, future: TensorFuture | None, has_input_N: NDArray[np.bool_]
    ) -> TowerOutputs:
        """Mark a row as absent if it has no input, or if its output is not finite."""
        outputs_MW = future() if future else torch.empty(0, 0, device=self._embedder.device)
        finite_M = find_finite_rows(outputs_MW)
        present_N = has_input_N.copy()
        present_N[has_input_N] = finite_M
        finite_MW = outputs_MW if finite_M.all() else outputs_MW[torch.from_numpy(finite_M)]
        return TowerOutputs(present_N, *self._embedder.split_outputs(finite_MW))


def find_finite_rows(matrix_MW: torch.Tensor) -> NDArray[np.bool_]:
    """Return a mask of the rows that hold neither NaN nor infinity."""
    return matrix_MW.isfinite().all(1).cpu().numpy()


def _create_executor(thread_count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, name, torch.set_num_threads, (1,))
