"""Runs a model on a GPU, in a few fixed shapes that are replayed as CUDA graphs."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from scanner.errors import describe_error
from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.clip.architectures import get_architecture
from scanner.models.clip.towers import PrecisionPolicy, compute_caption_lengths
from scanner.models.cuda import TensorFuture, copy_to_device, create_future

logger = logging.getLogger(__name__)

GPU_BATCH_SIZE = 256
GPU_CAPTION_LENGTHS = (16, 32)  # and the model's context length
MAX_COMPILED_SHAPES = 64  # four for each size that a batch can shrink to
Tower = Callable[[Tensor], Tensor]


class CudaEncoder:
    """An `Encoder` that splits and pads its inputs to the fixed shapes.

    Args:
        model: An open_clip model that has an `Architecture`.
        device: A GPU, or in tests the CPU, where no graph is captured.
        image_policy: The image tower's policy.
        text_policy: The text tower's policy.
        batch_size: The number of rows in a batch of images or of short captions.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        image_policy: PrecisionPolicy,
        text_policy: PrecisionPolicy,
        batch_size: int = GPU_BATCH_SIZE,
    ) -> None:
        self._device, self._batch_size = device, AdaptiveBatchSize(batch_size)
        architecture = get_architecture(model)
        self._image_tower = architecture.build_image_tower(image_policy).to(device)
        self._text_tower = architecture.build_text_tower(text_policy).to(device)
        max_length = model.context_length
        short_lengths = GPU_CAPTION_LENGTHS if architecture.is_causal else ()
        self._lengths = [*(length for length in short_lengths if length < max_length), max_length]
        self._graphs: dict[tuple[int, ...], CudaGraphRunner] = {}
        # The graphs share their memory, and an image denoiser calls from a thread of its own.
        self._lock = threading.Lock()
        if device.type == "cuda":
            self._capture_graphs(model.visual.image_size, batch_size)

    @torch.inference_mode()
    def encode_images(self, pixels_BHWC: Tensor) -> TensorFuture:
        return self._enqueue_batches(partial(self._run_padded, self._image_tower, pixels_BHWC))

    @torch.inference_mode()
    def encode_captions(self, tokens_BT: Tensor) -> TensorFuture:
        return self._enqueue_batches(partial(self._run_by_length, tokens_BT))

    def _enqueue_batches(self, run_batches: Callable[[int], Tensor]) -> TensorFuture:
        with self._lock:
            return create_future(self._batch_size.run_with_oom_retry(run_batches))

    def _run_by_length(self, tokens_BT: Tensor, batch_size: int) -> Tensor:
        lengths_B = compute_caption_lengths(tokens_BT, is_causal=self._text_tower.is_causal)
        buckets_B = torch.bucketize(lengths_B, torch.tensor(self._lengths))
        outputs = []
        for bucket in buckets_B.unique().tolist():
            tokens = tokens_BT[buckets_B == bucket, : self._lengths[bucket]]
            bucket_batch_size = _get_caption_batch_size(batch_size, bucket)
            outputs.append(self._run_padded(self._run_text_tower, tokens, bucket_batch_size))
        order_B = copy_to_device(buckets_B.argsort(stable=True).argsort(), self._device)
        return torch.cat(outputs)[order_B]

    def _run_text_tower(self, tokens_BT: Tensor) -> Tensor:
        return cast(Tensor, self._text_tower([tokens_BT]))

    @torch.inference_mode()
    def _capture_graphs(self, image_size: tuple[int, int], batch_size: int) -> None:
        """Capture now, since a capture fails if another thread waits for the GPU meanwhile."""
        try:
            pixels = torch.zeros(batch_size, *image_size, 3, dtype=torch.uint8, device=self._device)
            calls: list[tuple[Tower, Tensor]] = [(self._image_tower, pixels)]
            for bucket, length in enumerate(self._lengths):
                shape = _get_caption_batch_size(batch_size, bucket), length
                calls.append((self._run_text_tower, pixels.new_zeros(shape, dtype=torch.int64)))
            for tower, inputs in calls:
                _call_tower(tower, inputs)  # compiles, which cannot be captured
        except torch.OutOfMemoryError:
            return  # the first batch reduces the batch size, and logs that
        try:
            pool = torch.cuda.graph_pool_handle()
            self._graphs = {
                inputs.shape: CudaGraphRunner(tower, inputs, pool) for tower, inputs in calls
            }
        except RuntimeError as error:
            logger.warning("A worker runs without CUDA graphs: %.300s.", describe_error(error))

    def _run_padded(self, tower: Tower, inputs: Tensor, batch_size: int) -> Tensor:
        if self._batch_size.is_reduced:
            self._graphs.clear()  # they hold a whole batch's memory
        shape, outputs = (batch_size, *inputs.shape[1:]), []
        for chunk in copy_to_device(inputs, self._device).split(batch_size):
            padded = chunk
            if len(chunk) < batch_size:
                padded = torch.cat([chunk, chunk.new_zeros(batch_size - len(chunk), *shape[1:])])
            outputs.append(_call_tower(self._graphs.get(shape, tower), padded)[: len(chunk)])
        return torch.cat(outputs)


class CudaGraphRunner:
    """A tower's kernels for one shape, as a CUDA graph: one launch instead of hundreds."""

    def __init__(self, tower: Tower, inputs: Tensor, pool: Any) -> None:
        self._inputs, self._graph = inputs, torch.cuda.CUDAGraph()
        # After a failed capture, `torch.cuda.graph` leaves its own stream current.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"),
        ):
            self._outputs = _call_tower(tower, inputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        self._inputs.copy_(inputs)
        self._graph.replay()
        return self._outputs.clone()


def _call_tower(tower: Tower, inputs: Tensor) -> Tensor:
    with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_SHAPES):  # it is per thread
        return tower(inputs)


def _get_caption_batch_size(batch_size: int, bucket: int) -> int:
    return max(batch_size >> bucket, 1)  # long captions are rarer, and cost more
