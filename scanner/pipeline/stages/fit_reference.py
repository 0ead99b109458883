"""Fits a reference on a sample, on corrupted copies of its rows, and on the `--fault` examples."""

import logging
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.checks.reference.config import FitOptions
from scanner.checks.reference.store import Reference, StoredDenoiser
from scanner.checks.reference.whitening import MIN_WHITENING_ROWS, Whitening
from scanner.data.columns import ColumnOptions
from scanner.data.listing import FileListing, parse_roots
from scanner.data.shard import Dataset, format_shard_errors
from scanner.errors import RefusedError
from scanner.models.diffusion.config import ImageDenoiserConfig
from scanner.models.weights import ModelSpec
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.embed_prompts import embed_classes
from scanner.pipeline.stages.fit_classes import add_classes
from scanner.pipeline.stages.index import discover_dataset
from scanner.pipeline.stages.sample import RoundingErrors, Sample, select_sample_rows
from scanner.pipeline.stages.train_denoiser import train_denoiser
from scanner.pipeline.worker.training_files import TrainingFiles, TrainingPlan
from scanner.runs.garbage_collection import delete_parts
from scanner.runs.inventory import FileInventory
from scanner.runs.run import Run
from scanner.schema import MODALITIES, SCORE_DECIMALS, from_vector_column
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest
from scanner.utils.text import format_count, format_counts

if TYPE_CHECKING:
    from scanner.checks.base import BankBuilder
    from scanner.checks.reference.fitting import FittedChecks

logger = logging.getLogger(__name__)

MIN_CORRUPTED_ROWS = 660  # about 30 for each image corruption
CORRUPTED_FRACTION = 0.05
MIN_DEFECT_EXAMPLES, MAX_DEFECT_EXAMPLES = 10, 500


def fit_run_reference(context: PipelineContext, run: Run, dataset: Dataset) -> Reference:
    """Fit the reference of a run that has none, with the run's fit options.

    Args:
        context: The scan's context. Its workers are started for the whole dataset.
        run: The run, which is stored as unfinished before the fit begins.
        dataset: The rows to sample.

    Returns:
        The reference, which is not stored yet.

    Raises:
        RefusedError: The sample or the `--fault` examples have too few usable rows.
    """
    config = run.state.config
    assert config.fit_options, "the run does not fit its own reference"
    fitter = ReferenceFitter(
        context,
        dataset,
        config.model,
        run.sample_directory,
        config.fit_options,
        config.column_options,
        run.inventory,
    )
    context.start_workers(dataset, config.model, dataset.row_count)
    run.begin_fit(dataset)
    return fitter.fit()


class ReferenceFitter:
    """Selects the rows of one reference, and fits it. An interrupted fit resumes.

    Args:
        context: The command's context.
        dataset: The rows to sample.
        model: The model that computes the features.
        sample_directory: Holds the features of all samples.
        fit_options: Options whose defaults have been applied.
        column_options: Tried first on the `--fault` examples.
        inventory: Receives the sizes of the main sample's parts, which a scan reads again.

    Attributes:
        key: A digest of the rows and options that determine the reference.

    Raises:
        RefusedError: A `--fault` has too few examples, or an unreadable shard.
    """

    def __init__(
        self,
        context: PipelineContext,
        dataset: Dataset,
        model: ModelSpec,
        sample_directory: Location,
        fit_options: FitOptions,
        column_options: ColumnOptions,
        inventory: FileInventory | None = None,
    ) -> None:
        assert fit_options.sample_rows, "the defaults of fit_options have not been applied"
        self._context, self._model, self._options = context, model, fit_options
        self._dataset = dataset
        self._sample_directory, self._inventory = sample_directory, inventory or FileInventory()

        row_indices = select_sample_rows(dataset.row_count, fit_options.sample_rows)
        self._sample = Sample(
            dataset,
            row_indices,
            model,
            sample_directory,
            input_spec=fit_options.denoiser_input_spec,
            inventory=self._inventory,
        )
        corrupted_count = max(MIN_CORRUPTED_ROWS, round(CORRUPTED_FRACTION * len(row_indices)))
        # For each corrupted row, the index of its original in the main sample.
        self._source_indices = select_sample_rows(len(row_indices), corrupted_count)
        self._corrupted_sample = Sample(
            dataset, row_indices[self._source_indices], model, sample_directory, is_corrupted=True
        )
        self._defect_samples = {
            reason: self._select_defect_sample(reason, url, column_options)
            for reason, url in fit_options.faults.items()
        }

        denoiser_config = fit_options.image_denoiser_config
        self.key = compute_digest(
            self._sample.key,
            {reason: sample.key for reason, sample in self._defect_samples.items()},
            fit_options.trusted,
            fit_options.classes,
            denoiser_config and denoiser_config.identity,
            *filter(None, [fit_options.class_ids]),
        )
        self._rounding_errors_file = context.scratch_directory / f"{self.key}_rounding.json"
        self._restart_flag_file = context.scratch_directory / f"{self.key}_float32"

    @property
    def pending_row_count(self) -> int:
        """The rows of all samples that had no stored features at construction."""
        return sum(sample.part_tracker.pending_row_count for sample in self._all_samples)

    @property
    def read_errors(self) -> dict[str, str]:
        """The first read error of each shard of the main sample, by shard name."""
        return self._sample.part_tracker.read_errors

    @property
    def _all_samples(self) -> list[Sample]:
        return [self._sample, self._corrupted_sample, *self._defect_samples.values()]

    def fit(self, build_bank: "BankBuilder | None" = None) -> Reference:
        """Embed the samples and fit the reference. The context's workers must have been started.

        Args:
            build_bank: Reduces the vectors that the nearest-neighbor check stores, if given.

        Returns:
            The reference, which is not stored yet.

        Raises:
            RefusedError: The samples have too few usable rows. Their features are deleted.
        """
        context, options = self._context, self._options
        row_count = self._sample.part_tracker.total_row_count
        logger.info("Fitting a reference on %s.", format_count(row_count, "row"))
        defect_features = {
            reason: self._compute_defect_features(reason) for reason in self._defect_samples
        }
        features = self._compute_features(self._sample, "Fitting")
        with context.executor.use_driver_cores():
            whitenings = self._fit_whitenings(features)
        if self._is_rounding_significant(whitenings):
            self._disable_reduced_precision()
            return self.fit(build_bank)
        corrupted_features = self._compute_features(self._corrupted_sample, "Learning defects")

        # These import torch, which `use_driver_cores` configures only if it is already imported.
        from scanner.checks.reference.fitting import fit_checks
        from scanner.checks.reference.normality import compute_diagnostics
        from scanner.checks.training import MIN_DISTINCT_ROWS

        class_embeddings = None
        image_count = len(features["image_digest"].drop_null().unique())
        if options.classes and image_count >= MIN_DISTINCT_ROWS:  # else WordNet would go unused
            class_embeddings = embed_classes(context, self._model, options.classes)
        with context.executor.use_driver_cores():
            checks = fit_checks(
                features,
                corrupted_features,
                self._source_indices,
                defect_features,
                class_embeddings,
                options,
                build_bank,
                self._model,
            )
            diagnostics = {
                modality: compute_diagnostics(_get_embeddings(features, modality), whitening)
                for modality, whitening in whitenings.items()
            }
        _log_fitted_checks(checks)
        reference = Reference(
            model=self._model,
            whitenings=whitenings,
            check_params=checks.params,
            largest_error=checks.largest_error,
            calibration_rows=checks.calibration_rows,
            sample_key=self.key,
            diagnostics=diagnostics,
            sample_cdf=checks.sample_cdf,
        )
        denoiser_config = options.image_denoiser_config
        if denoiser_config and not reference.has_statistical_checks("image"):
            self._abort_fit(
                "--latent needs 100 different, usable images, and the sample has fewer."
            )
        reference = add_classes(context, reference, features, self._dataset, options)
        if denoiser_config:
            return self._add_denoiser(reference, denoiser_config, checks.clean_image_digests)
        return reference

    def _select_defect_sample(self, reason: str, url: str, column_options: ColumnOptions) -> Sample:
        context = self._context
        listing = FileListing(parse_roots(url), output_directory=context.output_directory)
        try:
            dataset = discover_dataset(
                context,
                listing,
                column_options.model_copy(update={"keep": None, "metadata_sql": None}),
            )
        except RefusedError:  # the examples need not have the columns of DATA
            dataset = discover_dataset(context, listing, ColumnOptions())
        if dataset.read_errors or dataset.row_count < MIN_DEFECT_EXAMPLES:
            raise RefusedError(
                f"The fault {reason} needs at least {MIN_DEFECT_EXAMPLES} examples, in shards that "
                f"can all be read. {url} has {dataset.row_count}.\n"
                f"{format_shard_errors(dataset.read_errors)}".strip()
            )
        row_indices = select_sample_rows(dataset.row_count, MAX_DEFECT_EXAMPLES)
        return Sample(dataset, row_indices, self._model, self._sample_directory)

    def _compute_features(self, sample: Sample, label: str) -> pa.Table:
        errors_file = None if self._restart_flag_file.exists() else self._rounding_errors_file
        return sample.compute_features(self._context, label, errors_file)

    def _compute_defect_features(self, reason: str) -> pa.Table:
        features = self._compute_features(self._defect_samples[reason], f"Learning {reason}")
        modality = reason.partition("_")[0]
        usable_count = len(features[f"{modality}_embedding"].drop_null())
        if usable_count < MIN_DEFECT_EXAMPLES:
            self._abort_fit(
                f"the fault {reason} has {format_count(usable_count, f'usable {modality}')}, "
                f"and needs {MIN_DEFECT_EXAMPLES}."
            )
        return features

    def _fit_whitenings(self, features: pa.Table) -> dict[str, Whitening]:
        whitenings = {}
        for modality in MODALITIES:
            if not (whitening := Whitening.fit(_get_embeddings(features, modality))):
                continue
            whitenings[modality] = whitening
            if whitening.shrinkage:
                logger.warning(
                    f"The sample has {whitening.row_count:,} {modality}s, fewer than twice the "
                    f"{len(whitening.mean)} dimensions, so their covariance is shrunk "
                    f"by {whitening.shrinkage:.2f}."
                )
        if not whitenings:
            status_counts = format_counts(Counter(features["status"].to_pylist()))
            self._abort_fit(
                f"the sample has fewer than {MIN_WHITENING_ROWS} usable images and captions, or "
                f"they are all the same. Its rows are: {status_counts}. Check the data, or pass "
                f"--reference.\n{format_shard_errors(self.read_errors)}"
            )
        return whitenings

    def _is_rounding_significant(self, whitenings: dict[str, Whitening]) -> bool:
        """Return whether a scan's workers would reject the bfloat16 or INT8 that this fit used."""
        if (
            self._restart_flag_file.exists()
            or not self._rounding_errors_file.exists()
            or "image" not in whitenings
        ):
            return False
        errors_ND = np.array(self._rounding_errors_file.read_model(RoundingErrors).root)
        return not whitenings["image"].is_within_tolerance(errors_ND)

    def _disable_reduced_precision(self) -> None:
        logger.info(
            "These images are so similar that bfloat16 or INT8 rounding would change their "
            "scores. Restarting the fit at a higher precision."
        )
        self._delete_features()
        self._restart_flag_file.write_bytes(b"")
        for sample in self._all_samples:
            sample.reload_parts()

    def _add_denoiser(
        self, reference: Reference, config: ImageDenoiserConfig, image_digests: list[int]
    ) -> Reference:
        """Return `reference` with an image denoiser that was trained on those images."""
        from scanner.checks.reference.fitting import calibrate_image_denoiser

        files = TrainingFiles(
            sample_directory=self._sample_directory,
            directory=self._context.scratch_directory,
            key=compute_digest(self.key, image_digests),
        )
        plan = TrainingPlan(
            files=self._sample.part_tracker.list_file_names(), digests=image_digests
        )
        results = train_denoiser(self._context, config, files, plan)
        return replace(
            reference,
            check_params=reference.check_params | calibrate_image_denoiser(results.errors),
            largest_error=round(max(results.errors), SCORE_DECIMALS),
            denoiser=StoredDenoiser(config=config, digest=results.digest, file=files.weights_file),
        )

    def _delete_features(self) -> None:
        delete_parts(self._sample_directory, self._sample_directory.list_names())
        self._inventory.retain_names(self._sample_directory, lambda _name: False)

    def _abort_fit(self, message: str) -> NoReturn:
        self._delete_features()  # stored features would bind the next attempt to these options
        raise RefusedError(f"Cannot fit a reference: {message}".strip())


def _get_embeddings(features: pa.Table, modality: str) -> NDArray[np.floating]:
    return from_vector_column(features[f"{modality}_embedding"])[0]


def _log_fitted_checks(checks: "FittedChecks") -> None:
    for modality, (inlier_count, outlier_count) in checks.inlier_outlier_counts.items():
        logger.info(
            f"The {modality} checks were fitted on {inlier_count:,} rows, "
            f"excluding {format_count(outlier_count, 'outlier')}."
        )
