"""The options of a fit, as a user passes them and as a run stores them."""

import re
from collections.abc import Mapping
from typing import Self, get_args

from pydantic import Field

from scanner.checks.class_file import read_class_file
from scanner.checks.class_names import ClassList
from scanner.errors import RefusedError
from scanner.models.diffusion.config import (
    DEFAULT_EPOCHS,
    DEFAULT_PRIOR_EPOCHS,
    METHOD_VERSIONS,
    DenoiserInputSpec,
    ImageDenoiserConfig,
    LatentName,
)
from scanner.models.diffusion.prior_spec import PriorSpec, resolve_prior
from scanner.models.diffusion.stable_diffusion_spec import (
    DEFAULT_PIPELINE,
    StableDiffusionSpec,
    resolve_stable_diffusion,
)
from scanner.storage.location import Location, PathLike
from scanner.storage.metadata import StoredModel
from scanner.utils.hashing import compute_digest

MIN_FIT_ROWS = 300
DEFAULT_CPU_SAMPLE_ROWS = 3_000
DEFAULT_GPU_SAMPLE_ROWS = 50_000


class FitOptions(StoredModel):
    """The options of a fit. An empty field was not specified; `apply_defaults` fills it in.

    Attributes:
        sample_rows: The number of rows to sample.
        faults: The URL of each `--fault`'s examples, by reason.
        trusted: Whether the sample is known to be clean.
        classes: The class names, in label order.
        class_ids: The value of `ClassList.ids`.
        latent: The denoiser's latent space.
        epochs: The training epochs of a latent other than `clip`.
        pipeline: The weights of the `stable-diffusion` latent.
        prior: The initial weights of the `pixels` latent.
    """

    sample_rows: int | None = None
    faults: dict[str, str] = Field(default_factory=dict)
    trusted: bool = False
    classes: tuple[str, ...] = ()
    class_ids: dict[str, int] = Field(default_factory=dict, exclude_if=lambda ids: not ids)
    latent: LatentName | None = None
    epochs: int | None = None
    pipeline: StableDiffusionSpec | None = None
    prior: PriorSpec | None = Field(default=None, exclude_if=lambda prior: prior is None)

    @classmethod
    def parse(
        cls,
        *,
        sample_rows: int | None = None,
        faults: Mapping[str, PathLike] | None = None,
        trusted: bool = False,
        classes: PathLike | None = None,
        latent: LatentName | None = None,
        epochs: int | None = None,
        sd_model: PathLike | None = None,
        prior: PathLike | None = None,
    ) -> Self:
        """Validate the keywords of `scanner.fit`, read `classes`, and resolve pretrained weights.

        Raises:
            RefusedError: An option is invalid, or conflicts with `latent`.
        """
        if sample_rows is not None and sample_rows < MIN_FIT_ROWS:
            raise RefusedError(f"--sample-rows must be at least {MIN_FIT_ROWS}, not {sample_rows}.")
        if latent not in (None, *get_args(LatentName)):
            latent_names = ", ".join(get_args(LatentName))
            raise RefusedError(f"--latent must be one of {latent_names}, not {latent!r}.")
        if epochs is not None and (epochs < 1 or latent in (None, "clip")):
            raise RefusedError(
                "--epochs must be at least 1 and requires --latent pixels or stable-diffusion."
            )
        if sd_model is not None and latent != "stable-diffusion":
            raise RefusedError("--sd-model requires --latent stable-diffusion.")
        if prior is not None and latent != "pixels":
            raise RefusedError("--prior requires --latent pixels.")
        class_list = ClassList() if classes is None else read_class_file(Location.parse(classes))
        return cls(
            sample_rows=sample_rows,
            faults=parse_fault_options(faults or {}),
            trusted=trusted,
            classes=class_list.names,
            class_ids=dict(class_list.ids),
            latent=latent,
            epochs=epochs,
            pipeline=None if sd_model is None else resolve_stable_diffusion(str(sd_model)),
            prior=None if prior is None else resolve_prior(str(prior)),
        )

    def apply_defaults(self, *, has_gpu: bool) -> Self:
        """Return a copy with each unspecified option set to its default.

        Args:
            has_gpu: Whether the workers have GPUs, which raises the default of `sample_rows`.

        Raises:
            RefusedError: The default Stable Diffusion pipeline is needed and cannot be downloaded.
        """
        latent, pipeline = self.latent or "clip", self.pipeline
        if latent == "stable-diffusion":
            pipeline = pipeline or resolve_stable_diffusion(DEFAULT_PIPELINE)
        default_sample_rows = DEFAULT_GPU_SAMPLE_ROWS if has_gpu else DEFAULT_CPU_SAMPLE_ROWS
        default_epochs = DEFAULT_PRIOR_EPOCHS if self.prior else DEFAULT_EPOCHS
        return self.model_copy(
            update={
                "sample_rows": self.sample_rows or default_sample_rows,
                "latent": latent,
                "epochs": None if latent == "clip" else self.epochs or default_epochs,
                "pipeline": pipeline,
            }
        )

    @property
    def image_denoiser_config(self) -> ImageDenoiserConfig | None:
        """The denoiser to train, or None for the `clip` latent. Valid after `apply_defaults`."""
        if not (self.epochs and self.latent):
            return None
        return ImageDenoiserConfig(
            epochs=self.epochs,
            pipeline=self.pipeline,
            prior=self.prior,
            method_version=METHOD_VERSIONS[self.latent],
        )

    @property
    def denoiser_input_spec(self) -> DenoiserInputSpec | None:
        """The input format of `image_denoiser_config`."""
        config = self.image_denoiser_config
        return config.input_spec if config else None

    @property
    def option_requiring_fit(self) -> str | None:
        """The first specified option that the built-in reference cannot satisfy."""
        is_specified = {"--fault": bool(self.faults), "--latent": self.latent not in (None, "clip")}
        return next(filter(is_specified.get, is_specified), None)

    def describe_explicit_options(self) -> dict[str, str]:
        """Describe each option that is set, by flag. Different values have different texts."""
        classes_digest = compute_digest(self.classes, self.class_ids, length=8)
        values = {
            "--sample-rows": self.sample_rows,
            "--fault": ", ".join(f"{reason}={url}" for reason, url in self.faults.items()),
            "--trusted": self.trusted and "set",
            "--classes": self.classes and f"{len(self.classes):,} names (list {classes_digest})",
            "--latent": self.latent,
            "--epochs": self.epochs,
            "--sd-model": self.pipeline,
            "--prior": self.prior,
        }
        return {option: str(value) for option, value in values.items() if value}


def parse_fault_options(faults: Mapping[str, PathLike]) -> dict[str, str]:
    """Normalize the `--fault` options.

    Args:
        faults: The path of each defect's examples, by the name that the user chose.

    Returns:
        Each URL by reason, sorted. A name without a modality prefix gets `image_`.

    Raises:
        RefusedError: A name is invalid, or two names give the same reason.
    """
    url_by_reason: dict[str, str] = {}
    for name, path in faults.items():
        reason = re.sub(r"[\s-]+", "_", name.strip().lower())
        if not re.fullmatch(r"\w+", reason) or reason.startswith(("pair_", "duplicate_")):
            raise RefusedError(
                f"A --fault name must consist of letters, digits and underscores, not {name!r}. "
                "It names an image defect, or a caption defect if it starts with caption_."
            )
        if not reason.startswith(("image_", "caption_")):
            reason = f"image_{reason}"
        if reason in url_by_reason:
            raise RefusedError(f"Two --fault options are both named {reason}.")
        url_by_reason[reason] = Location.parse(path).url
    return dict(sorted(url_by_reason.items()))
