"""Converts the feature tables of a fit to the parameters of a reference's checks."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from scanner.checks.base import BankBuilder, get_reason_modality
from scanner.checks.calibration import fit_p_value_curve
from scanner.checks.class_names import ClassList
from scanner.checks.class_prompts import ClassEmbeddings
from scanner.checks.corruptions.selection import CORRUPTION_REASONS, select_corruption_index
from scanner.checks.duplicates.signatures import fit_projection
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.methods.reconstruction import ImageReconstructionCheck
from scanner.checks.reference.config import FitOptions
from scanner.checks.reference.store import DRIFT_P_VALUES
from scanner.checks.tensors import add_prefix, to_arrays
from scanner.checks.training import CorruptedExamples, build_strided_bank, train_checks
from scanner.models.weights import ModelSpec
from scanner.schema import SCORE_DECIMALS

MAX_TRAINING_ROWS = 20_000  # bounds the driver's time and memory


class FittedChecks(NamedTuple):
    """The result of `fit_checks`.

    Attributes:
        params: The arrays for `Reference.check_params`.
        calibration_rows: The number of rows used for calibration.
        inlier_outlier_counts: By modality, the numbers of fitted rows and of excluded rows.
        clean_image_digests: The digests of the calibration rows' images.
        largest_error: Their maximum `recon_error`, or None if no denoiser was trained.
        sample_cdf: The value for `Reference.sample_cdf`.
    """

    params: dict[str, NDArray[Any]]
    calibration_rows: int
    inlier_outlier_counts: dict[str, tuple[int, int]]
    clean_image_digests: list[int]
    largest_error: float | None
    sample_cdf: tuple[float, ...]


def fit_checks(
    sample: pa.Table,
    corrupted: pa.Table,
    source_indices: NDArray[np.int64],
    defect_examples: dict[str, pa.Table],
    class_embeddings: ClassEmbeddings | None,
    options: FitOptions,
    build_bank: BankBuilder | None,
    model: ModelSpec,
) -> FittedChecks:
    """Fit the checks, their calibration and the duplicate signature, on the CPU.

    Args:
        sample: The sample's features. At most `MAX_TRAINING_ROWS` are used, with all sources.
        corrupted: The features of the corrupted rows.
        source_indices: For each row of `corrupted`, the index of its original in `sample`.
        defect_examples: The features of each `--fault`'s examples, by reason.
        class_embeddings: The prompt embeddings, or None without `--classes`.
        options: The options of the fit.
        build_bank: Replaces `build_strided_bank`, if specified.
        model: The model that computed the features.

    Returns:
        The parameters, and the statistics that the fit logs or stores.
    """
    other_indices = np.setdiff1d(np.arange(len(sample)), source_indices)
    other_count = max(MAX_TRAINING_ROWS - len(source_indices), 0)
    other_indices = np.random.default_rng(0).permutation(other_indices)[:other_count]
    row_indices = np.union1d(source_indices, other_indices)
    batch = load_batch(sample.take(row_indices), ClassList(options.classes, options.class_ids))
    examples = _group_corrupted_rows(corrupted, row_indices.searchsorted(source_indices))
    for reason, table in defect_examples.items():
        features = load_batch(table).modalities[get_reason_modality(reason)]
        examples.append(CorruptedExamples(reason, features, None))

    result = train_checks(
        batch,
        examples,
        class_embeddings,
        is_trusted=options.trusted,
        build_bank=build_bank or build_strided_bank,
        model=model,
    )
    params, images = result.params, batch.modalities["image"]
    if "image" in result.inlier_masks:
        projection = fit_projection(images[result.inlier_masks["image"]])
        params = params | add_prefix("signature", projection)
    clean_N = result.calibration_mask_N & images.present_N
    errors_N = result.metrics.get("recon_error")
    return FittedChecks(
        params=to_arrays(params),
        calibration_rows=result.calibration_row_count,
        inlier_outlier_counts={
            modality: (int(inliers_N.sum()), int((~inliers_N).sum()))
            for modality, inliers_N in result.inlier_masks.items()
        },
        clean_image_digests=images.digests_N[clean_N].tolist(),
        largest_error=(
            None if errors_N is None else round(errors_N[clean_N].max().item(), SCORE_DECIMALS)
        ),
        sample_cdf=tuple(
            (result.p_values_M <= p_value).double().mean().item()
            for p_value in DRIFT_P_VALUES
            if len(result.p_values_M)
        ),
    )


def calibrate_image_denoiser(held_out_errors: list[float]) -> dict[str, NDArray[Any]]:
    """Return the `check_params` entries with the p-value curve of an image denoiser's errors."""
    scores_N = torch.tensor(held_out_errors, dtype=torch.float64).log()
    curve = fit_p_value_curve(scores_N, scores_N[:0])
    return to_arrays(add_prefix(ImageReconstructionCheck.name, curve))


def load_batch(table: pa.Table, classes: ClassList | None = None) -> FeatureBatch:
    """Return the rows of a stored feature table, on the CPU."""
    return FeatureBatch(RawFeatures.from_table(table, torch.device("cpu")), classes)


def _group_corrupted_rows(
    corrupted: pa.Table, source_indices: NDArray[np.intp]
) -> list[CorruptedExamples]:
    """Return one group per modality and corruption."""
    source_indices_N = torch.from_numpy(source_indices)
    row_keys = list(zip(corrupted["shard"].to_pylist(), corrupted["row"].to_pylist(), strict=True))
    groups = []
    for modality, features in load_batch(corrupted).modalities.items():
        indices_N = torch.tensor([select_corruption_index(modality, *key) for key in row_keys])
        for index, reason in enumerate(CORRUPTION_REASONS[modality]):
            mask_N = indices_N == index
            groups.append(CorruptedExamples(reason, features[mask_N], source_indices_N[mask_N]))
    return groups
