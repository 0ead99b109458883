"""`shardscan inspect`: describes a reference and the normality of its whitened features."""

from dataclasses import dataclass

from scanner.analysis.wclip.figure_file import FigureFile
from scanner.analysis.wclip.grading import NormalityVerdict, grade_diagnostics
from scanner.analysis.wclip.plots import plot_diagnostics
from scanner.checks.reference.diagnostics import Diagnostics
from scanner.checks.reference.store import Reference
from scanner.errors import RefusedError
from scanner.runs.loading import resolve_reference_directory
from scanner.storage.location import PathLike
from scanner.utils.logging import log_to_stderr


@dataclass(frozen=True, kw_only=True)
class InspectSummary:
    """The result of `inspect`.

    Attributes:
        reference: The path or URL of the reference directory.
        fingerprint: The digest that identifies the reference.
        model: The name of the CLIP model.
        weights: The identity of the model's weights.
        latent: The latent space of the denoiser.
        classes: The class names for zero-shot classification, if any.
        checks: The names of the checks that were fitted on the sample.
        faults: The reasons for which a defect direction was fitted.
        calibration_rows: The number of rows that calibrate the p-values.
        image: The image diagnostics, or None if the sample had too few images.
        caption: The caption diagnostics, or None if the sample had too few captions.
        verdicts: The grade of each modality that has diagnostics.
        prior: The pretrained weights that the denoiser was fine-tuned from, if any.
    """

    reference: str
    fingerprint: str
    model: str
    weights: str
    latent: str
    classes: list[str]
    checks: list[str]
    faults: list[str]
    calibration_rows: int
    image: Diagnostics | None
    caption: Diagnostics | None
    verdicts: dict[str, NormalityVerdict]
    prior: str | None


def inspect(reference: PathLike | None = None, *, plots: PathLike | None = None) -> InspectSummary:
    """Describe a reference, and grade the normality of its whitened features.

    Args:
        reference: A reference directory, a run directory, or None for the built-in reference.
        plots: A .png, .jpg, .svg or .pdf file in which to save plots of the diagnostics.

    Returns:
        The reference's contents, diagnostics and grades.

    Raises:
        ShardscanError: The reference cannot be read or has no diagnostics, or `plots` is not a
            writable figure file.
    """
    with log_to_stderr():
        figure_file = None if plots is None else FigureFile(plots)
        directory = resolve_reference_directory(reference)
        loaded_reference = Reference.load(directory)
        diagnostics = loaded_reference.diagnostics
        if not diagnostics:
            raise RefusedError(
                f"{directory} has no diagnostics, because `shardscan fit` did not create it."
            )
        if figure_file:
            figure_file.save_figure(plot_diagnostics(diagnostics))
    base_model = loaded_reference.denoiser and loaded_reference.denoiser.config.base_model
    return InspectSummary(
        reference=directory.url,
        fingerprint=loaded_reference.fingerprint,
        model=loaded_reference.model.name,
        weights=loaded_reference.model.identity,
        latent=loaded_reference.latent,
        classes=list(loaded_reference.classes),
        checks=loaded_reference.check_names,
        faults=loaded_reference.faults,
        calibration_rows=loaded_reference.calibration_rows,
        image=diagnostics.get("image"),
        caption=diagnostics.get("caption"),
        verdicts={
            modality: grade_diagnostics(diagnostics[modality], modality) for modality in diagnostics
        },
        prior=str(base_model) if base_model else None,
    )
