"""Each encoder's outputs, compared with open_clip's."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.tiny_model import save_tiny_model
from scanner.models.batch_size import OUT_OF_MEMORY_WARNING
from scanner.models.clip import cpu_encoder
from scanner.models.clip.cpu_encoder import CpuEncoder
from scanner.models.clip.cuda_encoder import CudaEncoder
from scanner.models.clip.linear import BlasLinear, Fp8Linear, FusedLinear, PackedLinear
from scanner.models.clip.open_clip_encoder import OpenClipEncoder
from scanner.models.clip.towers import PrecisionPolicy
from tests.models.support import CPU, build_test_batch, get_warnings, load_model


def create_cuda_encoder(model, batch_size, backend="eager", image_linear=FusedLinear):
    """Return the encoder of a GPU's compiled path, running on the CPU."""
    torch.compiler.reset()
    text_policy = PrecisionPolicy(torch.float16, FusedLinear, FusedLinear, compile_backend=backend)
    image_policy = replace(text_policy, low_precision_linear=image_linear)
    return CudaEncoder(model, CPU, image_policy, text_policy, batch_size)


@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("path", [PackedLinear, BlasLinear, "open_clip"])
def test_float32_paths_match_open_clip(tmp_path, monkeypatch, path, quick_gelu):
    model, transform = load_model(save_tiny_model(tmp_path, quick_gelu=quick_gelu))
    pixels, tokens, image_outputs, caption_outputs = build_test_batch(model, transform, 70)
    monkeypatch.setattr(cpu_encoder, "select_float32_linear", lambda: path)
    encoder = OpenClipEncoder(model, CPU, 1) if path == "open_clip" else CpuEncoder(model, 2)
    assert_close(encoder.encode_images(pixels)(), image_outputs, rtol=0, atol=2e-5)
    assert_close(encoder.encode_captions(tokens)(), caption_outputs, rtol=0, atol=2e-5)


def test_cpu_outputs_are_bit_identical_for_any_batch_size(tiny_model):
    """The first caption is one word, so its matrix products have only three rows."""
    model, transform = load_model(tiny_model)
    pixels, tokens, _, _ = build_test_batch(model, transform, 12)
    encoder = CpuEncoder(model, 2)
    for encode, inputs in ((encoder.encode_images, pixels), (encoder.encode_captions, tokens)):
        expected = encode(inputs)()
        for row_count in (1, 2, 3, 5, 9):
            assert torch.equal(encode(inputs[:row_count])(), expected[:row_count])


def test_cuda_encoder_runs_one_thread_at_a_time(tiny_model):
    """A graph's buffers would otherwise mix the rows of a scan with those of its denoiser."""
    model, transform = load_model(tiny_model)
    pixels, tokens, _, _ = build_test_batch(model, transform, 1)
    encoder, events = create_cuda_encoder(model, 1, backend=None), []
    for tower in (encoder._image_tower, encoder._text_tower):
        tower.register_forward_pre_hook(lambda *_: events.append("start") or time.sleep(0.05))
        tower.register_forward_hook(lambda *_: events.append("end"))
    calls = [(encoder.encode_images, pixels), (encoder.encode_captions, tokens)] * 2
    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(lambda call: call[0](call[1])(), calls))
    assert events == ["start", "end"] * len(calls)


def test_open_clip_encoder_keeps_concurrent_calls_apart(tiny_model):
    """Its hooks are on shared blocks, so they would otherwise record another thread's rows."""
    model, transform = load_model(tiny_model)
    pixels, _, image_outputs, _ = build_test_batch(model, transform, 4)
    encoder = OpenClipEncoder(model, CPU, 1)
    model.visual.conv1.register_forward_pre_hook(lambda *_: time.sleep(0.05))
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda row: encoder.encode_images(row)(), pixels.split(1)))
    assert_close(torch.cat(outputs), image_outputs, rtol=0, atol=2e-5)


def test_cuda_encoder_compiles_four_float16_graphs(tiny_model):
    model, transform = load_model(tiny_model)
    pixels, tokens, image_outputs, caption_outputs = build_test_batch(model, transform, 40)
    graph_dtypes = []

    def record_graph(graph, inputs):
        graph_dtypes.append({tensor.dtype for tensor in inputs})
        return graph.forward

    encoder = create_cuda_encoder(model, 16, record_graph)
    for rows in (slice(40), slice(1), slice(3, 20)):
        for encode, inputs, expected in (
            (encoder.encode_images, pixels, image_outputs),
            (encoder.encode_captions, tokens, caption_outputs),
        ):
            assert_close(encode(inputs[rows])(), expected[rows], rtol=0, atol=0.02)
    assert graph_dtypes == [{torch.float16}] * 4, "one for images, and one for each caption length"
    outputs = encoder.encode_images(pixels)()
    assert not torch.equal(outputs, outputs.half().float()), "the projection is not in float16"
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_fp8_compiles_without_graph_breaks_and_is_independent_of_the_batch(tiny_model):
    model, transform = load_model(tiny_model)
    pixels, _, expected, _ = build_test_batch(model, transform, 16)
    encoder = create_cuda_encoder(model, 16, image_linear=Fp8Linear)
    actual = encoder.encode_images(pixels)()
    assert 0.005 < (actual - expected).norm() / expected.norm() < 0.08
    assert torch.equal(encoder.encode_images(pixels[:3])(), actual[:3])


@pytest.mark.parametrize("path", ["compiled", "open_clip"])
def test_out_of_memory_reduces_batch_size_and_preserves_outputs(tiny_model, caplog, path):
    model, transform = load_model(tiny_model)
    pixels, tokens, image_outputs, caption_outputs = build_test_batch(model, transform, 40)

    def check_memory(_, inputs):
        if len(inputs[0]) > max_row_count:
            raise torch.OutOfMemoryError

    if path == "compiled":
        encoder = create_cuda_encoder(model, 32)
        encoder._image_tower.register_forward_pre_hook(check_memory)
        encoder._text_tower.register_forward_pre_hook(lambda _, inputs: check_memory(_, inputs[0]))
    else:
        encoder = OpenClipEncoder(model, CPU, 1)
        model.visual.register_forward_pre_hook(check_memory)
        model.token_embedding.register_forward_pre_hook(check_memory)
    for max_row_count in (64, 9, 3):  # more shapes than torch's default recompile limit
        assert_close(encoder.encode_captions(tokens)(), caption_outputs, rtol=0, atol=0.02)
        assert_close(encoder.encode_images(pixels)(), image_outputs, rtol=0, atol=0.02)
        assert get_warnings(caplog) == [OUT_OF_MEMORY_WARNING] * (max_row_count < 32)
    max_row_count = 0
    with pytest.raises(torch.OutOfMemoryError):
        encoder.encode_images(pixels)
