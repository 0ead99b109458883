"""The part of a `ProcessLoader` that runs in its processes, and the memory that they share."""

import math
import mmap
import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scanner.data.reader import ShardReader
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.loading.preprocessing import Pixels, PreprocessedChunk, Preprocessor
from scanner.pipeline.loading.reading import CHUNK_BYTES, RawRow, read_chunks
from scanner.runs.parts import RowRange
from scanner.schema import MAX_FILE_BYTES, Status

FILE_REGION_BYTES = CHUNK_BYTES + MAX_FILE_BYTES
RESIDENT_FILE_BYTES = 2 * CHUNK_BYTES  # a slot frees the pages past this when it is reused
DECODER_NICENESS = 5  # so that they never delay the readers or the threads that feed the GPU


@dataclass(frozen=True, kw_only=True)
class SharedSlots:
    """A sparse in-memory file of slots, each for one chunk's image files and then its crops."""

    fd: int
    pixels_shape: tuple[int, ...]

    @property
    def slot_bytes(self) -> int:
        """The size of one slot."""
        page_count = math.ceil(math.prod(self.pixels_shape) / mmap.PAGESIZE)
        return FILE_REGION_BYTES + page_count * mmap.PAGESIZE

    def get_files(self, slot: int) -> NDArray[np.uint8]:
        """Return a writable view of the slot's region for image files."""
        return np.ndarray(FILE_REGION_BYTES, np.uint8, self._memory, slot * self.slot_bytes)

    def get_pixels(self, slot: int) -> Pixels:
        """Return a writable view of the slot's region for crops, of `pixels_shape`."""
        offset = slot * self.slot_bytes + FILE_REGION_BYTES
        return np.ndarray(self.pixels_shape, np.uint8, self._memory, offset)

    def free_excess_pages(self, slot: int) -> None:
        """Free the pages that only an unusually large file has used."""
        start = slot * self.slot_bytes + RESIDENT_FILE_BYTES
        self._memory.madvise(mmap.MADV_REMOVE, start, FILE_REGION_BYTES - RESIDENT_FILE_BYTES)

    @cached_property
    def _memory(self) -> mmap.mmap:
        return mmap.mmap(self.fd, 0)


class StoredChunk(NamedTuple):
    """A chunk whose image files are concatenated in a slot."""

    slot: int
    offsets: NDArray[np.int64]  # of each row's file, and then of the last one's end
    pickled_rows: bytes  # without the files. Only a decoder unpickles them


class ReaderService:
    """Reads chunks into slots."""

    _chunks: Iterator[list[RawRow]]

    def __init__(self, slots: SharedSlots) -> None:
        self._slots, self._reader = slots, ShardReader()

    def open_ranges(self, row_ranges: Sequence[RowRange]) -> None:
        """Start reading `row_ranges`, and discard any earlier ones."""
        self._chunks = read_chunks(self._reader, row_ranges, self._slots.pixels_shape[0])

    def read_chunk(self, slot: int) -> StoredChunk:
        """Read the next chunk into `slot`. At least one row must remain."""
        self._slots.free_excess_pages(slot)
        files, offsets, rows = self._slots.get_files(slot).data, [0], []
        for source, is_corrupted in next(self._chunks):
            file = b"" if isinstance(source.image, Status) else source.image
            offsets.append(offsets[-1] + len(file))
            files[offsets[-2] : offsets[-1]] = file
            rows.append((source._replace(image=b"") if file else source, is_corrupted))
        return StoredChunk(slot, np.array(offsets), pickle.dumps(rows))


class DecoderService:
    """Preprocesses the chunk in a slot, and leaves its crops there."""

    def __init__(self, slots: SharedSlots, preprocessor: Preprocessor) -> None:
        self._slots, self._preprocessor = slots, preprocessor

    def configure_process(self) -> None:
        """Lower the calling process's priority, and limit torch to one thread."""
        os.nice(DECODER_NICENESS)
        torch.set_num_threads(1)

    def preprocess_chunk(
        self, chunk: StoredChunk, input_spec: DenoiserInputSpec | None, allow_gpu_decode: bool
    ) -> PreprocessedChunk:
        """Run `Preprocessor.preprocess_rows` on `chunk`, with its slot as the output buffer."""
        files, rows = self._slots.get_files(chunk.slot), []
        for index, (source, is_corrupted) in enumerate(pickle.loads(chunk.pickled_rows)):
            file = files[chunk.offsets[index] : chunk.offsets[index + 1]].tobytes()
            rows.append(RawRow(source._replace(image=file) if file else source, is_corrupted))
        pixels = self._slots.get_pixels(chunk.slot)
        return self._preprocessor.preprocess_rows(
            rows, input_spec, pixels, allow_gpu_decode=allow_gpu_decode
        )
