"""`shardscan scan --dry-run`: shows how a scan would read its input, without a model."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from scanner.data.columns import ROLES, ColumnOptions
from scanner.data.decoding.decoder import decode_image
from scanner.data.discovery import discover_shards
from scanner.data.file_types import FileType, get_stem
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing, parse_roots
from scanner.data.reader import ShardReader
from scanner.data.shard import Shard
from scanner.runs.run import Run
from scanner.schema import Status
from scanner.storage.location import Location, PathLike

SAMPLE_ROW_COUNT = 3
# A tar's rows are known only after reading it, so only this many are indexed.
MAX_INDEXED_TARS = 32
MAX_INDEXED_BYTES = 1 << 30


@dataclass(frozen=True)
class PreviewLayout:
    """The shards that have the same format and columns.

    Attributes:
        name: The format.
        columns: The column of each role that has one.
        shards: The number of inspected shards.
    """

    name: str
    columns: dict[str, str]
    shards: int


@dataclass(frozen=True)
class PreviewRow:
    """A row as a scan would read it. `image` is its dimensions and size, or its status."""

    shard: str
    row: int
    id: str
    image: str | None
    caption: str | None
    label: str | None


@dataclass(frozen=True, kw_only=True)
class PreviewSummary:
    """The result of `preview`.

    Attributes:
        rows: The number of rows.
        is_estimate: Whether `rows` is extrapolated from some of the tars, by their sizes.
        shards: The number of readable shards.
        layouts: The formats and columns, the most common first.
        samples: Up to three rows.
        excluded_files: The names of the files that are not data.
        warnings: Why files that could have been data were excluded.
        unreadable_shards: The error message of each shard that cannot be read completely.
        refusal: Why a scan would refuse this input, or None.
    """

    rows: int
    is_estimate: bool
    shards: int
    layouts: list[PreviewLayout]
    samples: list[PreviewRow]
    excluded_files: list[str]
    warnings: list[str]
    unreadable_shards: dict[str, str]
    refusal: str | None


def preview(
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    keep: str | Sequence[str] | None = None,
    image_root: PathLike | None = None,
    metadata_sql: str | None = None,
) -> PreviewSummary:
    """Show how `scan` would read `data`. The arguments are those of `scan`, and nothing is written.

    If `out` is an existing run, its stored options are the defaults.

    Raises:
        RefusedError: The options or the input are invalid, or a column is ambiguous.
        StorageError: A root of `data` is inaccessible.
    """
    options = ColumnOptions.from_arguments(
        image=image_column,
        caption=caption_column,
        id=id_column,
        label=label_column,
        keep=keep,
        image_root=image_root,
        metadata_sql=metadata_sql,
    )
    with tempfile.TemporaryDirectory(prefix="shardscan-") as scratch_path:
        output_directory = Location.parse(scratch_path if out is None else out)
        if run := Run.find(output_directory):
            options = options.with_defaults(run.state.config.column_options)
        listing = FileListing(parse_roots(data), output_directory=output_directory)
        tar_sizes = _remove_surplus_tars(listing)
        index_cache = IndexCache(Location(scratch_path), fallback_directory=output_directory)
        dataset = discover_shards(listing, options, index_cache)
        shards = [shard for shard in dataset.shards if shard.row_count]
        samples = _read_samples(shards)

    row_count, refusal, warnings = dataset.row_count, dataset.describe_refusal(), dataset.warnings
    tars = [shard for shard in shards if shard.archive and shard.layout.startswith("tar")]
    # A table of all tars already has a row, which has no image here, for each omitted sample.
    has_shared_table = any(shard.record_sources and not shard.archive for shard in shards)
    if tar_sizes and has_shared_table:
        refusal, warnings = None, [*warnings, "Only some tars were read, so paths are not checked."]
    elif tar_sizes and tars:
        indexed_bytes = sum(shard.archive.size for shard in tars if shard.archive)
        row_count += sum(tar_sizes) * sum(shard.row_count for shard in tars) // indexed_bytes
    layout_counts = Counter((shard.layout, shard.columns[: len(ROLES)]) for shard in shards)
    return PreviewSummary(
        rows=row_count,
        is_estimate=bool(tar_sizes),
        shards=len(dataset.shards) + len(tar_sizes),
        layouts=[
            PreviewLayout(
                name,
                {role: str(column) for role, column in zip(ROLES, columns, strict=True) if column},
                count,
            )
            for (name, columns), count in layout_counts.most_common()
        ],
        samples=samples,
        excluded_files=dataset.excluded_files,
        warnings=warnings,
        unreadable_shards=dataset.read_errors,
        refusal=refusal,
    )


def _remove_surplus_tars(listing: FileListing) -> list[int]:
    """Remove all but some evenly spaced tars, with their sidecar tables, and return their sizes."""
    archive_sizes = listing.get_sizes(FileType.ARCHIVE)
    sizes = {url: size for url, size in archive_sizes.items() if not url.lower().endswith(".zip")}
    step = max(len(sizes) // MAX_INDEXED_TARS, sum(sizes.values()) // MAX_INDEXED_BYTES) + 1
    removed_urls = sizes.keys() - [*sizes][::step]
    stems = {*map(get_stem, removed_urls)}
    table_urls = listing.select_urls(FileType.PARQUET, FileType.TABULAR, FileType.JSON)
    listing.remove_files([*removed_urls, *(url for url in table_urls if get_stem(url) in stems)])
    return [sizes[url] for url in removed_urls]


def _read_samples(shards: list[Shard]) -> list[PreviewRow]:
    """Read the first rows of evenly spaced shards, since a later row may cost a full pass."""
    selected = [
        shards[index * len(shards) // SAMPLE_ROW_COUNT]
        for index in range(SAMPLE_ROW_COUNT)
        if shards
    ]
    row_counts, samples = Counter(shard.name for shard in selected), []
    with closing(ShardReader()) as reader:
        for shard in {shard.name: shard for shard in selected}.values():
            rows = range(min(row_counts[shard.name], shard.row_count))
            samples += [
                PreviewRow(
                    row.shard,
                    row.row,
                    row.id,
                    _describe_image(row.image) if shard.expects_image else None,
                    row.caption,
                    row.label_name or row.label,
                )
                for row in reader.read_rows(shard, rows, include_images=True)
            ]
    return samples


def _describe_image(content: bytes | Status) -> str:
    if isinstance(content, Status):
        return content.value
    if isinstance(image := decode_image(content), Status):
        return image.value
    return f"{image.width} x {image.height}, {len(content):,} bytes"
