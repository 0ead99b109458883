"""SigLIP's towers and preprocessing, compared with open_clip's."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from benchmarks.tiny_model import TINY_SIGLIP_CONFIG, save_tiny_siglip
from scanner.models.clip import cpu_encoder
from scanner.models.clip.cpu_encoder import CpuEncoder
from scanner.models.clip.cuda_encoder import CudaEncoder
from scanner.models.clip.embedder import OPEN_CLIP_PATH
from scanner.models.clip.linear import BlasLinear, FusedLinear, PackedLinear
from scanner.models.clip.loading import load_open_clip
from scanner.models.clip.open_clip_encoder import OpenClipEncoder
from scanner.models.clip.preprocessing import ResizeCrop, create_cropper
from scanner.models.clip.towers import PrecisionPolicy, supports_fusion
from scanner.models.weights import resolve_model
from tests.models.support import CPU, create_embedder, get_warnings, load_model
from tests.support import WORDS, make_image


@torch.inference_mode()
def build_siglip_batch(directory, row_count):
    """Return a model, its inputs, and the outputs that an encoder must give for each."""
    model, transform, tokenizer = load_open_clip(resolve_model(str(directory)))
    images = [make_image(seed) for seed in range(row_count)]
    cropper = create_cropper(model, transform, approximate=False)
    pixels = torch.from_numpy(np.stack([*map(cropper, images)]))
    tokens = tokenizer([" ".join(WORDS[: 1 + row % 14]) for row in range(row_count)])
    inputs = torch.stack([*map(transform, images)])
    first, second, _ = model.visual.trunk.forward_intermediates(
        inputs, output_fmt="NLC", intermediates_only=True
    )
    image_outputs = [
        model.encode_image(inputs),
        *compute_image_features(model.visual.trunk, first, second),
    ]
    first, second, _ = model.text.forward_intermediates(tokens)["text_intermediates"]
    caption_outputs = [model.encode_text(tokens), *compute_text_features(first, second)]
    return model, pixels, tokens, torch.cat(image_outputs, 1), torch.cat(caption_outputs, 1)


def compute_image_features(trunk, first, second):
    """A pooled token is the output of timm's pooling before its projection and its MLP."""
    pool = copy.deepcopy(trunk.attn_pool)
    pool.proj, pool.mlp = torch.nn.Identity(), None
    first_token, second_token, mean = (
        pool(trunk.norm(first)),
        pool(trunk.norm(second)),
        second.mean(1),
    )
    return [first_token, second_token, second_token, mean, second_token, mean]


def compute_text_features(first, second):
    return [first[:, -1], second[:, -1], second[:, -1], second[:, 1:].mean(1)]


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("path", [PackedLinear, BlasLinear, "open_clip"])
def test_float32_paths_match_open_clip(tmp_path, monkeypatch, path, activation):
    config = TINY_SIGLIP_CONFIG["vision_cfg"]
    timm_arguments = config["timm_model_kwargs"] | {"act_layer": activation}
    save_tiny_siglip(tmp_path, vision_cfg=config | {"timm_model_kwargs": timm_arguments})
    model, pixels, tokens, image_outputs, caption_outputs = build_siglip_batch(tmp_path, 40)
    monkeypatch.setattr(cpu_encoder, "select_float32_linear", lambda: path)
    encoder = OpenClipEncoder(model, CPU, 1) if path == "open_clip" else CpuEncoder(model, 2)
    assert_close(encoder.encode_images(pixels)(), image_outputs, rtol=0, atol=1e-5)
    assert_close(encoder.encode_captions(tokens)(), caption_outputs, rtol=0, atol=2e-5)


def test_cpu_outputs_are_bit_identical_for_any_batch_size(tiny_siglip):
    model, pixels, tokens, _, _ = build_siglip_batch(tiny_siglip, 12)
    encoder = CpuEncoder(model, 2)
    for encode, inputs in ((encoder.encode_images, pixels), (encoder.encode_captions, tokens)):
        expected = encode(inputs)()
        for row_count in (1, 2, 3, 5, 9):
            assert torch.equal(encode(inputs[:row_count])(), expected[:row_count])


@pytest.mark.parametrize("is_compiled", [True, False])
def test_cuda_encoder_matches_open_clip_with_one_caption_length(tiny_siglip, is_compiled):
    model, pixels, tokens, image_outputs, caption_outputs = build_siglip_batch(tiny_siglip, 20)
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    backend = record_graph if is_compiled else None
    policy = PrecisionPolicy(torch.float16, FusedLinear, FusedLinear, backend)
    encoder = CudaEncoder(model, CPU, policy, policy, 16)
    for rows in (slice(20), slice(1)):
        assert_close(encoder.encode_images(pixels[rows])(), image_outputs[rows], rtol=0, atol=0.02)
        actual = encoder.encode_captions(tokens[rows])()
        assert_close(actual, caption_outputs[rows], rtol=0, atol=0.02)
    assert len(graphs) == 2 * is_compiled
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not supports_fusion(model)


def test_embedder_uses_the_optimized_path(tiny_siglip, caplog):
    embedder = create_embedder(tiny_siglip)
    outputs = embedder.encoder.encode_captions(embedder.tokenizer(["a cat"]))()
    assert [part.shape[1] for part in embedder.split_outputs(outputs)] == [32, 4 * 32]
    assert (embedder.description, get_warnings(caplog)) == ("float32", [])


@pytest.mark.parametrize("change", [{"reg_tokens": 1}, {"init_values": 0.5}, {"act_layer": "silu"}])
def test_variant_of_the_image_tower_runs_on_open_clip(tmp_path, caplog, change):
    config = TINY_SIGLIP_CONFIG["vision_cfg"]
    config = config | {"timm_model_kwargs": config["timm_model_kwargs"] | change}
    embedder = create_embedder(save_tiny_siglip(tmp_path, vision_cfg=config))
    assert embedder.description == OPEN_CLIP_PATH
    assert "no fast path" in get_warnings(caplog)[0]


@pytest.mark.parametrize("size", [(300, 100), (100, 300), (1, 1)])
def test_image_is_squashed_and_its_corners_are_not(tiny_siglip, tiny_model, size):
    model, transform = load_model(tiny_siglip)
    cropper, image = create_cropper(model, transform, approximate=False), make_image(0).resize(size)
    crop, other_views = np.split(cropper.extract_views(image), [32])
    assert np.array_equal(crop, transform.transforms[0](image))
    assert np.array_equal(
        other_views, ResizeCrop(*load_model(tiny_model)).extract_views(image)[32:]
    )


@pytest.mark.parametrize("size", [(3_000_000, 1), (1, 3_000_000)])
def test_strip_is_squashed_whole(tiny_siglip, size):
    image = Image.new("RGB", size, "red")
    image.paste("blue", (size[0] // 2, size[1] // 2, *size))
    views = create_cropper(*load_model(tiny_siglip), approximate=False).extract_views(image)
    assert (views[0, 0].tolist(), views[31, 31].tolist()) == ([255, 0, 0], [0, 0, 255])
