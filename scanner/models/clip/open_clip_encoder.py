"""Runs a model with open_clip's own forward pass."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.clip.architectures import find_architecture
from scanner.models.clip.hidden_features import (
    IMAGE_HIDDEN_FEATURES,
    TEXT_HIDDEN_FEATURES,
    HiddenFeatureCollector,
    IndexPooler,
    TokenPooler,
)
from scanner.models.clip.loading import PixelNormalizer, embed_images, embed_tokens
from scanner.models.clip.towers import compute_caption_lengths
from scanner.models.cuda import TensorFuture, create_future

MAX_BATCH_SIZE = 32


class OpenClipEncoder:
    """The float32 `Encoder` that is the last fallback, and the baseline of the others.

    Args:
        model: Any open_clip model. It has hidden features only if it has an `Architecture`.
        device: The device to move `model` to.
        thread_count: The number of intra-op threads.
    """

    def __init__(self, model: Any, device: torch.device, thread_count: int) -> None:
        torch.backends.cudnn.allow_tf32 = False  # keeps a GPU's convolutions in float32
        self._device, self._thread_count = device, thread_count
        self._batch_size = AdaptiveBatchSize(MAX_BATCH_SIZE)
        self._normalizer = PixelNormalizer(model).to(device)
        self._model, self._architecture = model.to(device), find_architecture(model)
        build_pool = self._architecture and self._architecture.build_attention_pool
        self._attention_pool = build_pool() if build_pool else None
        self._lock = threading.Lock()  # a call's hooks would also record another thread's rows

    def encode_images(self, pixels_BHWC: Tensor) -> TensorFuture:
        return self._run_in_batches(self._encode_image_batch, pixels_BHWC)

    def encode_captions(self, tokens_BT: Tensor) -> TensorFuture:
        return self._run_in_batches(self._encode_caption_batch, tokens_BT)

    def _encode_image_batch(self, pixels_BHWC: Tensor) -> Tensor:
        inputs = self._normalizer(pixels_BHWC).permute(0, 3, 1, 2)
        if not (architecture := self._architecture):
            return embed_images(self._model, inputs)
        positions_B = torch.zeros(len(inputs), dtype=torch.long, device=self._device)
        pooler = self._attention_pool or _create_pooler(positions_B, architecture.image_token_count)
        blocks = architecture.image_blocks
        collector = HiddenFeatureCollector(IMAGE_HIDDEN_FEATURES, len(blocks), pooler)
        return self._encode_with_hooks(embed_images, inputs, blocks, collector)

    def _encode_caption_batch(self, tokens_BT: Tensor) -> Tensor:
        if not (architecture := self._architecture):
            return embed_tokens(self._model, tokens_BT)
        positions_B = compute_caption_lengths(tokens_BT, is_causal=architecture.is_causal) - 1
        blocks, pooler = architecture.text_blocks, _create_pooler(positions_B, tokens_BT.shape[1])
        collector = HiddenFeatureCollector(TEXT_HIDDEN_FEATURES, len(blocks), pooler)
        return self._encode_with_hooks(embed_tokens, tokens_BT, blocks, collector)

    def _encode_with_hooks(
        self,
        embed_batch: Callable[[Any, Tensor], Tensor],
        inputs: Tensor,
        blocks: Sequence[torch.nn.Module],
        collector: HiddenFeatureCollector,
    ) -> Tensor:
        def record_output(block_index: int, _block: object, _inputs: object, x_BTW: Tensor) -> None:
            collector.record_block_output(block_index, x_BTW.flatten(0, 1))

        with ExitStack() as hooks:
            for index, block in enumerate(blocks):
                hooks.enter_context(block.register_forward_hook(partial(record_output, index)))
            return collector.concat_features(embed_batch(self._model, inputs))

    @torch.inference_mode()
    def _run_in_batches(
        self, encode_batch: Callable[[Tensor], Tensor], inputs: Tensor
    ) -> TensorFuture:
        torch.set_num_threads(self._thread_count)

        def encode_inputs(batch_size: int) -> Tensor:
            batches = inputs.split(batch_size)
            return torch.cat([encode_batch(batch.to(self._device)) for batch in batches])

        with self._lock:
            return create_future(self._batch_size.run_with_oom_retry(encode_inputs))


def _create_pooler(pooled_positions_B: Tensor, token_count: int) -> TokenPooler:
    sequence_count = len(pooled_positions_B)
    starts_B = torch.arange(sequence_count, device=pooled_positions_B.device) * token_count
    return IndexPooler(((sequence_count, token_count),), starts_B + pooled_positions_B)
