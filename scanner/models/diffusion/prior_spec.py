"""Resolves `--prior`. Imports no torch."""

from pathlib import Path
from typing import Any

from scanner.models.diffusion.pretrained import PipelineFiles, PretrainedSpec

EXAMPLE_PRIOR = "google/ddpm-cifar10-32"
INDEX_FILE = "model_index.json"
WEIGHTS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}


class PriorSpec(PretrainedSpec, frozen=True):
    """An unconditional DDPM on pixels.

    A reference has these fields and all of the fine-tuned weights, so only a fit needs `source`.

    Attributes:
        files: The names of the U-Net's configuration, the scheduler's, and the weights.
        unet_config: The contents of the first.
        scheduler_config: The contents of the second.
    """

    files: tuple[str, str, str]
    unet_config: dict[str, Any]
    scheduler_config: dict[str, Any]

    @property
    def mode(self) -> str:
        """Pillow's mode for the U-Net's images."""
        return MODES_BY_CHANNEL_COUNT[self.unet_config["in_channels"]]

    def locate_weights(self) -> Path:
        """Return the U-Net's local weights file, which is beside its configuration.

        Raises:
            RefusedError: The download failed, or the directory does not match `revision`.
        """
        return self._locate_files(self.files) / self.files[-1]


def resolve_prior(name: str) -> PriorSpec:
    """Resolve a value of `--prior` to exact weights, and download them if necessary.

    Args:
        name: A hub repository, or the path of a pipeline directory. The components are in `unet/`
            and `scheduler/`, or at the top level, as in early releases of diffusers.

    Raises:
        RefusedError: The pipeline is missing, or is not an unconditional DDPM on pixels.
    """
    files = PipelineFiles("--prior", name, EXAMPLE_PRIOR)
    # A latent diffusion pipeline's U-Net looks like one for pixels. Only its autoencoder shows.
    components = {key for key, value in files.read_config(INDEX_FILE).items() if _is_class(value)}
    if components != {"unet", "scheduler"}:
        raise files.build_error(
            f"is not a DDPM on pixels, such as {EXAMPLE_PRIOR}: its components must be unet and "
            f"scheduler, and are {', '.join(sorted(components)) or 'none'}."
        )
    unet_file = files.find_file("unet/config.json", "config.json")
    scheduler_file = files.find_file("scheduler/scheduler_config.json", "scheduler_config.json")
    unet, scheduler = files.read_config(unet_file), files.read_config(scheduler_file)
    if problem := _find_unsupported_feature(unet, scheduler):
        raise files.build_error(f"is not supported: {problem}.")
    unet_prefix = unet_file.removesuffix("config.json")
    weights_file = files.find_file(*(unet_prefix + file_name for file_name in WEIGHTS_FILES))
    file_names = unet_file, scheduler_file, weights_file
    return PriorSpec(
        source=files.source,
        revision=files.compute_revision(file_names),
        side=_get_sample_shape(unet)[0],
        files=file_names,
        unet_config=unet,
        scheduler_config=scheduler,
    )


def _is_class(index_value: Any) -> bool:
    """An index names a component's class as [library, class]. An absent one is [null, null]."""
    return isinstance(index_value, list) and any(index_value)


def _get_sample_shape(unet: dict[str, Any]) -> list[Any]:
    size = unet.get("sample_size")
    return size if isinstance(size, list) and size else [size, size]


def _find_unsupported_feature(unet: dict[str, Any], scheduler: dict[str, Any]) -> str | None:
    if (class_name := unet.get("_class_name")) != "UNet2DModel":
        return f"its U-Net is a {class_name}, not a UNet2DModel"
    if unet.get("class_embed_type") or unet.get("num_class_embeds"):
        return "its U-Net is already conditioned on a class"
    if "beta_schedule" not in scheduler or unet.get("time_embedding_type") == "fourier":
        return f"its {scheduler.get('_class_name')} does not have a DDPM's discrete timesteps"
    input_count, output_count = unet.get("in_channels"), unet.get("out_channels")
    # With a learned variance, the U-Net has twice as many output channels.
    if input_count not in (1, 3) or output_count not in (input_count, 2 * input_count):
        return (
            f"its U-Net has in_channels={input_count} and out_channels={output_count}, so its "
            "images are neither grayscale nor RGB"
        )
    shape = _get_sample_shape(unet)
    if not isinstance(shape[0], int) or shape != [shape[0]] * 2:
        return f"its sample_size is {unet.get('sample_size')}, not that of a square image"
    return None
