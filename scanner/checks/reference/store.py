"""A fitted reference, and its storage: safetensors for the arrays and JSON for the metadata."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError

from scanner.checks.class_names import ClassList
from scanner.checks.reference.diagnostics import Diagnostics
from scanner.checks.reference.whitening import Whitening
from scanner.checks.tensors import RESERVED_PREFIXES
from scanner.errors import RefusedError, describe_error
from scanner.models.diffusion.config import METHOD_VERSIONS, ImageDenoiserConfig, LatentName
from scanner.models.weights import ModelSpec
from scanner.storage.location import Location
from scanner.storage.metadata import REFERENCE_METADATA_NAME, MetadataFile, StoredModel
from scanner.utils.hashing import compute_digest

TENSORS_FILE = "reference.safetensors"
DENOISER_FILE = "denoiser.safetensors"
CHECKS_PREFIX = "checks."
LABEL_CALIBRATION_KEYS = ("pair_label_error.knots", "pair_label.knots")
DRIFT_P_VALUES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)  # part of the stored format
BUILTIN_REFERENCE = Location(str(Path(__file__).absolute().parent / "builtin"))


class WhiteningMetadata(StoredModel):
    """The scalar fields of a `Whitening`."""

    row_count: int = Field(alias="rows")
    shrinkage: float


class DenoiserMetadata(StoredModel):
    """The fields of a `StoredDenoiser`, except its location."""

    config: ImageDenoiserConfig = Field(alias="latent")
    digest: str


class ReferenceMetadata(StoredModel):
    """The contents of shardscan-reference.json. `Reference` documents the fields."""

    fingerprint: str
    model: ModelSpec
    sample_key: str
    calibration_rows: int
    whitenings: dict[str, WhiteningMetadata] = Field(alias="sides")
    largest_error: float | None
    denoiser: DenoiserMetadata | None
    classes: tuple[str, ...]
    class_ids: dict[str, int] = Field(default_factory=dict, exclude_if=lambda ids: not ids)
    diagnostics: dict[str, Diagnostics]
    sample_cdf: tuple[float, ...] = Field(default=(), exclude_if=lambda values: not values)


REFERENCE_METADATA = MetadataFile(REFERENCE_METADATA_NAME, ReferenceMetadata)


@dataclass(frozen=True, kw_only=True)
class StoredDenoiser:
    """The weights file of an image denoiser. It may be large, so it is read on demand."""

    config: ImageDenoiserConfig
    digest: str
    file: Location

    def read_weights(self) -> bytes:
        """Return the contents of `file`.

        Raises:
            RefusedError: The contents do not match `digest`.
        """
        if compute_digest(data := self.file.read_bytes()) != self.digest:
            raise RefusedError(f"{self.file} is corrupt. Restore it, or fit a new reference.")
        return data


@dataclass(frozen=True, kw_only=True, eq=False)
class Reference:
    """Everything that a fit produces, and that a scan scores rows against.

    Attributes:
        model: The CLIP weights that it is valid for.
        whitenings: The W-CLIP whitening of each modality that the sample had enough rows of.
        check_params: The arrays of the checks, metrics and calibration, by dotted key.
        classes: The class names, from `--classes` or from the data.
        class_ids: The value of `ClassList.ids`.
        denoiser: The image denoiser. None for the `clip` latent, which is in `check_params`.
        largest_error: The maximum reconstruction error of a clean, held-out row.
        calibration_rows: The number of rows that the p-values are calibrated on.
        sample_key: A digest of the rows and options that it was fitted on.
        diagnostics: The normality statistics, by modality.
        sample_cdf: The fraction of the whole sample, including the rows that calibration excluded,
            whose `ood_p_value` is at most each of DRIFT_P_VALUES. Empty if it was not measured.
    """

    model: ModelSpec
    whitenings: dict[str, Whitening]
    check_params: dict[str, NDArray[Any]] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    class_ids: dict[str, int] = field(default_factory=dict)
    denoiser: StoredDenoiser | None = None
    largest_error: float | None = None
    calibration_rows: int = 0
    sample_key: str = ""
    diagnostics: dict[str, Diagnostics] = field(default_factory=dict)
    sample_cdf: tuple[float, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that affects a score."""
        denoiser = self.denoiser and (self.denoiser.digest, self.denoiser.config.identity)
        parts: list[object] = [self.model.identity, self.classes, denoiser, self.largest_error]
        for modality, whitening in sorted(self.whitenings.items()):
            parts += [modality, whitening.mean.tobytes(), whitening.matrix.tobytes()]
        for key, array in sorted(self.check_params.items()):
            parts += [key, array.tobytes()]
        return compute_digest(*parts, *filter(None, [self.class_ids]))

    @cached_property
    def class_list(self) -> ClassList:
        """The classes that labels refer to."""
        return ClassList(self.classes, self.class_ids)

    @property
    def latent(self) -> LatentName:
        """The denoiser's latent space."""
        return self.denoiser.config.latent_name if self.denoiser else "clip"

    @property
    def check_names(self) -> list[str]:
        """The sorted names of the checks that have parameters or calibration."""
        prefixes = {key.removeprefix("tails.").partition(".")[0] for key in self.check_params}
        return sorted(prefixes - RESERVED_PREFIXES)

    @property
    def faults(self) -> list[str]:
        """The sorted reasons that have a fitted direction, including those from `--fault`."""
        reason_lists = (
            array.tobytes().decode().split()
            for key, array in self.check_params.items()
            if key.endswith("_directions.reasons")
        )
        return sorted({reason for reasons in reason_lists for reason in reasons})

    @property
    def has_label_check(self) -> bool:
        """Whether the label check is calibrated."""
        return any(key in self.check_params for key in LABEL_CALIBRATION_KEYS)

    def has_statistical_checks(self, modality: str) -> bool:
        """Return whether the sample had enough rows of `modality` to fit statistical checks."""
        return f"whitening.{modality}.digests" in self.check_params

    def validate_denoiser_method(self, directory: Location) -> None:
        """Verify that new rows would get errors that compare with those of the fit.

        Args:
            directory: The reference's location, for the message.

        Raises:
            RefusedError: The image denoiser was fitted with another version of its method.
        """
        if not self.denoiser:
            return
        stored_version, version = self.denoiser.config.method_version, METHOD_VERSIONS[self.latent]
        if stored_version > version:
            raise RefusedError(f"A later release fitted {directory}. Upgrade shardscan.")
        if stored_version < version:
            raise RefusedError(
                f"{directory} needs a new fit: it has version {stored_version} of --latent "
                f"{self.latent}, and this shardscan computes version {version}. Fit or scan with "
                f"--latent {self.latent} into a new --out. Existing scores can still be queried."
            )

    def save(self, directory: Location) -> None:
        """Write the reference. The JSON file is written last, and marks it as complete.

        Raises:
            RefusedError: The denoiser's weights file is corrupt.
        """
        arrays = {CHECKS_PREFIX + key: array for key, array in self.check_params.items()}
        for modality, whitening in self.whitenings.items():
            arrays |= {f"{modality}.mean": whitening.mean, f"{modality}.matrix": whitening.matrix}
        (directory / TENSORS_FILE).write_bytes(safetensors.numpy.save(arrays))
        if self.denoiser:
            (directory / DENOISER_FILE).write_bytes(self.denoiser.read_weights())
        metadata = ReferenceMetadata.model_validate(self, from_attributes=True)
        REFERENCE_METADATA.write(directory, metadata)

    @classmethod
    def load(cls, directory: Location) -> Self:
        """Read the reference in `directory`, and verify its fingerprint.

        Raises:
            RefusedError: `directory` has no reference, or a corrupt or incompatible one.
            StorageError: A file cannot be read.
        """

        def build_error(problem: str) -> RefusedError:
            return RefusedError(
                f"The reference {directory} is corrupt: {problem}. Restore it, or fit a new one."
            )

        metadata = REFERENCE_METADATA.read(directory)
        if metadata is None:
            raise RefusedError(
                f"{directory} is not a reference: it has no {REFERENCE_METADATA_NAME}. "
                "Create one with `shardscan fit`, or use that of a run, RUN/reference."
            )
        data = (directory / TENSORS_FILE).read_bytes()
        try:
            arrays = safetensors.numpy.load(data)
            whitenings = {
                modality: Whitening(
                    mean=arrays[f"{modality}.mean"],
                    matrix=arrays[f"{modality}.matrix"],
                    row_count=scalars.row_count,
                    shrinkage=scalars.shrinkage,
                )
                for modality, scalars in metadata.whitenings.items()
            }
        except (SafetensorError, KeyError) as error:  # a missing array, or a dtype that NumPy lacks
            raise build_error(describe_error(error)) from error
        denoiser = None
        if metadata.denoiser:
            denoiser = StoredDenoiser(
                config=metadata.denoiser.config,
                digest=metadata.denoiser.digest,
                file=directory / DENOISER_FILE,
            )
        reference = cls(
            model=metadata.model,
            whitenings=whitenings,
            check_params={
                key.removeprefix(CHECKS_PREFIX): array
                for key, array in arrays.items()
                if key.startswith(CHECKS_PREFIX)
            },
            classes=metadata.classes,
            class_ids=metadata.class_ids,
            denoiser=denoiser,
            largest_error=metadata.largest_error,
            calibration_rows=metadata.calibration_rows,
            sample_key=metadata.sample_key,
            diagnostics=metadata.diagnostics,
            sample_cdf=metadata.sample_cdf,
        )
        if reference.fingerprint != metadata.fingerprint:
            raise build_error("its contents do not match its fingerprint")
        return reference
