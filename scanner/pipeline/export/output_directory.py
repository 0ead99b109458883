"""The persistent state of an export: its identity, its completed tasks and its final metadata."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scanner.data.index import IndexCache
from scanner.errors import RefusedError
from scanner.pipeline.export.metadata import (
    EXPORT_METADATA,
    ExportMetadata,
    ExportPlan,
    ExportRequest,
    ExportTaskResult,
)
from scanner.pipeline.export.sample_files import LISTING_NAMES
from scanner.pipeline.export.tasks import PART_NAME_PATTERN, RESULT_FILE_PREFIX, ExportPaths
from scanner.runs.run import Run
from scanner.storage.lease import LEASES_DIRECTORY
from scanner.storage.location import FileVersion
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_digest

SUCCESS_FILE_NAME = "_SUCCESS"


class ExportContents(NamedTuple):
    """What a finished export holds.

    Attributes:
        file_sizes: The size in bytes of each output file, by name.
        row_count: Number of rows in those files.
        shard_errors: An error message for each shard with omitted rows.
    """

    file_sizes: dict[str, int]
    row_count: int
    shard_errors: dict[str, str]


class ExportDirectory:
    """The output directory of an export. Only the holder of its lease may use it.

    An unfinished export of an earlier scan with the same options is replaced, because it can no
    longer be finished. A run that was only moved counts as the same run.

    Args:
        paths: Locations of the export's files.
        run: The run to export.
        request: The selection options.

    Raises:
        RefusedError: The directory holds any other export, or its metadata is invalid.
    """

    def __init__(self, paths: ExportPaths, run: Run, request: ExportRequest) -> None:
        self._paths = paths
        self._output_directory = paths.output_directory
        progress = run.state.progress
        self._metadata = ExportMetadata(
            run_url=run.root_directory.url,
            scan_digest=compute_digest(
                progress.manifest_name,
                progress.deduplicated_manifest_name,
                progress.reconstruction_files,
                *run.state.curation.content_keys,
            ),
            **request.model_dump(),
        )
        self._previous_metadata = self._read_resumable_metadata()

    def find_complete_export(self) -> ExportContents | None:
        """Return the contents of a previous export that omitted no row and is still intact."""
        previous = self._previous_metadata
        if previous is None or not previous.file_sizes or previous.row_count is None:
            return None
        if previous.shard_errors or not _is_subset(previous.file_sizes, self._list_file_sizes()):
            return None
        return ExportContents(previous.file_sizes, previous.row_count, {})

    def read_plan(self) -> ExportPlan | None:
        """Return the plan of a previous attempt at this export, if there is one."""
        if self._previous_metadata is None or not self._paths.plan_file.exists():
            return None
        return self._paths.plan_file.read_model(ExportPlan)

    def delete_plan(self) -> None:
        """Delete the stored plan, if any."""
        self._paths.work_directory.remove_files([self._paths.plan_file.name])

    def begin_export(
        self, plan: ExportPlan, task_indices: Iterable[int], *, is_new_plan: bool
    ) -> dict[int, ExportTaskResult]:
        """Mark the export as unfinished, and delete the output of every incomplete task.

        Args:
            plan: The selected rows.
            task_indices: The tasks that write them.
            is_new_plan: Store `plan` and discard all previous results.

        Returns:
            By task index, the results of the tasks that wrote all their rows and whose files are
            intact.
        """
        work_directory = self._paths.work_directory
        self._output_directory.remove_files([SUCCESS_FILE_NAME])
        stored_names, file_sizes = set(work_directory.list_names()), self._list_file_sizes()
        task_indices = [
            index
            for index in (() if is_new_plan else task_indices)
            if self._paths.get_result_file(index).name in stored_names
        ]
        completed_results = {
            task_index: result
            for task_index, result in zip(
                task_indices, self.read_results(task_indices), strict=True
            )
            if not (result.read_error or result.source_change)
            and _is_subset(result.file_sizes, file_sizes)
        }
        if is_new_plan:  # in this order, a crash never leaves stale results under the new metadata
            work_directory.remove_files(
                name for name in stored_names if name.startswith(RESULT_FILE_PREFIX)
            )
            self._paths.plan_file.write_model(plan)
        EXPORT_METADATA.write(self._output_directory, self._metadata)
        self._delete_unreferenced_files(
            {name for result in completed_results.values() for name in result.file_sizes}
        )
        return completed_results

    def read_results(self, task_indices: Iterable[int]) -> list[ExportTaskResult]:
        """Return the stored result of each of these tasks, in order."""
        return map_in_threads(
            lambda file: file.read_model(ExportTaskResult),
            map(self._paths.get_result_file, task_indices),
        )

    def invalidate_tasks(self, task_indices: Iterable[int]) -> None:
        """Delete the results of these tasks, so that the next attempt runs them again."""
        self._paths.work_directory.remove_files(
            self._paths.get_result_file(task_index).name for task_index in task_indices
        )

    def finish_export(self, contents: ExportContents) -> None:
        """Write the final metadata and, unless rows were omitted, `_SUCCESS`.

        Args:
            contents: If it has `shard_errors`, the intermediate files are kept, so that the next
                attempt retries only the failed tasks.
        """
        self._delete_unreferenced_files(contents.file_sizes)
        metadata = self._metadata.model_copy(update={"is_finished": True, **contents._asdict()})
        EXPORT_METADATA.write(self._output_directory, metadata)
        if not contents.shard_errors:
            (self._output_directory / SUCCESS_FILE_NAME).write_bytes(b"")
            self.clear_work_directory()

    def clear_work_directory(self) -> None:
        """Delete every intermediate file except the lease."""
        work_directory = self._paths.work_directory
        self.delete_plan()  # first, because a plan is invalid without the other files
        IndexCache(work_directory).delete_all()
        work_directory.remove_files(set(work_directory.list_names()) - {LEASES_DIRECTORY})

    def _read_resumable_metadata(self) -> ExportMetadata | None:
        """Return the stored metadata, or None if there is no export to resume."""
        stored, current = EXPORT_METADATA.read(self._output_directory), self._metadata
        if stored is None:
            return None
        differing_options = [
            _format_option(name, getattr(stored, name))
            for name in ExportRequest.model_fields
            if getattr(stored, name) != getattr(current, name)
        ]
        if stored.scan_digest != current.scan_digest:
            if stored.run_url == current.run_url and not (differing_options or stored.is_finished):
                return None
            description = "of another run, or an earlier scan"
        elif differing_options:
            description = f"with {differing_options[-1]}"
        else:
            return stored
        raise RefusedError(
            f"--out {self._output_directory} holds an export {description}. "
            "Remove it, or specify a new directory."
        )

    def _list_file_sizes(self) -> dict[str, int]:
        """A directory of images counts as one file."""
        sizes = Counter[str]()
        for path, version in self._list_output_files().items():
            sizes[path.partition("/")[0]] += version.size
        return sizes

    def _list_output_files(self) -> dict[str, FileVersion]:
        return self._output_directory.list_files(recursive=self._metadata.format == "imagefolder")

    def _delete_unreferenced_files(self, referenced_names: Collection[str]) -> None:
        names = {path: path.partition("/")[0] for path in self._list_output_files()}
        stale_names = {*filter(_is_output_file, names.values())}.difference(referenced_names)
        self._output_directory.remove_files(path for path in names if names[path] in stale_names)
        for name in stale_names:
            (self._output_directory / name).remove_if_empty()


def _format_option(field_name: str, value: object) -> str:
    if isinstance(value, tuple):
        return f"--ignore-reason {','.join(value) or 'none'}"
    return f"--{field_name.replace('_', '-')} {value}"


def _is_subset(expected_sizes: dict[str, int], actual_sizes: dict[str, int]) -> bool:
    return expected_sizes.items() <= actual_sizes.items()


def _is_output_file(name: str) -> bool:
    is_temporary = name[0] == "." and name.endswith(".tmp")
    return is_temporary or name in LISTING_NAMES.values() or bool(PART_NAME_PATTERN.fullmatch(name))
