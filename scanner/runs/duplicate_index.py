"""Plans an update of a run's duplicate index, and records its progress and its result.

The index is derived from the parts, so a damaged one is rebuilt. An update only appends: the images
of removed rows stay until the next rebuild.
"""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import numpy as np
from pydantic import Field, ValidationError

from scanner.checks.duplicates.layout import EDGE_DTYPE, IndexedPart, IndexLayout
from scanner.runs.inventory import log_damaged_files, read_bytes_if_present
from scanner.runs.manifest import list_part_names
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.storage.metadata import StoredModel
from scanner.storage.records import RecordFile
from scanner.utils.concurrency import map_in_threads, pack_items
from scanner.utils.hashing import compute_digest, compute_hash64

logger = logging.getLogger(__name__)

STATE_FILE_NAME, PROGRESS_FILE_NAME = "index.json", "progress.json"
SEGMENT_ROWS = 200_000
MAX_SEGMENT_PARTS = 2_000
PARTITION_ROWS, MAX_PARTITION_COUNT = 125_000, 1_024
GROUP_TASK_ROWS = 2_000_000
# The index is rebuilt if any of these limits is exceeded.
MAX_GROWTH_FACTOR = 2  # since the quantizer was trained
MAX_REMOVED_FRACTION = 0.25
MAX_UPDATE_COUNT = 64
MAX_PARTITION_IMBALANCE = 16  # of the largest partition, relative to the planned size


class _Segment(StoredModel):
    name: str
    part_keys: list[int]
    row_count: int


class _IndexState(StoredModel):
    """The content of `index.json`. `edge_files` has the partition count of each file."""

    quantizer_name: str
    partition_count: int
    trained_row_count: int
    update_name: str = ""
    update_count: int = 0
    segments: tuple[_Segment, ...] = ()
    edge_files: dict[str, int] = Field(default_factory=dict)
    file_sizes: dict[str, int] = Field(default_factory=dict)


class _Progress(StoredModel):
    file_sizes: dict[str, int]


class IndexUpdate:
    """The work that brings the index up to date with a run's published manifest.

    Creating one for a rebuild deletes the previous index.

    Args:
        run: Its caller holds the lease.
        rebuild: Whether to ignore the previous index.

    Attributes:
        parts: All parts, in row order.
        is_rebuild: Whether the quantizer has to be trained.
        layout: The files of the updated index.
        new_parts: The parts of each new segment, by its index.
        previous_edge_files: The edges that earlier updates have found.
    """

    def __init__(self, run: Run, *, rebuild: bool = False) -> None:
        self._directory = directory = run.duplicate_index_directory
        self._progress_file = run.search_directory / PROGRESS_FILE_NAME
        self._sizes = _list_sizes(directory) | _list_sizes(run.search_directory)
        self._finished_sizes = _read_model(
            self._progress_file, _Progress, _Progress(file_sizes={})
        ).file_sizes
        self.parts = _list_parts(run)
        row_count, part_keys = _count_rows(self.parts), [part.key for part in self.parts]
        state = None if rebuild else self._read_reusable_state()
        self.is_rebuild = state is None
        if state is None:
            directory.remove_files([STATE_FILE_NAME])  # first, as the files may keep their names
            directory.remove_files(set(directory.list_names()) - self._finished_sizes.keys())
            state = _IndexState(
                quantizer_name=compute_digest(part_keys),
                partition_count=min(math.ceil(row_count / PARTITION_ROWS), MAX_PARTITION_COUNT)
                or 1,
                trained_row_count=row_count,
            )
        indexed_keys = {key for segment in state.segments for key in segment.part_keys}
        batches = pack_items(
            (part for part in self.parts if part.key not in indexed_keys),
            lambda part: max(part.row_count, SEGMENT_ROWS // MAX_SEGMENT_PARTS),
            SEGMENT_ROWS,
        )
        self.new_parts = dict(enumerate(batches, len(state.segments)))
        segments = [*state.segments]
        for index, parts in self.new_parts.items():
            keys = [part.key for part in parts]
            name = compute_digest(state.quantizer_name, index, keys)
            segments.append(_Segment(name=name, part_keys=keys, row_count=_count_rows(parts)))
        self._state = state.model_copy(update={"segments": tuple(segments)})
        self.previous_edge_files = [
            RecordFile(directory / name, EDGE_DTYPE, partition_count)
            for name, partition_count in state.edge_files.items()
        ]
        self.layout = IndexLayout(
            directory=directory,
            scratch_directory=run.search_directory,
            quantizer_name=state.quantizer_name,
            update_name=compute_digest(state.update_name, part_keys),
            segment_names=tuple(segment.name for segment in segments),
            partition_count=state.partition_count,
            group_task_count=math.ceil(row_count / GROUP_TASK_ROWS) or 1,
        )

    @property
    def new_row_count(self) -> int:
        """The number of rows to search for."""
        return sum(map(_count_rows, self.new_parts.values()))

    def is_finished(self, files: Iterable[Location]) -> bool:
        """Return whether `record_files` has recorded all of `files`, and they are intact."""
        sizes = {file: self._finished_sizes.get(file.name) for file in files}
        if None in sizes.values():
            return False
        damaged_files = [file for file, size in sizes.items() if size != self._sizes.get(file.name)]
        log_damaged_files(damaged_files)
        return not damaged_files

    def retain_files(self, files: Collection[Location]) -> None:
        """Forget every recorded file but `files`, as the inputs of the others will be rewritten."""
        names = {file.name for file in files}
        if self._finished_sizes.keys() - names:
            sizes = self._finished_sizes
            self._finished_sizes = {name: sizes[name] for name in sizes.keys() & names}
            self.record_files({})

    def record_files(self, sizes: Mapping[str, int]) -> None:
        """Save the size of each file that a task has written, by its name."""
        self._finished_sizes = self._finished_sizes | dict(sizes)
        self._sizes |= sizes
        self._progress_file.write_model(_Progress(file_sizes=self._finished_sizes))

    def is_imbalanced(self) -> bool:
        """Return whether new rows, unlike those of the quantizer, have overfilled a partition."""
        layout = self.layout
        planned_size = max(self._state.trained_row_count / layout.partition_count, PARTITION_ROWS)
        max_size = MAX_PARTITION_IMBALANCE * planned_size
        if self.is_rebuild or _count_rows(self.parts) <= max_size:
            return False
        offsets = map_in_threads(
            lambda index: layout.get_images_file(index).read_offsets(range(layout.partition_count)),
            range(len(layout.segment_names)),
        )
        return bool(np.diff(np.sum(offsets, 0)).max() > max_size)

    def commit(self) -> None:
        """Make the updated index the one that later scans build on, and delete stale files."""
        layout = self.layout
        comparisons = map(layout.get_comparisons_file, range(layout.group_task_count))
        edge_files = {
            file.location.name: file.partition_count for file in (layout.edges_file, *comparisons)
        }
        names = [layout.quantizer_file.name, *edge_files]
        for index in range(len(layout.segment_names)):
            names += (file.name for file in layout.list_segment_files(index))
        changes = {
            "update_name": layout.update_name,
            "update_count": self._state.update_count + 1,
            "edge_files": edge_files,
            "file_sizes": {name: self._sizes[name] for name in names},
        }
        (self._directory / STATE_FILE_NAME).write_model(self._state.model_copy(update=changes))
        self._directory.remove_files(set(self._directory.list_names()) - {STATE_FILE_NAME, *names})

    def _read_reusable_state(self) -> _IndexState | None:
        if STATE_FILE_NAME not in self._sizes:
            return None
        state = _read_model(self._directory / STATE_FILE_NAME, _IndexState, None)
        expected_sizes = state.file_sizes if state else {STATE_FILE_NAME: -1}
        damaged_names = [
            name for name, size in expected_sizes.items() if size != self._sizes.get(name)
        ]
        log_damaged_files([self._directory / name for name in damaged_names])
        if damaged_names or not state:
            return None
        indexed_keys = {key for segment in state.segments for key in segment.part_keys}
        indexed_count = sum(segment.row_count for segment in state.segments)
        retained_count = _count_rows(part for part in self.parts if part.key in indexed_keys)
        if _count_rows(self.parts) > MAX_GROWTH_FACTOR * state.trained_row_count:
            cause = "the data has more than doubled"
        elif indexed_count - retained_count > MAX_REMOVED_FRACTION * indexed_count:
            cause = f"over {MAX_REMOVED_FRACTION:.0%} of its rows were removed or scored again"
        elif state.update_count > MAX_UPDATE_COUNT:
            cause = f"it has been updated {MAX_UPDATE_COUNT} times"
        else:
            return state
        logger.info("Rebuilding the duplicate index, because %s.", cause)
        return None


def _list_parts(run: Run) -> list[IndexedPart]:
    assert run.signatures_directory
    indexed_parts = []
    for part in filter(None, map(Part.parse, list_part_names(run.read_manifest()))):
        identity = part.name
        if part.has_read_error:  # a later scan may rewrite it with more rows readable
            identity += str((run.signatures_directory / part.name).get_version().size)
        key = compute_hash64(identity.encode())
        indexed_parts.append(IndexedPart(part.name, key, part.row_count))
    return indexed_parts


def _count_rows(parts: Iterable[IndexedPart]) -> int:
    return sum(part.row_count for part in parts)


def _list_sizes(directory: Location) -> dict[str, int]:
    return {name: version.size for name, version in directory.list_files(recursive=False).items()}


def _read_model[Model: StoredModel, Default](
    file: Location, model_type: type[Model], default: Default
) -> Model | Default:
    with suppress(ValidationError):
        return model_type.model_validate_json(read_bytes_if_present(file))
    return default
