"""`shardscan slerp`, with nearest rows and with a tiny unCLIP decoder."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import scanner
from benchmarks.tiny_model import save_tiny_unclip
from scanner import RefusedError
from scanner.analysis.wclip import slerp_figure
from scanner.analysis.wclip.inspect import inspect
from scanner.analysis.wclip.slerp import slerp
from scanner.analysis.wclip.slerp_context import RAW_SPACE, WHITENED_SPACE
from scanner.analysis.wclip.slerp_metrics import compute_image_metrics
from scanner.geometry import Space
from tests.analysis.support import normalize_rows, run_cli_in_process
from tests.edited_runs import copy_run_with_state
from tests.support import encode_image, make_image, make_rows, query_rows, write_shard

ROW_COUNT = 40


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, reference):
    """A directory with `data`, its `run`, and the first two images as `0.jpg` and `1.jpg`."""
    directory = tmp_path_factory.mktemp("slerp")
    write_shard(directory / "data/a.parquet", range(ROW_COUNT))
    edge_cases = {
        "id": ["corrupt", "repeated", "repeated"],
        "image": [b"?", encode_image(make_image(50)), encode_image(make_image(51))],
        "caption": ["a cat"] * 3,
    }
    write_shard(directory / "data/b.parquet", pa.table(edge_cases))
    scanner.scan(directory / "data", directory / "run", reference=reference, duplicates=False)
    for seed in (0, 1):
        (directory / f"{seed}.jpg").write_bytes(encode_image(make_image(seed)))
    return directory


@pytest.fixture(scope="module")
def unclip_directory(tmp_path_factory):
    pytest.importorskip("transformers", reason="the decoder extra is not installed")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # On tensors this small, more threads only add synchronization.
    yield save_tiny_unclip(tmp_path_factory.mktemp("unclip"), dimensions=16)
    torch.set_num_threads(thread_count)


@pytest.fixture
def strip_images(monkeypatch):
    """The step images of the most recently drawn strip, by space."""
    images_by_space, draw_strip = {}, slerp_figure.draw_strip

    def record_strip(endpoint_tiles, tiles_by_space, *arguments):
        for space_name, tiles in tiles_by_space.items():
            images_by_space[space_name] = [tile.image for tile in tiles]
        return draw_strip(endpoint_tiles, tiles_by_space, *arguments)

    monkeypatch.setattr(slerp_figure, "draw_strip", record_strip)
    return images_by_space


def test_each_step_shows_nearest_row_in_its_space(workspace, strip_images, tmp_path):
    run_directory = workspace / "run"
    summary = slerp(workspace / "0.jpg", "id1", tmp_path / "strip.png", run=run_directory, steps=3)
    sql = """SELECT id, image_embedding FROM embeddings
             WHERE shard = 'a.parquet' OR row > 0 ORDER BY shard, row"""
    ids, whitened = zip(*query_rows(run_directory, sql), strict=True)
    vectors_by_space = {
        WHITENED_SPACE: np.array(whitened),
        RAW_SPACE: Space.load(run_directory).unwhiten(whitened),
    }
    for space_name, vectors in vectors_by_space.items():
        unit_vectors = normalize_rows(vectors)
        first_step, _, opposite_step, _ = steps = summary.walks[space_name]
        assert [step.degrees for step in steps] == [0, 120, 180, 240]
        assert (first_step.id, first_step.cosine) == ("id0", pytest.approx(1, abs=1e-3))
        assert opposite_step.id == ids[(unit_vectors @ unit_vectors[0]).argmin()]
        assert np.cos(np.radians(summary.angles[space_name])) == pytest.approx(
            unit_vectors[0] @ unit_vectors[1], abs=2e-3
        )
        assert strip_images[space_name][0].size == make_image(0).size
    assert summary.walks[RAW_SPACE][2].norm > 2 * summary.walks[WHITENED_SPACE][2].norm
    assert Image.open(summary.strip).width > 4 * 150


def test_inspect_resolves_run_to_its_reference(workspace):
    assert inspect(workspace / "run").reference == str(workspace / "run/reference")


def test_image_modified_after_scan_is_omitted(workspace, strip_images, tmp_path, capsys):
    data_directory = shutil.copytree(workspace / "data", tmp_path / "data")
    write_shard(data_directory / "a.parquet", make_rows([99, *range(1, ROW_COUNT)]))
    run_directory = copy_run_with_state(workspace / "run", tmp_path, data=[str(data_directory)])
    options = ("--run", run_directory, "--out", tmp_path / "strip.svg", "--steps", 2)
    assert run_cli_in_process("slerp", "id0", "id1", *options) == 0
    assert [image is None for image in strip_images[WHITENED_SPACE]] == [True, False]
    stdout, stderr = capsys.readouterr()
    assert "1.00  id0" in stdout
    assert "The strip omits 1 image" in stderr


@pytest.mark.slow
def test_decoder_generates_steps_and_norm_drift(
    workspace, reference, unclip_directory, strip_images, tmp_path, capsys
):
    exit_code = run_cli_in_process(
        *("slerp", workspace / "0.jpg", workspace / "1.jpg", "--out", tmp_path / "strip.png"),
        *("--reference", reference, "--decoder", unclip_directory, "--steps", 2, "--repeats", 1),
    )
    assert exit_code == 0
    stdout, stderr = capsys.readouterr()
    first_pixels, opposite_pixels = map(np.asarray, strip_images[WHITENED_SPACE])
    raw_first_pixels, raw_opposite_pixels = map(np.asarray, strip_images[RAW_SPACE])
    assert first_pixels.shape == (16, 16, 3)
    # At 0°, both spaces have the same embedding and the same noise.
    assert np.abs(first_pixels.astype(int) - raw_first_pixels).max() <= 1
    assert (opposite_pixels != first_pixels).any()
    assert (opposite_pixels != raw_opposite_pixels).any()

    def get_cells(label):
        (line,) = (line for line in stdout.splitlines() if line.lstrip().startswith(label))
        return line.split()

    for space_name, (_, opposite_image) in strip_images.items():
        total_variation = compute_image_metrics(opposite_image).total_variation
        assert get_cells(f"{space_name}, 180°")[-4] == f"{total_variation:.1f}"
    initial_norm = get_cells("0°")[1]
    assert get_cells("Norms, as generated")[-2] == get_cells("Norms, rescaled")[-2] == initial_norm
    assert "trained for different weights" in stderr  # Both CLIP models have random weights.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"run": None}, "Specify --run"),
        ({"reference": "ref"}, "not both"),
        ({"steps": 1}, "--steps must be"),
        ({"repeats": 2}, "--repeats requires --decoder"),
        ({"out": "strip.txt"}, r"\.png"),
        ({"target": "id0"}, "less than 1° apart"),
        ({"target": "unknown"}, "neither an image file nor an id"),
        ({"target": "corrupt"}, "no usable image"),
        ({"target": "repeated"}, "Different images"),
        ({"target": __file__}, "not an image"),
        ({"decoder": "./missing"}, "neither a directory nor a hub name"),
        ({"decoder": "."}, "not a Stable unCLIP pipeline"),
        ({"decoder": "wrong-size"}, "768 dimensions.* 16"),
        pytest.param(
            {"decoder": "config-only"},
            "Cannot load the pipeline|needs transformers",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_invalid_arguments_are_rejected(workspace, overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pipeline_name, embedding_size in (("wrong-size", 768), ("config-only", 16)):
        directory = tmp_path / pipeline_name / "image_normalizer"
        directory.mkdir(parents=True)
        (directory / "config.json").write_text(f'{{"embedding_dim": {embedding_size}}}')
    with pytest.raises(RefusedError, match=message):
        slerp(**{"source": "id0", "target": "id1", "run": workspace / "run"} | overrides)
    assert not (tmp_path / "slerp.png").exists()
