"""Resolving `--sd-model`, and validating the options of a latent."""

import pytest
import torch

import scanner
from benchmarks.tiny_model import save_tiny_pipeline
from scanner.models.diffusion.stable_diffusion import StableDiffusionDenoiser
from scanner.models.diffusion.stable_diffusion_spec import (
    StableDiffusionSpec,
    resolve_stable_diffusion,
)
from tests.models.diffusion.support import add_to_hub_cache


def test_pipeline_directory_is_identified_by_its_content(tmp_path, tiny_pipeline):
    spec = resolve_stable_diffusion(str(save_tiny_pipeline(tmp_path / "pipeline")))
    assert spec.revision == resolve_stable_diffusion(str(tiny_pipeline)).revision
    save_tiny_pipeline(tmp_path / "pipeline", seed=1)
    with pytest.raises(scanner.RefusedError, match="have changed since the reference was created"):
        spec.locate_weights()


def test_hub_name_is_pinned_to_its_commit(tmp_path, tiny_pipeline, monkeypatch):
    branch_file = add_to_hub_cache(tiny_pipeline, tmp_path, monkeypatch)
    spec, commit = resolve_stable_diffusion("some/pipeline"), branch_file.read_text()
    branch_file.write_text("0" * 40)
    assert spec == StableDiffusionSpec(source="some/pipeline", revision=commit, side=16)
    denoiser = StableDiffusionDenoiser(16, spec.locate_weights())
    assert denoiser.encode(torch.zeros(1, 3, 16, 16)).shape[1:] == (4, 8, 8)
    with pytest.raises(scanner.RefusedError, match="Cannot download some/other"):
        resolve_stable_diffusion("some/other")


def test_invalid_latent_options_are_refused(tmp_path, reference, reference_data, tiny_model):
    inpainting = save_tiny_pipeline(tmp_path / "inpainting", in_channels=9)
    sd_options = {"latent": "stable-diffusion", "model": tiny_model}
    for options, message in (
        ({"latent": "pixel"}, "clip, pixels, stable-diffusion"),
        ({"epochs": 2}, "requires --latent pixels"),
        ({"latent": "pixels", "epochs": 0}, "at least 1"),
        ({"sd_model": inpainting}, "requires --latent stable-diffusion"),
        (sd_options | {"sd_model": inpainting}, "architecture of Stable Diffusion 1.5"),
        (sd_options | {"sd_model": tiny_model}, "has no unet/config.json"),
        (sd_options | {"sd_model": tmp_path / "missing"}, "neither a directory nor a hub name"),
        ({"prior": inpainting}, "--prior requires --latent pixels"),
        ({"latent": "pixels", "prior": tmp_path / "missing"}, "--prior .* is neither a directory"),
        ({"reference": reference, "latent": "pixels"}, "--latent is for fitting"),
        ({"reference": reference, "sd_rows": 5}, "--sd-rows needs"),
        ({"reference": reference, "pictures": 5}, "--pictures needs"),
    ):
        with pytest.raises(scanner.RefusedError, match=message):
            scanner.scan(reference_data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
