"""Resolves `--sd-model`. Imports no torch."""

from pathlib import Path

from scanner.errors import describe_error
from scanner.models.diffusion.pretrained import PipelineFiles, PretrainedSpec

DEFAULT_PIPELINE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
CONFIG_FILES = ("unet/config.json", "vae/config.json", "scheduler/scheduler_config.json")
PIPELINE_FILES = (
    *CONFIG_FILES,
    "unet/diffusion_pytorch_model.safetensors",
    "vae/diffusion_pytorch_model.safetensors",
)


class StableDiffusionSpec(PretrainedSpec, frozen=True):
    """A pipeline with the architecture of Stable Diffusion 1.5."""

    def locate_weights(self) -> Path:
        """Return the local pipeline directory, after a download if necessary.

        Raises:
            RefusedError: The download failed, or the directory does not match `revision`.
        """
        return self._locate_files(PIPELINE_FILES)


def resolve_stable_diffusion(name: str) -> StableDiffusionSpec:
    """Resolve a value of `--sd-model` to exact weights. Only configuration files are downloaded.

    Args:
        name: A hub repository, or the path of a pipeline directory.

    Raises:
        RefusedError: The pipeline is missing, or lacks the architecture of Stable Diffusion 1.5.
    """
    files = PipelineFiles("--sd-model", name, DEFAULT_PIPELINE)
    unet, vae, _ = map(files.read_config, CONFIG_FILES)
    try:
        image_size = int(unet["sample_size"] * 2 ** (len(vae["block_out_channels"]) - 1))
        has_extra_inputs = unet.get("addition_embed_type") or unet.get("class_embed_type")
        is_supported = unet["in_channels"] == vae["latent_channels"] and not has_extra_inputs
    except (ValueError, KeyError, TypeError) as error:
        raise files.build_error(f"has an invalid configuration: {describe_error(error)}") from error
    if not is_supported:
        raise files.build_error(
            "does not have the architecture of Stable Diffusion 1.5: its U-Net requires inputs "
            "other than a latent and tokens, as XL and inpainting models do."
        )
    revision = files.compute_revision(PIPELINE_FILES)
    return StableDiffusionSpec(source=files.source, revision=revision, side=image_size)
