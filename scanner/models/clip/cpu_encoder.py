"""Runs a model on the CPU, with one single-threaded chunk on each core."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from scanner.models.clip.architectures import get_architecture
from scanner.models.clip.linear import select_float32_linear
from scanner.models.clip.towers import PrecisionPolicy, compute_caption_lengths
from scanner.models.cuda import TensorFuture

TOKENS_PER_CHUNK = 512  # keeps a layer's input in a core's cache


class CpuEncoder:
    """An `Encoder` whose threads each run whole chunks.

    With intra-op parallelism instead, all cores would stall whenever one decodes an image.

    Args:
        model: An open_clip model that has an `Architecture`.
        thread_count: The number of chunks that run concurrently.
        image_policy: The image tower's policy. The default, and the text tower's, is float32.
    """

    def __init__(
        self, model: Any, thread_count: int, image_policy: PrecisionPolicy | None = None
    ) -> None:
        linear_type = select_float32_linear()
        float32_policy = PrecisionPolicy(torch.float32, linear_type, linear_type)
        architecture = get_architecture(model)
        self._image_tower = architecture.build_image_tower(image_policy or float32_policy)
        self._text_tower = architecture.build_text_tower(float32_policy)
        self._images_per_chunk = max(TOKENS_PER_CHUNK // architecture.image_token_count, 1)
        self._executor = ThreadPoolExecutor(thread_count, "model", torch.set_num_threads, (1,))

    def encode_images(self, pixels_BHWC: Tensor) -> TensorFuture:
        chunks = pixels_BHWC.split(self._images_per_chunk)
        futures = [self._submit_chunk(self._image_tower, chunk) for chunk in chunks]
        return lambda: torch.cat([future.result() for future in futures])

    def encode_captions(self, tokens_BT: Tensor) -> TensorFuture:
        is_causal = self._text_tower.is_causal
        lengths_B, order_B = compute_caption_lengths(tokens_BT, is_causal=is_causal).sort()
        chunk_indices_B = lengths_B.cumsum(0) // TOKENS_PER_CHUNK
        futures = []
        for chunk_index in chunk_indices_B.unique():
            in_chunk_B = chunk_indices_B == chunk_index
            rows, lengths = order_B[in_chunk_B], lengths_B[in_chunk_B]
            groups = [tokens_BT[rows[lengths == length], :length] for length in lengths.unique()]
            futures.append(self._submit_chunk(self._text_tower, groups))
        return lambda: torch.cat([future.result() for future in futures])[order_B.argsort()]

    def _submit_chunk(self, tower: torch.nn.Module, inputs: object) -> Future[Tensor]:
        return self._executor.submit(torch.inference_mode()(tower), inputs)
