"""`shardscan fit`: fits a reference that many scans can share."""

import logging
from dataclasses import dataclass

from scanner.checks.reference.config import MIN_FIT_ROWS, FitOptions
from scanner.checks.reference.store import Reference
from scanner.data.columns import ColumnOptions
from scanner.errors import RefusedError
from scanner.pipeline.config import FitConfig
from scanner.pipeline.context import PipelineContext, open_pipeline
from scanner.pipeline.signature import expand_config
from scanner.pipeline.stages.fit_reference import ReferenceFitter
from scanner.pipeline.stages.index import index_dataset
from scanner.runs.garbage_collection import delete_parts
from scanner.storage.metadata import (
    FIT_METADATA_NAME,
    REFERENCE_METADATA_NAME,
    MetadataFile,
    StoredModel,
)
from scanner.utils.logging import log_to_stderr

logger = logging.getLogger(__name__)


class FitMetadata(StoredModel):
    """The file that identifies the directory of an unfinished fit. It has only a format version."""


FIT_METADATA = MetadataFile(FIT_METADATA_NAME, FitMetadata)


@dataclass(frozen=True, kw_only=True)
class FitSummary:
    """The result of `fit`.

    Attributes:
        reference: The reference's directory or URL.
        fingerprint: The digest that identifies the reference.
        model: The model's name.
        rows: The number of rows that the whitening was fitted on, for "image" and "caption".
        unreadable_shards: The error message of each shard that could not be read completely.
    """

    reference: str
    fingerprint: str
    model: str
    rows: dict[str, int]
    unreadable_shards: dict[str, str]


@expand_config(FitConfig)
def fit(config: FitConfig) -> FitSummary:
    """Fit a reference on a sample of the rows in `data`, and store it in `out`.

    Calling it again resumes an interrupted fit. A finished reference is never overwritten.

    Returns:
        The summary. An unreadable shard raises no error: it is listed in `unreadable_shards`.

    Raises:
        RefusedError: The options are invalid, `data` has too few usable rows, or `out` has a
            reference that was fitted on other rows or with other options.
        StoppedError: The fit stopped partway. The same call resumes it.
        StorageError: The output or a root of `data` is inaccessible.
    """
    with log_to_stderr(quiet=config.quiet):
        config.validate()
        fit_options, column_options = config.parse_fit_options(), config.parse_column_options()
        with open_pipeline(
            config.data,
            config.out,
            metadata_names=[FIT_METADATA_NAME, REFERENCE_METADATA_NAME],
            device=config.device,
            worker_count=config.workers,
        ) as context:
            return _run_fit(context, config, fit_options, column_options)


def _run_fit(
    context: PipelineContext,
    config: FitConfig,
    fit_options: FitOptions,
    column_options: ColumnOptions,
) -> FitSummary:
    directory = context.output_directory
    sample_directory = directory / "sample"
    dataset = index_dataset(context, column_options)
    if dataset.row_count < MIN_FIT_ROWS:
        raise RefusedError(
            f"A reference needs at least {MIN_FIT_ROWS} rows, and DATA has {dataset.row_count}. "
            "`shardscan scan` scores a data set this small with the built-in reference."
        )
    has_reference = (directory / REFERENCE_METADATA_NAME).exists()
    reference = Reference.load(directory) if has_reference else None
    if reference:
        reference.validate_denoiser_method(directory)
    model = context.select_model(config.model_name, config.precision, reference)
    fit_options = fit_options.apply_defaults(has_gpu=context.executor.uses_gpu)
    fitter = ReferenceFitter(context, dataset, model, sample_directory, fit_options, column_options)
    if reference and reference.sample_key != fitter.key:
        raise RefusedError(
            f"{directory} has a reference that was fitted on other rows or with other options, and "
            "a reference never changes. Choose another --out."
        )
    logger.info(f"Model: {model}.")

    if reference is None:
        context.start_workers(dataset, model, max(fitter.pending_row_count, 1))
        FIT_METADATA.write(directory, FitMetadata())
        reference = fitter.fit()
        context.lease.ensure_held()
        reference.save(directory)

    delete_parts(sample_directory, sample_directory.list_names())
    context.clear_scratch_directory()
    context.index_cache.delete_all()
    FIT_METADATA.remove(directory)
    return FitSummary(
        reference=directory.url,
        fingerprint=reference.fingerprint,
        model=model.name,
        rows={
            modality: whitening.row_count for modality, whitening in reference.whitenings.items()
        },
        unreadable_shards=dataset.read_errors | fitter.read_errors,
    )
