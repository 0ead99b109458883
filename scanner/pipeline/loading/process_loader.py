"""Loads rows in other processes, since a GPU consumes them faster than one interpreter can.

    reader process ─ slot ─ decoder process ─ slot ─ JPEG engines ─ views on the device

No image file passes through the worker's own process, which handles one message for each chunk.
"""

import ctypes
import os
import queue
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch

from scanner.models.cuda import create_future, create_priority_stream, use_stream
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.loading import loader_service
from scanner.pipeline.loading.gpu_decoding import CropDecoder
from scanner.pipeline.loading.loader_service import (
    DecoderService,
    ReaderService,
    SharedSlots,
    StoredChunk,
)
from scanner.pipeline.loading.nvjpeg import NvjpegError
from scanner.pipeline.loading.preprocessing import PreprocessedChunk, Preprocessor
from scanner.pipeline.loading.process_pool import start_processes
from scanner.pipeline.loading.thread_loader import ChunkJob, LoadedChunk
from scanner.runs.parts import RowRange, count_rows

PROCESS_CHUNK_SIZE = 64
MAX_READERS = 4
STREAM_COUNT = 4  # each spends most of its time waiting for the JPEG engines


class _ResourcePool[Resource]:
    """Lends each resource to one thread at a time."""

    def __init__(self, resources: Iterable[Resource]) -> None:
        self._idle = queue.LifoQueue[Resource]()
        for resource in resources:
            self._idle.put(resource)
        self.acquire, self.release = self._idle.get, self._idle.put

    @contextmanager
    def borrow(self) -> Iterator[Resource]:
        """Block until a resource is idle, and hold it until the context exits."""
        resource = self.acquire()
        try:
            yield resource
        finally:
            self.release(resource)


class ProcessLoader:
    """A `Loader` once `connect` has been called. Its processes start while the model loads.

    Args:
        cpu_count: The number of decoder processes.
    """

    chunk_size = PROCESS_CHUNK_SIZE

    def __init__(self, cpu_count: int) -> None:
        self.reader_count, self.thread_count = min(cpu_count, MAX_READERS), cpu_count + STREAM_COUNT
        self.max_chunks_in_flight = self.thread_count + 2 * self.reader_count
        # Unlike /dev/shm, a memfd is not limited in a container. Conda's `os` has no binding.
        self._fd: int = ctypes.CDLL(None).memfd_create(b"shardscan", 1)  # MFD_CLOEXEC
        weakref.finalize(self, os.close, self._fd)
        process_count = self.reader_count + cpu_count
        processes = start_processes(process_count, loader_service.__name__, self._fd)
        self._readers, self._decoders = processes[cpu_count:], processes[:cpu_count]
        self._idle_decoders = _ResourcePool(self._decoders)
        self._free_slots = _ResourcePool(range(self.max_chunks_in_flight))

    def connect(
        self, preprocessor: Preprocessor, device: torch.device, gpu_decoders: Sequence[CropDecoder]
    ) -> None:
        """Configure the processes.

        Args:
            preprocessor: The object that each decoder process runs.
            device: The device that receives the views.
            gpu_decoders: One for each stream, or none to decode every image on the CPU.
        """
        pixels_shape = (self.chunk_size, *preprocessor.cropper.views_shape)
        self._slots = SharedSlots(fd=self._fd, pixels_shape=pixels_shape)
        os.ftruncate(self._fd, self.max_chunks_in_flight * self._slots.slot_bytes)
        for reader in self._readers:
            reader.install_service(ReaderService(self._slots))
        for decoder in self._decoders:
            decoder.install_service(DecoderService(self._slots, preprocessor))
        for decoder in self._decoders:
            decoder.call_method("configure_process")
        self._device, self._has_gpu_decoders = device, bool(gpu_decoders)
        self._streams = _ResourcePool(
            (create_priority_stream(device), gpu_decoders[index] if gpu_decoders else None)
            for index in range(len(gpu_decoders) or STREAM_COUNT)
        )

    def read_chunks(
        self,
        reader_index: int,
        row_ranges: Sequence[RowRange],
        input_spec: DenoiserInputSpec | None,
    ) -> Iterator[ChunkJob]:
        reader, remaining_row_count = self._readers[reader_index], count_rows(row_ranges)
        reader.call_method("open_ranges", row_ranges)
        while remaining_row_count:
            slot = self._free_slots.acquire()
            try:
                stored: StoredChunk = reader.call_method("read_chunk", slot)
            except BaseException:
                self._free_slots.release(slot)
                raise
            remaining_row_count -= (row_count := len(stored.offsets) - 1)
            yield ChunkJob(row_count, partial(self._load_chunk, stored, input_spec))

    def _load_chunk(self, stored: StoredChunk, input_spec: DenoiserInputSpec | None) -> LoadedChunk:
        try:
            # A denoiser's input is computed from the full image, so the CPU must decode it.
            if self._has_gpu_decoders and not input_spec:
                with suppress(NvjpegError, torch.OutOfMemoryError):
                    return self._transfer_views(stored, self._preprocess_chunk(stored, None, True))
            return self._transfer_views(stored, self._preprocess_chunk(stored, input_spec, False))
        finally:
            self._free_slots.release(stored.slot)

    def _preprocess_chunk(
        self, stored: StoredChunk, input_spec: DenoiserInputSpec | None, allow_gpu_decode: bool
    ) -> PreprocessedChunk:
        with self._idle_decoders.borrow() as decoder:
            chunk: PreprocessedChunk = decoder.call_method(
                "preprocess_chunk", stored, input_spec, allow_gpu_decode
            )
        return chunk

    def _transfer_views(self, stored: StoredChunk, chunk: PreprocessedChunk) -> LoadedChunk:
        """Gather the chunk's views on the device. The slot is unused once this returns."""
        on_gpu_I = chunk.needs_gpu_decode_I
        cpu_views = torch.from_numpy(self._slots.get_pixels(stored.slot)[: (~on_gpu_I).sum()])
        with self._streams.borrow() as (stream, gpu_decoder), use_stream(stream):
            if not (gpu_decoder and on_gpu_I.any()):
                return LoadedChunk(chunk, create_future(cpu_views.to(self._device, copy=True)))
            rows = np.flatnonzero(chunk.has_image_N)[on_gpu_I]
            sizes = [chunk.metadata[name].take(rows).to_numpy() for name in ("width", "height")]
            spans = np.stack([stored.offsets[rows], stored.offsets[rows + 1]], 1)
            views = gpu_decoder(self._slots.get_files(stored.slot), spans, np.stack(sizes, 1))
            if len(cpu_views):
                order = torch.from_numpy(on_gpu_I.argsort(stable=True).argsort())
                views = torch.cat([cpu_views.to(self._device), views])[order]
            return LoadedChunk(chunk, create_future(views))
