"""A run directory, and the transitions that change its state."""

import re
from collections.abc import Collection
from typing import Self

import pyarrow as pa

from scanner.checks.reference.store import Reference
from scanner.data.shard import Dataset
from scanner.errors import DamagedRunError
from scanner.runs.inventory import (
    FileInventory,
    describe_damaged_files,
    log_damaged_files,
    read_bytes_if_present,
    read_table_if_intact,
)
from scanner.runs.manifest import MANIFEST_SCHEMA, Manifest, list_part_names
from scanner.runs.parts import PartTracker
from scanner.runs.state import (
    DATASET_TABLES_VERSION,
    RUN_METADATA,
    Adaptation,
    RunSettings,
    RunState,
)
from scanner.runs.statistics_cache import StatisticsCache
from scanner.runs.status_counts import count_statuses
from scanner.runs.views import VIEWS_FILE_NAME, ViewDefinitions, is_views_sql_complete
from scanner.storage.location import Location
from scanner.storage.metadata import StoredModel

SNAPSHOT_NAME_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d)(?:\.(\d+))?")


class Run:
    """A run or one of its snapshots.

    Only the transition methods change `state`, and their caller must hold the run's lease. Each
    writes its files in an order that leaves a readable, resumable run if the process is killed
    between any two writes. A transition that is described as "in memory" writes nothing: the next
    one that saves the state stores its change too.

    Attributes:
        directory: The directory that has the metadata file.
        root_directory: The directory that has the data files. For a snapshot it is the enclosing
            run's; otherwise it equals `directory`.
        embeddings_directory: None if the run stores no embeddings.
        signatures_directory: None if the run does not detect duplicates.
        inventory: The sizes of the data files, which is read on first use.
    """

    def __init__(self, directory: Location, state: RunState) -> None:
        self._state = state
        self._is_upgrading = False
        self.directory = directory
        self.root_directory = root = directory.parent.parent if state.is_snapshot else directory
        self.reference_directory = root / "reference"
        self.adapted_reference_directory = root / "adapted"
        self.sample_directory = root / "sample"
        self.scores_directory = root / "scores"
        self.embeddings_directory = root / "embeddings" if state.config.stores_embeddings else None
        self.signatures_directory = root / "signatures" if state.config.detects_duplicates else None
        self.search_directory = root / "search"
        self.duplicate_index_directory = root / "duplicate-index"
        self.duplicates_directory = root / "duplicates"
        self.boilerplate_directory = root / "boilerplate"
        self.reconstructions_directory = root / "reconstructions"
        self.pictures_directory = root / "pictures"
        self.snapshots_directory = root / "nights"
        self.manifests_directory = root / "shards"
        self.columns_directory = root / "columns"
        self.heads_directory = root / "heads"
        self.reviews_directory = root / "reviews"
        self.clustering_directory = root / "clustering"
        self.inventory = FileInventory(root / "sizes.parquet")

    @classmethod
    def find(cls, directory: Location) -> Self | None:
        """Open the run in `directory`.

        Returns:
            The run, or None if `directory` has no run metadata file.

        Raises:
            RefusedError: The metadata file is invalid or has an unknown format version.
        """
        state = RUN_METADATA.read(directory)
        return None if state is None else cls(directory, state)

    @property
    def state(self) -> RunState:
        """The current state."""
        return self._state

    @property
    def part_directories(self) -> list[Location]:
        """The directories in each of which the scoring stage writes a file for every part."""
        directories = (self.scores_directory, self.embeddings_directory, self.signatures_directory)
        return [directory for directory in directories if directory]

    @property
    def scoring_reference_directory(self) -> Location:
        """The directory of the reference that the rows are scored against."""
        is_adapted = self._state.config.adaptation
        return self.adapted_reference_directory if is_adapted else self.reference_directory

    def find_manifest(self, name: str | None = None) -> pa.Table | None:
        """Read a manifest, or return None if its file is missing or truncated.

        Args:
            name: The manifest's file name. The default is the published manifest.

        Returns:
            A table with MANIFEST_SCHEMA, which is empty if no manifest has been published.
        """
        name = name or self._state.progress.manifest_name
        if not name:
            return MANIFEST_SCHEMA.empty_table()
        return read_table_if_intact(self.manifests_directory / name)

    def read_manifest(self, name: str | None = None) -> pa.Table:
        """Return the result of `find_manifest`.

        Raises:
            DamagedRunError: The manifest's file is missing or truncated.
        """
        if (manifest := self.find_manifest(name)) is None:
            file = self.manifests_directory / str(name or self._state.progress.manifest_name)
            raise self.build_damage_error([file])
        return manifest

    def define_views(self) -> ViewDefinitions:
        """Return the SQL of the published views at the run's current location."""
        return self._define_views(self._state.progress.manifest_name, self.read_manifest())

    def build_damage_error(self, files: Collection[Location]) -> DamagedRunError:
        """Return an error that names the damaged `files`, and says how to rebuild them."""
        message = (
            f"{self.directory} is damaged: {describe_damaged_files(files)}. To repair it, rescan: "
            f"run `shardscan scan` again with --out {self.root_directory}"
        )
        if self._state.is_snapshot:
            message += (
                ". If DATA has changed since this snapshot, restore the files or delete it instead."
            )
        return DamagedRunError(message)

    def list_snapshot_names(self) -> list[str]:
        """Return the names in `nights/`, oldest first, including those of incomplete snapshots."""
        matches = map(SNAPSHOT_NAME_PATTERN.fullmatch, self.snapshots_directory.list_names())
        sort_keys = [(match[1], int(match[2] or 0), match[0]) for match in matches if match]
        return [name for *_, name in sorted(sort_keys)]

    def has_results(self) -> bool:
        """Return whether a scan has finished, or has written any sample or score part."""
        return self._state.is_finished or bool(
            self._state.progress.deduplicated_manifest_name
            or self.sample_directory.list_names()
            or self.scores_directory.list_names()
            or self.inventory.list_names(self.scores_directory)
        )

    def find_damaged_tables(self) -> list[Location]:
        """Return the missing or truncated tables of the last finished duplicate search."""
        name = self._state.progress.deduplicated_manifest_name
        return [
            directory / name
            for directory in (self.duplicates_directory, self.boilerplate_directory)
            if name and self.inventory.find_damaged_names(directory, {name: None})
        ]

    def find_damaged_reconstructions(self) -> list[Location]:
        """Return the missing or truncated files of the last reconstruction stage."""
        directory = self.reconstructions_directory
        row_counts = dict.fromkeys(self._state.progress.reconstruction_files)
        return [
            directory / name for name in self.inventory.find_damaged_names(directory, row_counts)
        ]

    def is_deduplicated(self, dataset: Dataset, part_tracker: PartTracker) -> bool:
        """Return whether the duplicate tables are current, for exactly the tracker's parts."""
        progress = self._state.progress
        if part_tracker.pending_ranges or progress.dataset_tables_version != DATASET_TABLES_VERSION:
            return False
        manifest_name = Manifest.build(dataset, part_tracker).name
        return progress.deduplicated_manifest_name == manifest_name

    def is_reconstructed(self, dataset: Dataset, part_tracker: PartTracker) -> bool:
        """Return whether the reconstruction stage has completed for exactly the tracker's parts."""
        progress = self._state.progress
        if part_tracker.pending_ranges or not progress.is_reconstruction_complete:
            return False
        if self.find_damaged_reconstructions():
            return False
        manifest_name = Manifest.build(dataset, part_tracker).name
        return progress.reconstruction_key == self._state.compute_reconstruction_key(manifest_name)

    # Transitions, in the order in which a scan applies them.

    def apply_settings(self, settings: RunSettings) -> None:
        """Replace the settings, in memory. A change invalidates the reason counts."""
        if settings != self._state.settings:
            statistics = _replace(self._state.statistics, reason_counts=None)
            self._state = _replace(self._state, settings=settings, statistics=statistics)

    def begin_upgrade(self) -> None:
        """Note, in memory, that the published parts have another recipe than `state`.

        The stored state and the views stay as they are until every row has been scored again. So
        an interrupted upgrade leaves the earlier results complete, and no view mixes two recipes.
        """
        self._is_upgrading = True

    def begin_repair(self) -> None:
        """Prepare to rebuild damaged files, in memory, and log those that are not parts.

        The views omit damaged duplicate tables from now on. The next publication rewrites the
        manifest and `views.sql`, and each stage's `PartTracker` finds its own damaged parts.
        """
        progress = self._state.progress
        if not progress.manifest_name:
            return
        damaged_files = self.find_damaged_tables()
        if damaged_files:
            self._update_progress(deduplicated_manifest_name=None)
        if (manifest := self.find_manifest()) is None:
            damaged_files.append(self.manifests_directory / progress.manifest_name)
        else:
            for directory in self.part_directories:
                self.inventory.add_names(directory, list_part_names(manifest))
        self.inventory.add_names(self.reconstructions_directory, progress.reconstruction_files)
        if not is_views_sql_complete(read_bytes_if_present(self.directory / VIEWS_FILE_NAME)):
            damaged_files.append(self.directory / VIEWS_FILE_NAME)
        log_damaged_files(damaged_files)

    def begin_fit(self, dataset: Dataset) -> None:
        """Create the run before its reference is fitted, with every shard unfinished."""
        self._save()  # first, because the metadata file identifies the directory as a run
        self._publish_unfinished(dataset, PartTracker([], self.part_directories))

    def attach_adaptation(self, reference: Reference, shard_keys: tuple[str, ...] | None) -> None:
        """Store the adapted `reference`, and select it in memory, which starts an upgrade.

        Args:
            reference: The adapted copy of the built-in reference.
            shard_keys: The value of `Adaptation.shard_keys`.
        """
        reference.save(self.adapted_reference_directory)
        if self._state.is_finished:
            self.begin_upgrade()
        adaptation = Adaptation(fingerprint=reference.fingerprint, shard_keys=shard_keys)
        config = _replace(self._state.config, adaptation=adaptation)
        self._state = _replace(self._state, config=config)

    def apply_calibration(self, reference: Reference) -> None:
        """Copy the calibration row count and largest error from `reference`, in memory."""
        reference_info = _replace(
            self._state.reference,
            calibration_row_count=reference.calibration_rows,
            largest_error=reference.largest_error,
        )
        self._state = _replace(self._state, reference=reference_info)

    def attach_reference(self, reference: Reference) -> None:
        """Store `reference` in the run, unless the run already has one."""
        if self._state.reference.fingerprint is not None:
            return
        self._save()  # first, because the metadata file identifies the directory as a run
        reference.save(self.reference_directory)
        self._save(reference=_replace(self._state.reference, fingerprint=reference.fingerprint))

    def publish_progress(self, dataset: Dataset, part_tracker: PartTracker) -> None:
        """Make the tracker's parts visible to queries, and mark the run as unfinished.

        During an upgrade, only save their sizes.
        """
        if self._is_upgrading:
            self.inventory.save()
        else:
            self._publish_unfinished(dataset, part_tracker)

    def begin_reconstruction(self, dataset: Dataset, part_tracker: PartTracker) -> None:
        """Publish the tracker's parts, with the previous reconstructions unless one is damaged."""
        self._update_progress(is_reconstruction_complete=False)
        if self.find_damaged_reconstructions():
            self._update_progress(reconstruction_key=None)
        self._publish_unfinished(dataset, part_tracker)

    def record_reconstruction_files(self, file_names: list[str]) -> None:
        """Add reconstruction parts of the published manifest to the views, in memory.

        Args:
            file_names: The names of the parts in `reconstructions_directory`.
        """
        key = self._state.compute_reconstruction_key(self._state.progress.manifest_name)
        self._update_progress(reconstruction_key=key, reconstruction_files=file_names)

    def finish_reconstruction(self, *, is_complete: bool) -> None:
        """Save the result of the reconstruction stage.

        Args:
            is_complete: False if a row could not be read, so that the next scan repeats the stage.
        """
        self._save(progress=_replace(self._state.progress, is_reconstruction_complete=is_complete))

    def begin_deduplication(self, dataset: Dataset, part_tracker: PartTracker) -> None:
        """Publish the tracker's parts. The views keep the previous tables and added columns."""
        self._publish_unfinished(dataset, part_tracker)

    def finish_deduplication(
        self, *, has_multiple_captions: bool, captions_are_labels: bool
    ) -> None:
        """Save that the duplicate tables have been written for the published manifest.

        Args:
            has_multiple_captions: Whether most images occur with several different captions.
            captions_are_labels: Whether most captions are shared by different images.
        """
        progress = self._state.progress
        self._save(
            progress=_replace(
                progress,
                deduplicated_manifest_name=progress.manifest_name,
                dataset_tables_version=DATASET_TABLES_VERSION,
            ),
            statistics=_replace(
                self._state.statistics,
                has_multiple_captions=has_multiple_captions,
                captions_are_labels=captions_are_labels,
            ),
        )

    def update_curation(self, **changes: object) -> None:
        """Replace fields of `state.curation`, in memory."""
        self._state = _replace(self._state, curation=_replace(self._state.curation, **changes))

    def publish_curation(self, **changes: object) -> None:
        """Replace fields of `state.curation`, whose files must exist, and rewrite the views."""
        self.update_curation(**changes)
        if "review_name" in changes:
            statistics = _replace(self._state.statistics, reason_counts=None)
            self._state = _replace(self._state, statistics=statistics)
        self.inventory.save()
        self._write_views(self.define_views())
        self._save()

    def publish_finished(self, dataset: Dataset, part_tracker: PartTracker) -> None:
        """Make the tracker's parts visible to queries, and mark the run as finished."""
        manifest, state = Manifest.build(dataset, part_tracker), self._state
        if state.is_finished and manifest.name == state.progress.manifest_name:
            self._publish(manifest, state.statistics.status_counts, state.statistics.reason_counts)
        else:
            cache = StatisticsCache(
                self.scores_directory, manifest.name, manifest.table, is_writable=True
            )
            self._publish(manifest, count_statuses(cache), reason_counts=None)

    def record_reason_counts(self, reason_counts: dict[str, int]) -> None:
        """Save the number of flagged rows for each first reason."""
        self._save(statistics=_replace(self._state.statistics, reason_counts=reason_counts))

    def set_max_snapshots(self, max_snapshots: int) -> None:
        """Save the number of snapshots to retain."""
        self._save(settings=_replace(self._state.settings, max_snapshots=max_snapshots))

    def create_snapshot(self, name: str) -> Self:
        """Write a copy of the current state to `nights/NAME`, and return it as a run."""
        state = _replace(self._state, is_snapshot=True)
        snapshot = type(self)(self.snapshots_directory / name, state)
        snapshot._save()
        snapshot._write_views(snapshot.define_views())
        return snapshot

    def _publish_unfinished(self, dataset: Dataset, part_tracker: PartTracker) -> None:
        self._publish(Manifest.build(dataset, part_tracker), status_counts=None, reason_counts=None)

    def _publish(
        self,
        manifest: Manifest,
        status_counts: dict[str, int] | None,
        reason_counts: dict[str, int] | None,
    ) -> None:
        # The manifest is written before the two files that reference it.
        (self.manifests_directory / manifest.name).write_bytes(manifest.content)
        self.inventory.save()
        self._write_views(self._define_views(manifest.name, manifest.table))
        self._save(
            progress=_replace(self._state.progress, manifest_name=manifest.name),
            statistics=_replace(
                self._state.statistics, status_counts=status_counts, reason_counts=reason_counts
            ),
        )
        self._is_upgrading = False

    def _define_views(self, manifest_name: str | None, manifest: pa.Table) -> ViewDefinitions:
        return ViewDefinitions(
            self.root_directory, self._state, manifest_name, manifest, self.find_manifest
        )

    def _write_views(self, views: ViewDefinitions) -> None:
        (self.directory / VIEWS_FILE_NAME).write_bytes(views.build_sql().encode())

    def _update_progress(self, **changes: object) -> None:
        self._state = _replace(self._state, progress=_replace(self._state.progress, **changes))

    def _save(self, **sections: StoredModel) -> None:
        """Write the state with `sections` replaced. A failed write leaves `state` unchanged."""
        state = _replace(self._state, **sections)
        RUN_METADATA.write(self.directory, state)
        self._state = state


def _replace[Model: StoredModel](model: Model, **changes: object) -> Model:
    return model.model_copy(update=changes)
