"""Looks up individual rows of a run, by column value or by shard and row index."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scanner.analysis.thumbnails import ImageKey
from scanner.errors import RefusedError
from scanner.runs.damage import translate_damage_errors
from scanner.runs.database import open_database
from scanner.runs.manifest import find_row_part
from scanner.runs.run import Run
from scanner.schema import Floats, from_vector_column
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads

MAX_ROWS_PER_ID = 10_000


class RowRecord(NamedTuple):
    """The columns of `scores` that identify a row and its image."""

    shard: str
    row: int
    id: str
    image_digest: int | None
    status: str

    @property
    def image_key(self) -> ImageKey:
        """The key of the row's image."""
        return ImageKey(self.shard, self.row, self.image_digest)


def find_rows(run: Run, max_row_count: int, **column_values: object) -> list[RowRecord]:
    """Find the rows of `scores` that have all the specified column values.

    Args:
        run: The run to search.
        max_row_count: The maximum number of rows to return.
        **column_values: The value required in each column. Values are compared as strings.

    Returns:
        The first matching rows, ordered by shard and row index.
    """
    parameters = {
        column: str(value).encode(errors="replace").decode()
        for column, value in column_values.items()
    }
    condition = " AND ".join(f'"{column}"::VARCHAR = ${column}' for column in parameters)
    sql = (
        f'SELECT shard, "row", id, image_digest, status FROM scores WHERE {condition} '
        f'ORDER BY shard, "row" LIMIT {max_row_count}'
    )
    with open_database(run, used_sql="") as database:
        return [RowRecord(*values) for values in database.fetch_rows(sql, **parameters)]


def read_rows(run: Run, row_keys: pa.Table) -> list[RowRecord]:
    """Return the record for each `shard` and `row` of `row_keys`, in the same order."""
    manifest = run.read_manifest()

    def read_record(row_key: dict[str, Any]) -> RowRecord:
        table = _read_part_row(
            manifest, run.scores_directory, row_key["shard"], row_key["row"], [*RowRecord._fields]
        )
        return RowRecord(**table.to_pylist()[0])

    with translate_damage_errors(run):
        return map_in_threads(read_record, row_keys.to_pylist())


def read_embedding(run: Run, shard: str, row: int, modality: str) -> Floats | None:
    """Return a row's whitened embedding, or None if it has none. `run` must store embeddings."""
    assert run.embeddings_directory
    with translate_damage_errors(run):
        table = _read_part_row(
            run.read_manifest(), run.embeddings_directory, shard, row, [f"{modality}_embedding"]
        )
    embedding_1D, is_present_1 = from_vector_column(table.column(0))
    return embedding_1D[0].astype(np.float64) if is_present_1.all() else None


def find_image_by_id(run: Run, row_id: str) -> tuple[ImageKey, Floats] | None:
    """Find the image of the row whose id is `row_id`. `run` must store embeddings.

    Returns:
        The image's key and its whitened embedding, or None if no row has the id.

    Raises:
        RefusedError: Rows with different images have the id, or the row has no usable image.
    """
    records = find_rows(run, MAX_ROWS_PER_ID, id=row_id)
    if not records:
        return None
    if len({record.image_digest for record in records}) > 1:
        raise RefusedError(f"Different images have the id {row_id}. Pass an image file instead.")
    record = records[0]
    whitened_D = read_embedding(run, record.shard, record.row, "image")
    if whitened_D is None:
        raise RefusedError(f"The row {row_id} has no usable image: its status is {record.status}.")
    return record.image_key, whitened_D


def _read_part_row(
    manifest: pa.Table, directory: Location, shard: str, row: int, columns: list[str]
) -> pa.Table:
    """Read one row from the part file that contains it. A SQL query would open every part."""
    part = find_row_part(manifest, shard, row)
    return (directory / part.name).read_table(columns).slice(row - part.start, 1)
