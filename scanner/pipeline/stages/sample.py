"""Selects a bounded sample of rows, evenly across all shards, and stores their features."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import RootModel

from scanner.data.shard import Dataset
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.models.weights import ModelSpec
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.base import VECTOR_FILE_OPTIONS, RowStage, find_read_error
from scanner.runs.inventory import FileInventory
from scanner.runs.parts import PartTracker, RowRange, WrittenPart, compute_part_key, write_part_file
from scanner.schema import CUSTOM_SCORERS_COLUMN
from scanner.scorers.columns import SCORED_FEATURES
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_digest

if TYPE_CHECKING:
    from scanner.checks.features import RawFeatures
    from scanner.pipeline.worker.model_worker import ModelWorker

# Seeking to a row reads its row group up to it, so a large sample takes blocks of adjacent rows.
MAX_SAMPLE_BLOCKS = 3_000


class RoundingErrors(RootModel[list[list[float]]], frozen=True):
    """The errors of a worker's bfloat16 or INT8 image embeddings, one vector per probe image."""


@dataclass(frozen=True, kw_only=True)
class SampleStage(RowStage):
    """Stores the rows' raw features, on which a reference is fitted.

    Attributes:
        sample_directory: Receives the parts.
        input_spec: The denoiser input to store for each image, if any.
        rounding_errors_file: Where a worker that uses bfloat16 or INT8 stores its
            `RoundingErrors`. Only the fit, once it has a whitening, can evaluate them.
            None disables both precisions.
        runs_custom_scorers: Whether to store the custom scorers' columns, for the scan to reuse.
    """

    sample_directory: Location
    input_spec: DenoiserInputSpec | None
    rounding_errors_file: Location | None
    runs_custom_scorers: bool = False

    def prepare_worker(self, worker: "ModelWorker") -> DenoiserInputSpec | None:
        """Disable reduced precision, or store its errors."""
        file = self.rounding_errors_file
        if file is None:
            worker.embedder.disable_reduced_precision()
        elif (errors := worker.embedder.rounding_errors) is not None and not file.exists():
            file.write_model(RoundingErrors(errors.tolist()))
        return self.input_spec

    def process_batch(self, worker: "ModelWorker", features: "RawFeatures") -> pa.Table:
        """Return the `SCORED_FEATURES` columns, and any custom scorers' with their digest."""
        custom_names = worker.custom_column_names if self.runs_custom_scorers else []
        table = features.to_table().select([*SCORED_FEATURES.names, *custom_names])
        if not custom_names:
            return table
        digests = pa.repeat(worker.custom_scorers_digest, len(table))
        return table.append_column(CUSTOM_SCORERS_COLUMN, digests)

    def write_part(
        self, worker: "ModelWorker", row_range: RowRange, table: pa.Table
    ) -> WrittenPart:
        """Write the part to `sample_directory`."""
        read_error = find_read_error(table)
        part = row_range.to_part(has_read_error=read_error is not None)
        size = write_part_file(self.sample_directory, part, table, **VECTOR_FILE_OPTIONS)
        return WrittenPart(part, read_error, {self.sample_directory: size})


def select_sample_rows(total_row_count: int, sample_size: int) -> NDArray[np.int64]:
    """Split the rows into equal strata, and take a block at a seeded random offset in each.

    Args:
        total_row_count: The number of rows to select from.
        sample_size: The number of rows to select. If there are fewer, all are selected.

    Returns:
        Distinct row indices, ascending.
    """
    if total_row_count <= sample_size:
        return np.arange(total_row_count)
    block_count = min(sample_size, MAX_SAMPLE_BLOCKS)
    boundaries = np.arange(block_count + 1)
    block_lengths = np.diff(boundaries * sample_size // block_count)
    skipped_counts = boundaries * (total_row_count - sample_size) // block_count
    generator = np.random.default_rng(0)
    offsets = generator.integers(skipped_counts[:-1], skipped_counts[1:], endpoint=True)
    return np.arange(sample_size) + offsets.repeat(block_lengths)


class Sample:
    """Selected rows of a dataset, whose features are stored as parts and so resume like a scan.

    Args:
        dataset: The source of the rows.
        row_indices: Ascending indices into the concatenated rows of all shards.
        model: The model that computes the features.
        directory: Holds the parts. Several samples may share it.
        is_corrupted: Whether the rows get synthetic defects, as training examples for the checks.
        input_spec: The denoiser input to store for each image, if any.
        inventory: See `PartTracker`.

    Attributes:
        key: A digest of everything that the features depend on.
        part_tracker: The finished parts and the pending rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        row_indices: NDArray[np.int64],
        model: ModelSpec,
        directory: Location,
        *,
        is_corrupted: bool = False,
        input_spec: DenoiserInputSpec | None = None,
        inventory: FileInventory | None = None,
    ) -> None:
        self._directory, self._input_spec, self._inventory = directory, input_spec, inventory
        self._is_corrupted = is_corrupted
        self._row_ranges: list[RowRange] = []
        shard_offset = 0
        for shard in dataset.shards:
            start, stop = row_indices.searchsorted([shard_offset, shard_offset + shard.row_count])
            if rows := (row_indices[start:stop] - shard_offset).tolist():
                key = compute_part_key(
                    shard, model.identity, model.precision, rows, is_corrupted, input_spec
                )
                self._row_ranges.append(
                    RowRange(shard=shard, key=key, rows=rows, is_corrupted=is_corrupted)
                )
            shard_offset += shard.row_count
        self.key = compute_digest([row_range.key for row_range in self._row_ranges])
        self.reload_parts()

    def reload_parts(self) -> None:
        """Rebuild `part_tracker` from the files in the directory."""
        self.part_tracker = PartTracker(self._row_ranges, [self._directory], self._inventory)

    def compute_features(
        self, context: PipelineContext, label: str, rounding_errors_file: Location | None
    ) -> pa.Table:
        """Have the workers embed the pending rows, and read the features of all rows.

        Args:
            context: A context whose workers have been started.
            label: The title of the progress bar.
            rounding_errors_file: See `SampleStage`.

        Returns:
            `SCORED_FEATURES` in row order, without the denoiser inputs. Those may take gigabytes,
            and only the worker that trains the denoiser needs them.
        """
        if self.part_tracker.pending_ranges:
            stage = SampleStage(
                sample_directory=self._directory,
                input_spec=self._input_spec,
                rounding_errors_file=rounding_errors_file,
                runs_custom_scorers=not self._is_corrupted,
            )
            context.run_row_stage(stage, self.part_tracker, label)
        columns = [name for name in SCORED_FEATURES.names if name != "picture"]
        tables = map_in_threads(
            lambda name: (self._directory / name).read_table(columns),
            self.part_tracker.list_file_names(),
        )
        return pa.concat_tables(tables)
