"""Scans with the default bfloat16 or INT8, and with `--precision`."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import scanner
from benchmarks.baselines import compute_agreement, read_score_files
from scanner import RefusedError
from scanner.models.clip.cpu_int8 import has_cpu_int8
from scanner.models.clip.linear import has_cpu_bfloat16
from tests.support import encode_image, make_image, read_scores, write_shard

pytestmark = pytest.mark.slow
OPTIONS = {"device": "cpu", "duplicates": False}


@pytest.fixture
def _allow_approximations_for_any_model(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("site")
    (directory / "sitecustomize.py").write_text(
        "from scanner.models.weights import ModelSpec\n"
        "ModelSpec.allows_approximations = property(lambda spec: spec.precision != 'float32')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


def read_image_norms(run):
    return read_score_files(run)["image_norm"].to_numpy()


def test_default_precision_matches_float32_and_is_independent_of_the_batch(
    tmp_path, shared_data, capsys
):
    data = shared_data / "coco-full"
    scanner.scan(data, tmp_path / "default", **OPTIONS)
    prefix = "bfloat16 and " if has_cpu_bfloat16() else "INT8 and " * has_cpu_int8()
    assert f"the CPU ({prefix}float32)" in capsys.readouterr().err
    scanner.scan(data, tmp_path / "float32", precision="float32", **OPTIONS)
    assert "the CPU (float32)" in capsys.readouterr().err
    default_norms = read_image_norms(tmp_path / "default")
    agreement = compute_agreement(default_norms, read_image_norms(tmp_path / "float32"))
    assert agreement.rank_correlation >= 0.999
    assert 0 < agreement.median_error <= 0.003

    subset = pq.read_table(data).slice(7, 11)  # a full chunk, and a chunk of one row
    scanner.scan(write_shard(tmp_path / "a.parquet", subset), tmp_path / "subset", **OPTIONS)
    assert [*read_image_norms(tmp_path / "subset")] == [*default_norms[7:18]]


@pytest.mark.skipif(not has_cpu_bfloat16(), reason="needs AVX-512 BF16")
@pytest.mark.usefixtures("_allow_approximations_for_any_model")
def test_low_variance_images_are_fitted_and_scanned_in_float32(tmp_path, tiny_model, capsys):
    scene = np.asarray(make_image(0).resize((32, 32))) // 2 + 60  # the model's size: no resampling
    frames = scene + np.random.default_rng(0).integers(0, 12, (300, *scene.shape), np.uint8)
    rows = pa.table({"image": [encode_image(Image.fromarray(frame), "PNG") for frame in frames]})
    data, options = write_shard(tmp_path / "a.parquet", rows), {"model": tiny_model, **OPTIONS}
    scanner.scan(data, tmp_path / "fitted", **options)
    assert "Restarting the fit at a higher precision" in capsys.readouterr().err
    scanner.scan(data, tmp_path / "reused", reference=tmp_path / "fitted/reference", **options)
    assert "(bfloat16 and float32) would change" in capsys.readouterr().err
    scanner.scan(data, tmp_path / "float32", precision="float32", **options)
    expected = read_scores(tmp_path / "float32")
    assert read_scores(tmp_path / "fitted") == read_scores(tmp_path / "reused") == expected


def test_fp8_requires_its_own_reference_and_run(
    tmp_path, tiny_model, reference_data, reference, capsys
):
    data, run = write_shard(tmp_path / "a.parquet", range(500, 560)), tmp_path / "run"
    with pytest.raises(RefusedError, match="Omit --precision, or fit a reference with fp8"):
        scanner.scan(data, run, reference=reference, precision="fp8", **OPTIONS)
    with pytest.raises(RefusedError, match="built-in one is for auto, not fp8"):
        scanner.scan(data, run, precision="fp8", **OPTIONS)
    with pytest.raises(RefusedError, match="auto, float32, int8 or fp8, not 'half'"):
        scanner.scan(data, run, precision="half", **OPTIONS)

    scanner.fit(reference_data, tmp_path / "ref", model=tiny_model, precision="fp8", device="cpu")
    capsys.readouterr()
    scanner.scan(data, run, reference=tmp_path / "ref", **OPTIONS)
    assert "FP8 and float32" in capsys.readouterr().err
    scanner.scan(data, tmp_path / "default", reference=reference, **OPTIONS)
    agreement = compute_agreement(read_image_norms(run), read_image_norms(tmp_path / "default"))
    assert 0.001 < agreement.median_error < 0.2
    with pytest.raises(RefusedError, match="--precision is auto, and the run's is fp8"):
        scanner.scan(data, run, precision="auto", **OPTIONS)
