"""The tasks that update the duplicate index. They import faiss only on a worker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from scanner.checks.duplicates.layout import IndexedPart, IndexLayout
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.storage.location import Location
from scanner.storage.records import RecordFile

if TYPE_CHECKING:
    from scanner.checks.duplicates.neighbors import NeighborSearcher


class IndexTask(ABC):
    """One step of progress."""

    def __len__(self) -> int:
        return 1

    @abstractmethod
    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        """Return the files that `run` writes."""

    @abstractmethod
    def run(self, stage: "IndexStage", context: WorkerContext) -> None:
        """Write the task's files."""


@dataclass(frozen=True, kw_only=True)
class IndexStage:
    """Runs an `IndexTask`, and returns the size of each of its files by name."""

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    layout: IndexLayout
    scores_directory: Location
    signatures_directory: Location

    def run_task(self, task: IndexTask, context: WorkerContext) -> dict[str, int]:
        with threadpool_limits(1, "blas"):  # a task's own threads already use every core
            task.run(self, context)
        sizes = {}
        for file in task.list_output_files(self.layout):
            with file.translate_errors("read"):
                sizes[file.name] = file.get_version().size
        return sizes


@dataclass(frozen=True)
class TrainingTask(IndexTask):
    """Trains the quantizer on a sample of `parts`."""

    parts: tuple[IndexedPart, ...]

    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        return [layout.quantizer_file]

    def run(self, stage: IndexStage, context: WorkerContext) -> None:
        from scanner.checks.duplicates.segments import train_quantizer

        searcher = _create_searcher(context)
        train_quantizer(searcher, stage.layout, stage.signatures_directory, self.parts)


@dataclass(frozen=True)
class SegmentTask(IndexTask):
    """Writes the rows of `parts` as one segment."""

    segment: int
    parts: tuple[IndexedPart, ...]

    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        queries_file = layout.get_queries_file(self.segment)
        return [*layout.list_segment_files(self.segment), queries_file.location]

    def run(self, stage: IndexStage, context: WorkerContext) -> None:
        from scanner.checks.duplicates.segments import write_segment

        directories = stage.scores_directory, stage.signatures_directory
        searcher = _create_searcher(context)
        write_segment(searcher, stage.layout, self.segment, directories, self.parts)


@dataclass(frozen=True)
class SearchTask(IndexTask):
    """Searches one partition for the images of `new_segments`."""

    partition: int
    new_segments: range

    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        return [layout.get_matches_file(self.partition).location]

    def run(self, stage: IndexStage, context: WorkerContext) -> None:
        from scanner.checks.duplicates.search import search_partition

        search_partition(_create_searcher(context), stage.layout, self.partition, self.new_segments)


@dataclass(frozen=True)
class ComponentsTask(IndexTask):
    """Merges `edge_files`, and finds their connected components."""

    edge_files: tuple[RecordFile, ...]

    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        return [layout.edges_file.location, layout.components_file]

    def run(self, stage: IndexStage, context: WorkerContext) -> None:
        from scanner.checks.duplicates.components import write_components

        write_components(stage.layout, self.edge_files)


@dataclass(frozen=True)
class GroupingTask(IndexTask):
    """Divides some of the components into groups."""

    index: int

    def list_output_files(self, layout: IndexLayout) -> list[Location]:
        return [
            layout.get_groups_file(self.index),
            layout.get_comparisons_file(self.index).location,
        ]

    def run(self, stage: IndexStage, context: WorkerContext) -> None:
        from scanner.checks.duplicates.grouping import write_groups

        write_groups(stage.layout, self.index, context.thread_count)


def _create_searcher(context: WorkerContext) -> "NeighborSearcher":
    from scanner.checks.duplicates.neighbors import NeighborSearcher

    return NeighborSearcher(use_gpu=context.use_gpu, thread_count=context.thread_count)
