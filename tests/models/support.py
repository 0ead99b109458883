"""Loads tiny models, and computes their expected outputs with open_clip alone."""

import logging

import numpy as np
import open_clip
import torch

from scanner.models.clip.architectures import find_architecture
from scanner.models.clip.embedder import Embedder
from scanner.models.clip.loading import load_open_clip
from scanner.models.clip.preprocessing import ResizeCrop
from scanner.models.weights import resolve_model
from tests.support import WORDS, make_image

CPU = torch.device("cpu")


def get_warnings(caplog, logger_prefix="scanner"):
    """Return the messages of the captured warnings whose logger starts with `logger_prefix`."""
    return [
        message
        for name, level, message in caplog.record_tuples
        if name.startswith(logger_prefix) and level == logging.WARNING
    ]


def load_model(directory):
    """Return the open_clip model in `directory`, and its image transform."""
    return load_open_clip(resolve_model(str(directory)))[:2]


def create_embedder(directory, thread_count=1):
    return Embedder(resolve_model(str(directory)), CPU, thread_count)


@torch.inference_mode()
def build_test_batch(model, transform, row_count):
    """Return crops, tokens, and the outputs that an encoder must give for each."""
    images = [make_image(seed) for seed in range(row_count)]
    pixels = torch.from_numpy(np.stack([*map(ResizeCrop(model, transform), images)]))
    captions = [" ".join((WORDS * 9)[: 1 + 7 * row % 90]) for row in range(row_count)]
    inputs, tokens = torch.stack([*map(transform, images)]), open_clip.tokenize(captions)
    image_outputs, caption_outputs = model.encode_image(inputs), model.encode_text(tokens)
    if find_architecture(model):
        image_outputs = torch.cat([image_outputs, _compute_image_features(model, inputs)], 1)
        caption_outputs = torch.cat([caption_outputs, _compute_text_features(model, tokens)], 1)
    return pixels, tokens, image_outputs, caption_outputs


def _compute_image_features(model, inputs):
    """With three blocks, one hidden feature comes from the first, and the rest from the second."""
    layers = model.visual.forward_intermediates(inputs, output_fmt="NLC", output_extra_tokens=True)
    first, second, _ = (tokens[:, 0] for tokens in layers["image_intermediates_prefix"])
    mean = layers["image_intermediates"][1].mean(1)
    return torch.cat([first, second, second, mean, second, mean], dim=1)


def _compute_text_features(model, tokens):
    first, second, _ = model.forward_intermediates(text=tokens)["text_intermediates"]
    features = [
        [first[row, end], second[row, end], second[row, end], second[row, 1 : end + 1].mean(0)]
        for row, end in enumerate(tokens.argmax(1))
    ]
    return torch.stack([torch.cat(row_features) for row_features in features])
