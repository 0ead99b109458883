"""SigLIP 2's pinned weights and tokenizer. The first use downloads 1.5 GB."""

import io

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image, ImageFilter
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import normalize

import scanner
from scanner.data.sample_images import read_sample_image
from scanner.models.clip.embedder import Embedder
from scanner.models.weights import PINNED_MODELS
from scanner.scorers.heads import WEIGHTS_DIRECTORY
from tests.models.support import CPU

pytestmark = pytest.mark.slow

SPEC = PINNED_MODELS["ViT-B-16-SigLIP2"]
CAPTIONS_BY_IMAGE = {
    "chelsea.png": ["eine getigerte Katze", "полосатая кошка", "一只虎斑猫"],
    "coffee.png": ["eine Tasse Kaffee", "чашка кофе", "一杯咖啡"],
    "rocket.jpg": ["eine Rakete vor dem Start", "ракета перед запуском", "发射前的火箭"],
}


def test_siglip_2_runs_on_the_optimized_path_with_its_tokenizer_and_heads():
    weights_path = scanner.download(SPEC.name)
    with safe_open(weights_path, "pt") as file:
        assert file.get_tensor("logit_scale").exp().item() == pytest.approx(SPEC.logit_scale)
    embedder = Embedder(SPEC, CPU, 2)
    assert embedder.description == "float32"  # so it has agreed with open_clip

    captions = [caption for texts in CAPTIONS_BY_IMAGE.values() for caption in texts]
    texts = [*captions, "It's a <eos> &amp; B_c!", "\ud83d 📷", "x" * 1_999]
    expected_tokenizer = open_clip.tokenizer.HFTokenizer(
        str(weights_path.parent), context_length=64, clean="canonicalize"
    )
    assert torch.equal(embedder.tokenizer(texts), expected_tokenizer(texts))

    files = map(read_sample_image, CAPTIONS_BY_IMAGE)
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    images.append(images[0].filter(ImageFilter.GaussianBlur(4)))
    pixels = torch.from_numpy(np.stack([*map(embedder.cropper, images)]))
    image_outputs = embedder.encoder.encode_images(pixels)()
    caption_outputs = embedder.encoder.encode_captions(embedder.tokenizer(captions))()
    images_ND, captions_MD = (
        normalize(embedder.split_outputs(outputs)[0])
        for outputs in (image_outputs[:3], caption_outputs)
    )
    assert (captions_MD @ images_ND.T).argmax(1).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]

    heads = load_file(WEIGHTS_DIRECTORY / f"{SPEC.name}.safetensors")
    logits_N2 = image_outputs @ heads["blur.weight"] + heads["blur.bias"]
    assert logits_N2.argmax(1).tolist() == [0, 0, 0, 1]
