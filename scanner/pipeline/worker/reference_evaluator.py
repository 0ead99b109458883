"""Converts features to the rows of the `scores`, `embeddings` and `signatures` parts."""

from collections import defaultdict

import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from scanner.checks.class_names import NO_CLASS
from scanner.checks.columns import add_output_columns
from scanner.checks.duplicates.format import SIGNATURES_SCHEMA
from scanner.checks.duplicates.signatures import compute_signatures
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.methods.reconstruction import ImageReconstructionCheck
from scanner.checks.metrics.runner import MetricRunner
from scanner.checks.reference.store import Reference
from scanner.checks.runner import compute_findings, compute_standalone_p_values
from scanner.checks.tensors import from_arrays, select_by_prefix, to_float_column
from scanner.models.clip.embedder import Embedder
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.models.diffusion.factory import build_reconstructor
from scanner.models.diffusion.reconstructor import Reconstructor
from scanner.pipeline.worker.wclip_scores import WclipScorer
from scanner.runs.parts import format_picture_name
from scanner.schema import (
    EMBEDDINGS,
    FEATURES,
    MCM_DECIMALS,
    RECONSTRUCTIONS,
    SCORE_DECIMALS,
    SCORES,
)
from scanner.storage.location import Location

READ_ERROR_FIELD = pa.field("damage", pa.string())
SCORED_BATCH_SCHEMA = (
    pa.unify_schemas([add_output_columns(SCORES), EMBEDDINGS, SIGNATURES_SCHEMA])
    .append(READ_ERROR_FIELD)
    .append(FEATURES.field("label"))
)
RECONSTRUCTED_BATCH_SCHEMA = RECONSTRUCTIONS.append(READ_ERROR_FIELD)


class ReferenceEvaluator:
    """Scores batches against a reference, whose parameters it keeps on a device.

    Args:
        reference: The reference to score against.
        device: The device of the features.
        thread_count: The CPU threads for the image denoiser.

    Attributes:
        first_pass_input_spec: The input format of the image denoiser if `score_batch` runs it, in
            which case `load_denoiser` must be called first. Otherwise None.
    """

    def __init__(self, reference: Reference, device: torch.device, thread_count: int) -> None:
        self.reference, self._thread_count = reference, thread_count
        self._params = from_arrays(reference.check_params, device)
        self._metric_runner = MetricRunner(self._params)
        self._wclip_scorer = WclipScorer(reference.whitenings, device)
        self._reconstructor: Reconstructor | None = None
        config = reference.denoiser and reference.denoiser.config
        # Stable Diffusion is too slow to run on every row, so it has a separate stage.
        self.first_pass_input_spec = config.input_spec if config and not config.pipeline else None

    def load_denoiser(self, embedder: Embedder) -> DenoiserInputSpec:
        """Load the reference's image denoiser, unless it is loaded already.

        Args:
            embedder: The reference's model, on this evaluator's device.

        Returns:
            The format in which the denoiser needs each image.

        Raises:
            RefusedError: The weights file is corrupt, or the pipeline cannot be loaded.
        """
        stored = self.reference.denoiser
        assert stored, "the reference has no image denoiser"
        if self._reconstructor is None:
            weights = safetensors.torch.load(stored.read_weights())
            embedding_size = len(weights["condition.mean"])
            reconstructor = build_reconstructor(
                stored.config, embedder, embedding_size, self._thread_count, for_training=False
            )
            reconstructor.load_weights(weights)
            self._reconstructor = reconstructor
        return stored.config.input_spec

    @torch.no_grad()
    def score_batch(self, features: RawFeatures, *, with_signatures: bool) -> pa.Table:
        """Score a batch.

        Args:
            features: The model's outputs.
            with_signatures: Whether to compute the duplicate signatures, or leave them NULL.

        Returns:
            One row of `SCORED_BATCH_SCHEMA` per input row. A score that does not apply is NULL.
        """
        metrics = {}
        if self.first_pass_input_spec:
            assert self._reconstructor, "call load_denoiser first"
            errors_N = self._reconstructor.compute_errors(features.to_table())
            metrics["image_denoiser_error"] = errors_N
        torch.set_num_threads(1)  # the model uses the other cores
        batch = FeatureBatch(features, self.reference.class_list)
        metrics |= self._metric_runner.compute_metrics(batch)
        columns = {name: features.table[name] for name in features.table.column_names}
        columns |= self._wclip_scorer.compute_columns(batch)
        columns |= compute_findings(self._params, batch, metrics)
        columns |= _build_metric_columns(metrics, batch.labels_N, self.reference.classes)
        if with_signatures:
            signatures = compute_signatures(select_by_prefix(self._params, "signature"), batch)
            columns |= {name: signatures[name] for name in SIGNATURES_SCHEMA.names}
        else:
            columns |= dict.fromkeys(SIGNATURES_SCHEMA.names, pa.nulls(len(features)))
        return pa.table(columns, schema=SCORED_BATCH_SCHEMA)

    def reconstruct_batch(
        self, features: pa.Table, comparison_directory: Location | None
    ) -> pa.Table:
        """Run the image denoiser, which `load_denoiser` must have loaded.

        Args:
            features: A feature table, with the images in the denoiser's input format.
            comparison_directory: If specified, render each image beside its reconstruction into
                this directory, and leave the errors NULL.

        Returns:
            One row of `RECONSTRUCTED_BATCH_SCHEMA` per input row.
        """
        assert self._reconstructor, "call load_denoiser first"
        if comparison_directory:
            errors_N = torch.full((len(features),), torch.nan)
            largest_error = self.reference.largest_error or 1
            for digest, png in self._reconstructor.render_comparisons(features, largest_error):
                (comparison_directory / format_picture_name(digest)).write_bytes(png)
        else:
            errors_N = self._reconstructor.compute_errors(features).round(decimals=SCORE_DECIMALS)
        check = ImageReconstructionCheck()
        p_values_N = compute_standalone_p_values(self._params, check, errors_N.log())
        columns = [
            *features.select(["shard", "row"]),
            to_float_column(errors_N),
            to_float_column(p_values_N, decimals=None),
            features[READ_ERROR_FIELD.name],
        ]
        return pa.table(columns, schema=RECONSTRUCTED_BATCH_SCHEMA)


def _build_metric_columns(
    metrics: dict[str, Tensor], labels_N: Tensor, classes: tuple[str, ...]
) -> dict[str, pa.Array]:
    """Return the metrics that `scores` publishes. One that `metrics` lacks is NULL."""
    nan_N = torch.full(labels_N.shape, torch.nan)
    metrics = defaultdict(lambda: nan_N, metrics)
    class_names = pa.array(classes, pa.string())
    predicted_indices = to_float_column(metrics["predicted_class"]).cast(pa.int64())
    labels = labels_N.cpu().numpy()
    return {
        "recon_error": to_float_column(metrics.get("image_denoiser_error", metrics["recon_error"])),
        "predicted_class": class_names.take(predicted_indices),
        "class_probability": to_float_column(metrics["class_probability"]),
        "label_class": class_names.take(pa.array(labels, mask=labels == NO_CLASS)),
        "mcm": to_float_column(metrics["mcm"], MCM_DECIMALS),
        "negative_score": to_float_column(metrics["negative_score"]),
    }
