"""The interface through which rows are read and preprocessed, and its threaded implementation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from threading import Semaphore
from typing import NamedTuple, Protocol

import numpy as np
import torch

from scanner.data.reader import ShardReader
from scanner.models.cuda import TensorFuture
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.loading.preprocessing import PreprocessedChunk, Preprocessor
from scanner.pipeline.loading.reading import RawRow, read_chunks
from scanner.runs.parts import RowRange

THREAD_CHUNK_SIZE = 8


class LoadedChunk(NamedTuple):
    """A chunk that is ready for the model."""

    rows: PreprocessedChunk
    pixels: TensorFuture  # the views of the usable images, on the model's device


class ChunkJob(NamedTuple):
    """A chunk that has been read. `load` must be called once: it releases the chunk's buffer."""

    row_count: int
    load: Callable[[], LoadedChunk]


class Loader(Protocol):
    """Reads rows in chunks, which other threads then preprocess.

    Attributes:
        chunk_size: The maximum number of rows in a chunk.
        reader_count: The number of `read_chunks` calls that can run concurrently.
        max_chunks_in_flight: `read_chunks` blocks while this many chunks have not been loaded.
        thread_count: The number of threads that should call `ChunkJob.load`.
    """

    chunk_size: int
    reader_count: int
    max_chunks_in_flight: int
    thread_count: int

    def read_chunks(
        self,
        reader_index: int,
        row_ranges: Sequence[RowRange],
        input_spec: DenoiserInputSpec | None,
    ) -> Iterator[ChunkJob]:
        """Yield the rows of `row_ranges` in order.

        Args:
            reader_index: Less than `reader_count`. Each reader serves one thread at a time.
            row_ranges: The rows to read.
            input_spec: The denoiser input to compute from each image, if any.
        """


class ThreadLoader:
    """Loads in the calling threads, which is fast enough to feed a model on the CPU."""

    chunk_size, reader_count = THREAD_CHUNK_SIZE, 1

    def __init__(self, preprocessor: Preprocessor, thread_count: int) -> None:
        self.thread_count, self.max_chunks_in_flight = thread_count, 2 * thread_count + 1
        self._preprocessor, self._reader = preprocessor, ShardReader()
        self._capacity = Semaphore(self.max_chunks_in_flight)

    def read_chunks(
        self,
        reader_index: int,
        row_ranges: Sequence[RowRange],
        input_spec: DenoiserInputSpec | None,
    ) -> Iterator[ChunkJob]:
        for rows in read_chunks(self._reader, row_ranges, self.chunk_size):
            self._capacity.acquire()
            yield ChunkJob(len(rows), partial(self._load_chunk, rows, input_spec))

    def _load_chunk(self, rows: list[RawRow], input_spec: DenoiserInputSpec | None) -> LoadedChunk:
        try:
            pixels = np.empty((len(rows), *self._preprocessor.cropper.views_shape), np.uint8)
            chunk = self._preprocessor.preprocess_rows(rows, input_spec, pixels)
        finally:
            self._capacity.release()
        return LoadedChunk(chunk, partial(torch.from_numpy, pixels[: chunk.has_image_N.sum()]))
