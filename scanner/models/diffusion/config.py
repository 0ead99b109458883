"""The configuration of the denoisers whose input is an image. Imports no torch."""

import io
from typing import Literal, NamedTuple

from PIL import Image, ImageOps
from pydantic import BaseModel, Field

from scanner.models.diffusion.pretrained import PretrainedSpec
from scanner.models.diffusion.prior_spec import PriorSpec
from scanner.models.diffusion.stable_diffusion_spec import StableDiffusionSpec

LatentName = Literal["clip", "pixels", "stable-diffusion"]
DEFAULT_EPOCHS = 10
DEFAULT_PRIOR_EPOCHS = 1
# Increment a latent's version when its stored weights would give other errors than they did.
METHOD_VERSIONS: dict[LatentName, int] = {"pixels": 2, "stable-diffusion": 1}


class DenoiserInputSpec(NamedTuple):
    """The square image that a denoiser receives.

    Attributes:
        mode: Pillow's mode, "L" or "RGB".
        size: The width and height in pixels.
    """

    mode: str
    size: int

    def encode_image(self, image: Image.Image) -> bytes:
        """Return the center crop of `image` as a JPEG, so that many fit in memory."""
        crop = ImageOps.fit(image, (self.size, self.size)).convert(self.mode)
        crop.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        return buffer.getvalue()


FROM_SCRATCH_INPUT = DenoiserInputSpec("RGB", 64)


class ImageDenoiserConfig(BaseModel, frozen=True, extra="forbid"):
    """The training configuration of an `ImageDenoiser`. References store its fields.

    Attributes:
        epochs: The number of training epochs.
        pipeline: The base model of the `stable-diffusion` latent, or None for `pixels`.
        prior: The base model of the `pixels` latent, or None if it is trained from scratch.
        method_version: The latent's entry in `METHOD_VERSIONS` at the time of the fit.
    """

    epochs: int
    pipeline: StableDiffusionSpec | None
    prior: PriorSpec | None = Field(default=None, exclude_if=lambda prior: prior is None)
    method_version: int = Field(default=1, exclude_if=lambda version: version == 1)

    @property
    def latent_name(self) -> LatentName:
        """The value of `--latent`."""
        return "stable-diffusion" if self.pipeline else "pixels"

    @property
    def input_spec(self) -> DenoiserInputSpec:
        """The image that the denoiser receives."""
        if self.prior:
            return DenoiserInputSpec(self.prior.mode, self.prior.side)
        return DenoiserInputSpec("RGB", self.pipeline.side) if self.pipeline else FROM_SCRATCH_INPUT

    @property
    def base_model(self) -> PretrainedSpec | None:
        """The pretrained weights that training starts from, if any."""
        return self.pipeline or self.prior

    @property
    def identity(self) -> tuple[int | str | None, ...]:
        """The values that determine the trained weights. Stored digests include them."""
        values = self.epochs, self.base_model.revision if self.base_model else None
        return values if self.method_version == 1 else (*values, self.method_version)
