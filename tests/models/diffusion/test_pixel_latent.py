"""Fits and scans with `--latent pixels`, and opens references of its earlier method."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import scanner
from scanner.checks.reference.store import Reference, StoredDenoiser
from scanner.models.diffusion.config import METHOD_VERSIONS, ImageDenoiserConfig
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest
from tests.models.diffusion.support import build_tiny_prior
from tests.support import (
    encode_image,
    make_image,
    make_rows,
    query_rows,
    read_scores,
    run_cli,
    snapshot_files,
    write_shard,
)

POORLY_RECONSTRUCTED_SQL = (
    "SELECT row FROM audit WHERE 'image_poorly_reconstructed' IN reasons ORDER BY row"
)


def write_fit_data(path):
    clean_files = make_rows(range(120))["image"].to_pylist()
    return write_shard(path, pa.table({"image": clean_files + [b""] * 180}))


def save_trained_prior(directory):
    """Train a tiny DDPM on smooth images, as those of `make_rows` are."""
    pipeline = build_tiny_prior("v_prediction")
    arrays = np.stack([make_image(seed).resize((16, 16)) for seed in range(1_000, 1_200)])
    images = torch.tensor(arrays).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.Adam(pipeline.unet.parameters(), 5e-3)
    for _ in range(100):
        clean, timesteps = images[torch.randint(200, (8,))], torch.randint(300, (8,))
        noise = torch.randn_like(clean)
        output = pipeline.unet(pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps)
        target = pipeline.scheduler.get_velocity(clean, noise, timesteps)
        optimizer.zero_grad()
        (output.sample - target).square().mean().backward()
        optimizer.step()
    pipeline.save_pretrained(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("has_prior", [False, True])
def test_binary_noise_is_flagged_and_rendered(tmp_path, tiny_model, has_prior):
    reference, run = tmp_path / "ref", tmp_path / "run"
    options = ["--prior", save_trained_prior(tmp_path / "prior")] if has_prior else ["--epochs", 5]
    data = write_fit_data(tmp_path / "fit.parquet")
    run_cli("fit", data, "--out", reference, "--model", tiny_model, "--latent", "pixels", *options)
    shutil.rmtree(tmp_path / "prior", ignore_errors=True)  # a scan needs only the reference
    assert (str(tmp_path / "prior") in (scanner.inspect(reference).prior or "")) == has_prior

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (16, 16)) > 0)
    noise_file = encode_image(noise if has_prior else noise.resize((64, 64)), "PNG")
    files = [*make_rows(range(500, 510))["image"].to_pylist(), noise_file, b""]
    data = write_shard(tmp_path / "data.parquet", pa.table({"image": files + files[::-1]}))
    scanner.scan(data, run, reference=reference, pictures=1, duplicates=False)
    errors = [row["recon_error"] for row in read_scores(run)]
    assert errors == errors[::-1]
    assert np.median(errors[:10]) == pytest.approx(1, abs=0.2)
    assert errors[10] > 1.5 * max(errors[:10])
    assert errors[11] is None
    assert query_rows(run, POORLY_RECONSTRUCTED_SQL) == [(10,), (13,)]
    (path,) = (run / "pictures").iterdir()
    panels = np.asarray(Image.open(path).convert("L"), float)
    original, reconstruction, heatmap = np.split(panels, 3, axis=1)
    assert original.shape == (256, 256)
    assert original.std() > 120
    assert reconstruction.std() < original.std()
    assert heatmap.mean() > 100


def test_released_config_keeps_its_identity_and_its_json():
    stored_fields = {"epochs": 2, "pipeline": None}
    config = ImageDenoiserConfig.model_validate(stored_fields)
    assert config.identity == (2, None)  # which the reference's fingerprint includes
    assert config.model_dump() == stored_fields


def save_with_denoiser(source, destination, method_version):
    config = ImageDenoiserConfig(epochs=2, pipeline=None, method_version=method_version)
    (file := Location.parse(destination.with_suffix(".weights"))).write_bytes(b"weights")
    denoiser = StoredDenoiser(config=config, digest=compute_digest(b"weights"), file=file)
    reference = replace(Reference.load(Location.parse(source)), denoiser=denoiser)
    reference.save(Location.parse(destination))
    return reference


@pytest.mark.parametrize(
    ("method_version", "message"),
    [(1, "needs a new fit"), (METHOD_VERSIONS["pixels"] + 1, "Upgrade shardscan")],
)
def test_other_method_version_opens_and_is_not_scanned_with(
    tmp_path, reference, reference_data, method_version, message
):
    old_reference = tmp_path / "ref"
    save_with_denoiser(reference, old_reference, method_version)
    assert scanner.inspect(old_reference).latent == "pixels"
    with pytest.raises(scanner.RefusedError, match=message):
        scanner.scan(reference_data, tmp_path / "run", reference=old_reference)
    assert not (tmp_path / "run").exists()
    with pytest.raises(scanner.RefusedError, match=message):
        scanner.fit(reference_data, old_reference, latent="pixels", epochs=2)


def test_run_of_the_earlier_method_is_unchanged_by_a_refused_scan(tmp_path, reference):
    data, run = write_shard(tmp_path / "data/a.parquet", range(5)).parent, tmp_path / "run"
    scanner.scan(data, run, reference=reference, duplicates=False)
    fingerprints = [scanner.inspect(run).fingerprint]
    fingerprints.append(save_with_denoiser(reference, run / "reference", 1).fingerprint)
    state_file = run / "shardscan-run.json"
    state_file.write_text(state_file.read_text().replace(*fingerprints))
    write_shard(data / "b.parquet", range(5, 9))
    scores, versions = read_scores(run), snapshot_files(run)
    with pytest.raises(scanner.RefusedError, match="needs a new fit"):
        scanner.scan(data, run)
    assert snapshot_files(run) == versions
    assert read_scores(run) == scores
