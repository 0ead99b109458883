"""Plans and writes the evenly sized tars or directories of an export for a trainer."""

import io
import json
import re
import tarfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from scanner.errors import RefusedError
from scanner.pipeline.export.metadata import ExportFormat, ExportRequest
from scanner.pipeline.export.samples import UNUSABLE_IMAGE_EXTENSION, Sample
from scanner.pipeline.export.tasks import ExportPaths, ExportTask, ExportTaskBatch, SampleFile
from scanner.utils.concurrency import MAX_PARALLEL_REQUESTS, map_in_threads, map_with_prefetch

LISTING_NAMES = {"webdataset": "sizes.json", "imagefolder": "metadata.jsonl"}
TARGET_TAR_BYTES = 256 << 20
MAX_TAR_BYTES = 2 << 30  # a tar is built in memory
MAX_DEFAULT_FILE_ROWS = 10_000
MAX_IMAGE_FOLDER_ROWS = 1_000_000  # its metadata.jsonl is assembled in memory

# Hugging Face takes these fields for further images.
_RESERVED_FIELD_PATTERN = re.compile(r"(.*_)?file_names?|image|text|source")


def pack_tasks(tasks: Sequence[ExportTask], request: ExportRequest) -> list[ExportTaskBatch]:
    """Divide the selected rows among files whose row counts differ by at most one.

    A batch ends at the first file boundary in each task. So a task, whose rows may be readable only
    from its start, is split between at most two batches.

    Raises:
        RefusedError: A file or the export would exceed its limit.
    """
    starts = [0, *accumulate(task.row_count for task in tasks)]
    if not (row_count := starts[-1]):
        return []
    file_count = -(-row_count // _select_rows_per_file(tasks, row_count, request))
    boundaries = [index * row_count // file_count for index in range(file_count + 1)]
    width, suffix = (
        max(len(str(file_count - 1)), 5),
        ".tar" if request.format == "webdataset" else "",
    )
    files = [
        SampleFile(f"{index:0{width}}{suffix}", range(*bounds))
        for index, bounds in enumerate(pairwise(boundaries))
    ]
    batches, task_count = [], 0
    for first_file, stop_file in pairwise(
        sorted({bisect_left(boundaries, start) for start in starts})
    ):
        start, stop = boundaries[first_file], boundaries[stop_file]
        batch_tasks = []
        for index in range(bisect_left(starts, start + 1) - 1, bisect_left(starts, stop)):
            task, offset = tasks[index], starts[index]
            rows = task.selection_rows[max(start - offset, 0) : stop - offset]
            batch_tasks.append(ExportTask(task_count, task.layout, task.selection_index, rows))
            task_count += 1
        batches.append(ExportTaskBatch(tuple(batch_tasks), tuple(files[first_file:stop_file])))
    return batches


def write_sample_files(
    paths: ExportPaths, files: Sequence[SampleFile], samples: Iterable[Sample]
) -> dict[str, int]:
    """Write each of the ascending `samples` to its file, and return the sizes by name."""
    stops, sizes = [file.rows.stop for file in files], {}
    for index, group in groupby(samples, lambda sample: bisect_left(stops, sample.position + 1)):
        write = _write_tar if files[index].name.endswith(".tar") else _write_directory
        sizes[files[index].name] = write(paths, files[index].name, group)
    return sizes


def write_listing(
    paths: ExportPaths, export_format: ExportFormat, batches: Sequence[ExportTaskBatch]
) -> dict[str, int]:
    """Write the file in which a loader finds a complete export's rows, and return its size."""
    files = [file for batch in batches for file in batch.sample_files]
    if export_format == "webdataset":
        content = json.dumps({file.name: len(file.rows) for file in files}, indent=2).encode()
    else:
        lines_files = (paths.get_metadata_lines_file(file.name) for file in files)
        content = b"".join(map_in_threads(lambda file: file.read_bytes(), lines_files))
    (paths.output_directory / LISTING_NAMES[export_format]).write_bytes(content)
    return {LISTING_NAMES[export_format]: len(content)}


def _select_rows_per_file(
    tasks: Sequence[ExportTask], row_count: int, request: ExportRequest
) -> int:
    if request.format == "imagefolder":
        if row_count > MAX_IMAGE_FOLDER_ROWS:
            raise RefusedError(
                f"--format imagefolder is limited to {MAX_IMAGE_FOLDER_ROWS:,} rows, and --where "
                f"selects {row_count:,}. Use --format webdataset."
            )
        return MAX_DEFAULT_FILE_ROWS
    max_rows = max(MAX_TAR_BYTES // max(task.layout.bytes_per_row for task in tasks), 1)
    if request.tar_rows and min(request.tar_rows, row_count) > max_rows:
        raise RefusedError(
            f"--tar-rows {request.tar_rows} would give tars of over {MAX_TAR_BYTES >> 30} GiB. "
            f"Pass at most {max_rows}."
        )
    total_bytes = sum(task.layout.bytes_per_row * task.row_count for task in tasks)
    target_rows = max(TARGET_TAR_BYTES * row_count // total_bytes, 1)
    return request.tar_rows or min(target_rows, max_rows, MAX_DEFAULT_FILE_ROWS)


def _list_files(sample: Sample) -> Iterator[tuple[str, bytes]]:
    if sample.image:
        yield f"{sample.key}.{sample.image[0]}", sample.image[1]
    if sample.caption is not None:
        yield f"{sample.key}.txt", sample.caption.encode()
    yield from ((f"{sample.key}.{suffix}", content) for suffix, content in sample.files.items())


def _write_tar(paths: ExportPaths, name: str, samples: Iterable[Sample]) -> int:
    with tarfile.open(
        fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as tar:
        for sample in samples:
            # A source field keeps its value, so a label that is a number stays one.
            fields = {
                f"shardscan_{key}" if key in sample.source_fields else key: value
                for key, value in sample.fields.items()
                if key not in sample.source_fields or str(sample.source_fields[key]) != str(value)
            }
            record = json.dumps(fields | sample.source_fields).encode()
            members = [*_list_files(sample), (f"{sample.key}.json", record)]
            if (label := sample.fields.get("label") or "").isascii() and label.isdecimal():
                members.append((f"{sample.key}.cls", label.encode()))
            for member_name, content in members:
                header = tarfile.TarInfo(member_name)
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    (paths.output_directory / name).write_bytes(content := buffer.getvalue())
    return len(content)


def _write_directory(paths: ExportPaths, name: str, samples: Iterable[Sample]) -> int:
    def write_sample(sample: Sample) -> tuple[int, str]:
        files = dict(_list_files(sample))
        for file_name, content in files.items():
            (paths.output_directory / name / file_name).write_bytes(content)
        record = {"file_name": f"{name}/{next(iter(files), '')}"}
        record |= {} if sample.caption is None else {"text": sample.caption}
        for key, value in sample.fields.items():
            record[f"shardscan_{key}_" if _RESERVED_FIELD_PATTERN.fullmatch(key) else key] = value
        record["source"] = json.dumps(sample.source_fields)  # as text, since its types may vary
        has_image = sample.image and sample.image[0] != UNUSABLE_IMAGE_EXTENSION
        return sum(map(len, files.values())), f"{json.dumps(record)}\n" if has_image else ""

    sizes, lines = zip(
        *map_with_prefetch(write_sample, samples, MAX_PARALLEL_REQUESTS), strict=True
    )
    paths.get_metadata_lines_file(name).write_bytes("".join(lines).encode())
    return int(sum(sizes))
