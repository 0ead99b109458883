"""Resolves a scan's configuration, and refuses any that would mix incompatible scores in a run."""

import logging
from collections.abc import Iterator

from scanner.checks.columns import OUTPUT_COLUMNS
from scanner.checks.reference.config import MIN_FIT_ROWS
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.data.columns import ColumnOptions
from scanner.data.listing import FileListing
from scanner.data.shard import Dataset
from scanner.errors import RefusedError
from scanner.models.weights import ModelSpec, select_model
from scanner.pipeline.config import ScanConfig
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.curation.column_names import validate_added_columns
from scanner.pipeline.scorer_setup import (
    build_custom_schema,
    resolve_stored_scorers,
    validate_kept_columns,
)
from scanner.runs.loading import find_reference_directory, validate_reasons
from scanner.runs.parts import RECIPE_VERSION
from scanner.runs.relocation import has_same_rows, relocate_options
from scanner.runs.run import Run
from scanner.runs.state import (
    ReferenceInfo,
    RunConfig,
    RunSettings,
    RunState,
    StoredColumn,
    StoredScorer,
)
from scanner.runs.thresholds import THRESHOLD_NAMES, parse_threshold_options
from scanner.scorers.custom import CustomScorer, parse_scorer_names
from scanner.storage.location import Location
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_LISTED_ROOTS = 3


class RunSetup:
    """Combines a scan's options with the run in its output directory, if there is one.

    Call `load_existing_run` before indexing the input, and `prepare_run` after it. Neither writes
    anything, so a refusal leaves the output directory unchanged.

    Raises:
        RefusedError: `config` has an invalid value or combination of values.
    """

    def __init__(self, config: ScanConfig) -> None:
        config.validate()
        self._config = config
        self._fit_options = config.parse_fit_options()
        fit_flag = next(iter(self._fit_options.describe_explicit_options()), None)
        if config.reference is not None and fit_flag:
            raise RefusedError(
                f"{fit_flag} is for fitting a reference, so it cannot be used with --reference."
            )
        self._reference_directory = (
            None if config.reference is None else Location.parse(config.reference)
        )
        self._column_options = config.parse_column_options(config.keep)
        self._scorers = [*map(CustomScorer.resolve, parse_scorer_names(config.scorers or ()))]
        self._custom_schema = build_custom_schema(self._scorers)
        self._threshold_options = parse_threshold_options(
            **{name: getattr(config, name) for name in THRESHOLD_NAMES}
        )
        self._existing_run: Run | None = None
        self._existing_reference: Reference | None = None

    def load_existing_run(self, context: PipelineContext) -> ColumnOptions:
        """Load the run in the output directory, and verify that this scan can continue it.

        A run with no results is ignored, so that a failed first attempt constrains no later one.

        Returns:
            The column options for indexing: the requested ones, with the run's as defaults.

        Raises:
            RefusedError: The directory is a snapshot, or the run is of other data, or has another
                scoring configuration, a newer recipe version or a replaced reference.
        """
        run = Run.find(context.output_directory)
        if run and run.state.is_snapshot:
            raise RefusedError(
                f"{run.directory} is a nightly snapshot, which never changes. "
                f"Pass --out {run.root_directory}"
            )
        self._validate_ignored_reasons(run)
        if run is None or not run.has_results():
            return self._column_options

        # The spec may differ from the stored one in its location, for a model that has moved.
        model = select_model(
            self._config.model_name, self._config.precision, run.state.config.model
        )
        if conflicts := list(self._describe_conflicts(run.state, model)):
            raise RefusedError(
                f"{run.directory} was scanned with another recipe: {'; '.join(conflicts)}. "
                "Omit the options that differ to continue this run, or choose another --out."
            )
        _validate_recipe_version(run)
        if self._config.scorers is None:
            self._scorers = resolve_stored_scorers(run)
            self._custom_schema = build_custom_schema(self._scorers)
        self._existing_reference = _load_run_reference(run)
        data_roots = [root.url for root in context.listing.roots]
        run_options = run.state.config.column_options
        if data_roots != run.state.config.data_roots:
            run_options = self._follow_moved_input(run, context.listing)
        _validate_linked_directories(run, context.listing)
        state = _replace_config(run.state, model=model, data_roots=data_roots)
        self._existing_run = Run(run.directory, state)
        self._column_options = self._column_options.with_defaults(run_options)
        return self._column_options

    def prepare_run(
        self, context: PipelineContext, dataset: Dataset
    ) -> tuple[Run, Reference | None]:
        """Return the run to scan into, whose state is not saved yet, and its reference.

        Args:
            context: The pipeline.
            dataset: The input, indexed with the options that `load_existing_run` returned.

        Returns:
            The run, and the reference or None if it must be fitted.

        Raises:
            RefusedError: The options do not suit the reference or the number of rows.
        """
        if self._existing_run:
            self._log_input_changes(self._existing_run, dataset)
            state, reference = self._existing_run.state, self._existing_reference
        else:
            state, reference = self._create_run_state(context, dataset)
        kept_types = {shard.kept_types for shard in dataset.shards if shard.row_count}
        state = _replace_config(
            state,
            recipe_version=RECIPE_VERSION,
            output_columns=StoredColumn.from_schema(OUTPUT_COLUMNS)
            + StoredColumn.from_schema(self._custom_schema),
            scorers=tuple(
                StoredScorer(name=scorer.name, digest=scorer.digest) for scorer in self._scorers
            ),
            column_options=self._column_options,
            kept_types_differ=len(kept_types) > 1,
        )
        validate_kept_columns(self._scorers, state.config)
        validate_added_columns(state.config, state.curation.column_names)
        context.custom_scorers = self._scorers
        logger.info(f"Model: {state.config.model}.")
        if self._scorers:
            logger.info(f"Custom scorers: {', '.join(scorer.name for scorer in self._scorers)}.")
        run = Run(context.output_directory, state)
        run.apply_settings(self._override_settings(state))
        if ignored_reasons := run.state.settings.ignore_reasons:
            logger.info(f"Ignored reasons: {', '.join(ignored_reasons)}.")
        for name, view_name in state.config.output_names.items():
            if name != view_name:
                logger.info(f"--keep has a column {name}, so shardscan's own is {view_name}.")
        if self._existing_run:
            _begin_upgrade_if_needed(run, self._existing_run.state.config, dataset)
        return run, reference

    def _validate_ignored_reasons(self, run: Run | None) -> None:
        stored_options = run.state.config.fit_options if run else None
        validate_reasons(
            self._threshold_options.get("ignore_reasons", ()),
            "--ignore-reason",
            find_reference_directory(run, self._config.reference),
            [*self._fit_options.faults, *(stored_options.faults if stored_options else ())],
        )

    def _follow_moved_input(self, run: Run, listing: FileListing) -> ColumnOptions:
        """Return the run's column options for its input at a new location, or refuse other data."""
        if options := relocate_options(run, listing):
            image_root = self._column_options.image_root or options.image_root
            options = options.model_copy(update={"image_root": image_root})
            if has_same_rows(run, listing, options):
                logger.info(f"The run's DATA has moved to {listing.common_parent}.")
                return options
        raise RefusedError(_describe_other_data(run, [root.url for root in listing.roots]))

    def _describe_conflicts(self, state: RunState, model: ModelSpec) -> Iterator[str]:
        """Yield a description of each requested option that differs from the run's."""
        run_config, run_fingerprint = state.config, state.reference.fingerprint
        run_model = run_config.model
        if model.precision != run_model.precision:
            yield f"--precision is {model.precision}, and the run's is {run_model.precision}"
        elif model.identity != run_model.identity:
            yield f"--model is {model}, and the run's is {run_model}"

        if self._reference_directory:
            fingerprint = Reference.load(self._reference_directory).fingerprint
            if fingerprint != run_fingerprint:
                yield (
                    f"--reference is {fingerprint}, "
                    f"and the run's is {run_fingerprint or 'still being fitted'}"
                )

        options = self._fit_options
        if not state.reference.is_built_in or options.option_requiring_fit or options.classes:
            run_fit_options = run_config.fit_options
            run_values = run_fit_options.describe_explicit_options() if run_fit_options else {}
            unset = "unset" if run_fit_options else "unset, as it fitted no reference"
            for flag, value in options.describe_explicit_options().items():
                if value != run_values.get(flag):
                    yield f"{flag} is {value}, and the run's is {run_values.get(flag, unset)}"

        if self._config.embeddings not in (None, run_config.stores_embeddings):
            yield f"the run keeps {'' if run_config.stores_embeddings else 'no '}embeddings"
        if self._config.duplicates not in (None, run_config.detects_duplicates):
            behavior = "detects" if run_config.detects_duplicates else "does not detect"
            yield f"the run {behavior} duplicates"

    def _log_input_changes(self, run: Run, dataset: Dataset) -> None:
        # The id column has no effect on a fit.
        old_columns = run.state.config.column_options.columns_by_role | {"id": None}
        new_columns = self._column_options.columns_by_role | {"id": None}
        if run.state.config.fit_options and new_columns != old_columns:
            logger.warning(
                "The run's reference was fitted before these columns were named. If they contain "
                "other data than the columns that it was fitted on, scan into a new --out."
            )
        manifest = run.find_manifest()
        if manifest and (deleted_names := set(manifest["shard"].to_pylist()) - dataset.shard_names):
            logger.info(
                f"Dropping the rows of {format_count(len(deleted_names), 'deleted shard')}, "
                f"such as {min(deleted_names)}."
            )

    def _create_run_state(
        self, context: PipelineContext, dataset: Dataset
    ) -> tuple[RunState, Reference | None]:
        config, row_count = self._config, dataset.row_count
        is_built_in = self._reference_directory is None and row_count < MIN_FIT_ROWS
        if is_built_in and (flag := self._fit_options.option_requiring_fit):
            raise RefusedError(
                f"{flag} is used when a reference is fitted, and {row_count} rows are too few to "
                f"fit one (the minimum is {MIN_FIT_ROWS}). Run `shardscan fit` on more rows."
            )
        reference_directory = BUILTIN_REFERENCE if is_built_in else self._reference_directory
        reference = _load_scoring_reference(reference_directory) if reference_directory else None
        model = context.select_model(config.model_name, config.precision, reference)
        if reference and model.identity != reference.model.identity:
            raise RefusedError(
                _describe_model_mismatch(model, reference.model, row_count, is_built_in)
            )
        fit_options = (
            None
            if self._reference_directory
            else self._fit_options.apply_defaults(has_gpu=context.executor.uses_gpu)
        )
        run_config = RunConfig(
            data_roots=[root.url for root in context.listing.roots],
            model=model,
            stores_embeddings=config.embeddings is not False,
            detects_duplicates=config.duplicates is not False,
            fit_options=fit_options,
            latent=reference.latent if reference else self._fit_options.latent or "clip",
        )
        state = RunState(config=run_config, reference=ReferenceInfo(is_built_in=is_built_in))
        return state, reference

    def _override_settings(self, state: RunState) -> RunSettings:
        """Return the run's settings, with those that this scan specifies replaced."""
        config, latent = self._config, state.config.latent
        if config.sd_rows is not None and latent != "stable-diffusion":
            raise RefusedError("--sd-rows needs a reference fitted with --latent stable-diffusion.")
        if config.pictures and latent == "clip":
            raise RefusedError(
                "--pictures needs a reference fitted with --latent pixels or stable-diffusion. "
                "The clip latent cannot be rendered as an image."
            )
        requested_values = {"sd_row_limit": config.sd_rows, "picture_count": config.pictures}
        overrides = self._threshold_options | {
            name: value for name, value in requested_values.items() if value is not None
        }
        if config.sd_rows == "all":
            return state.settings.model_copy(update=overrides | {"sd_row_limit": None})
        return state.settings.model_copy(update=overrides)


def _replace_config(state: RunState, **changes: object) -> RunState:
    return state.model_copy(update={"config": state.config.model_copy(update=changes)})


def _describe_other_data(run: Run, data_roots: list[str]) -> str:
    def format_urls(urls: set[str]) -> str:
        suffix = ", ..." if len(urls) > MAX_LISTED_ROOTS else ""
        return ", ".join(sorted(urls)[:MAX_LISTED_ROOTS]) + suffix

    run_roots = run.state.config.data_roots
    changes = []
    if added_roots := set(data_roots) - set(run_roots):
        changes.append(f"adds {format_urls(added_roots)}")
    if missing_roots := set(run_roots) - set(data_roots):
        changes.append(f"lacks {format_urls(missing_roots)}")
    return (
        f"{run.directory} is a scan of other DATA: this command {' and '.join(changes)}. Pass the "
        "same DATA, or choose another --out. DATA may move, if at least half of its rows keep "
        "their shard names and content. If DATA is a directory, its shards may change."
    )


def _validate_linked_directories(run: Run, listing: FileListing) -> None:
    """Refuse to drop the rows of a linked directory of shards that cannot be listed."""
    if listing.directory_errors and (manifest := run.find_manifest()):
        shard_names = manifest["shard"].to_pylist()
        for url, message in listing.directory_errors.items():
            prefix = f"{listing.get_relative_name(url)}/"
            if any(name.startswith(prefix) for name in shard_names):
                raise RefusedError(f"{url}: {message}.")


def _validate_recipe_version(run: Run) -> None:
    recipe_version = run.state.config.recipe_version
    if recipe_version > RECIPE_VERSION:
        raise RefusedError(
            f"{run.directory} was scored with recipe version {recipe_version}, and this shardscan "
            f"uses {RECIPE_VERSION}. Upgrade shardscan, or scan into another --out."
        )


def _begin_upgrade_if_needed(run: Run, stored_config: RunConfig, dataset: Dataset) -> None:
    """Start an upgrade, and log it, if the run's stored parts have another recipe."""
    if stored_config.recipe_version != RECIPE_VERSION:
        cause = (
            f"Upgrading {run.directory} from recipe version {stored_config.recipe_version} to "
            f"{RECIPE_VERSION}"
        )
    elif stored_config.recipe != run.state.config.recipe:
        cause = f"The scorers of {run.directory} have changed"
    else:
        return
    if not run.state.reference.fingerprint:
        if stored_config.recipe_version != RECIPE_VERSION:  # a fit does not depend on --scorer
            logger.warning(f"{cause}: its interrupted fit starts again.")
        return
    run.begin_upgrade()
    logger.warning(
        f"{cause}: scoring its {format_count(dataset.row_count, 'row')} again, once, with the "
        "same reference. Until that has finished, queries show the earlier scores."
    )


def _load_scoring_reference(directory: Location) -> Reference:
    reference = Reference.load(directory)
    reference.validate_denoiser_method(directory)
    return reference


def _load_run_reference(run: Run) -> Reference | None:
    if not run.state.reference.fingerprint:
        return Reference.load(BUILTIN_REFERENCE) if run.state.reference.is_built_in else None
    reference = _load_scoring_reference(run.reference_directory)
    if reference.fingerprint != run.state.reference.fingerprint:
        raise RefusedError(
            f"{run.reference_directory} has been replaced since the run was scored. Restore it, "
            "or scan into another --out."
        )
    return reference


def _describe_model_mismatch(
    requested_model: ModelSpec, reference_model: ModelSpec, row_count: int, is_built_in: bool
) -> str:
    flag, reference_value, requested_value = "--model", reference_model.name, requested_model.name
    if (
        requested_model.with_precision(reference_model.precision).identity
        == reference_model.identity
    ):
        flag = "--precision"
        reference_value, requested_value = reference_model.precision, requested_model.precision
    if is_built_in:
        return (
            f"{row_count} rows are too few to fit a reference (the minimum is {MIN_FIT_ROWS}), and "
            f"the built-in one is for {reference_value}, not {requested_value}. Omit {flag}, or "
            f"pass a --reference that was fitted with {requested_value}."
        )
    return (
        f"The model is {requested_model}, and the reference was fitted with {reference_model}. "
        f"Omit {flag}, or fit a reference with {requested_value}."
    )
