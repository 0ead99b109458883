"""`shardscan similar`: finds a query's nearest rows, or the images that two runs have in common."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from scanner.analysis.image_file import read_image_file
from scanner.analysis.row_lookup import RowRecord, find_rows, read_embedding
from scanner.analysis.similar.first_signatures import has_first_signatures
from scanner.analysis.similar.nearest import find_nearest_rows
from scanner.checks.reference.store import Reference
from scanner.errors import RefusedError
from scanner.runs.database import OutputFormat, QueryResult, open_database
from scanner.runs.loading import open_run, require_embeddings, resolve_thresholds
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.schema import Floats
from scanner.storage.location import PathLike
from scanner.utils.logging import log_to_stderr
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = 10
MAX_LIMIT = np.iinfo(np.int32).max
MAX_SUGGESTED_ROWS = 5

# Each query joins a view with the table `matches`, which holds the search results.
_NEIGHBORS_SQL = """
SELECT cosine, shard, "row", id, caption, flagged, reasons
FROM audit JOIN matches USING (shard, "row") ORDER BY cosine DESC, shard, "row" """
_OTHER_RUN_COLUMNS_SQL = """
SELECT matches.*, id AS other_id, caption AS other_caption, image_digest AS other_digest
FROM scores JOIN matches ON scores.shard = other_shard AND scores."row" = other_row"""
_DUPLICATE_PAIRS_SQL = """
SELECT shard, "row", scores.id, other_shard, other_row, other_id, cosine,
       image_digest = other_digest AS identical, scores.caption, other_caption, similarity
FROM scores JOIN matches USING (shard, "row")
ORDER BY shard, "row", similarity DESC, cosine DESC, other_shard, other_row"""


@dataclass(frozen=True, kw_only=True)
class _SimilarityQuery:
    """The validated keyword arguments of `similar`."""

    id: str | None = None
    shard: str | None = None
    row: int | None = None
    image: PathLike | None = None
    text: str | None = None
    against: PathLike | None = None
    captions: bool = False
    limit: int = DEFAULT_LIMIT
    duplicate_threshold: float | None = None

    def __post_init__(self) -> None:
        other_inputs = (self.image, self.text, self.against)
        input_count = self.is_row_query + sum(value is not None for value in other_inputs)
        if input_count != 1 or (self.shard is not None and not self.is_row_query):
            raise RefusedError(
                "Specify exactly one of --id, --shard with --row, --image, --text and --against."
            )
        if self.limit < 1:
            raise RefusedError(f"--limit must be at least 1, not {self.limit}.")
        if self.captions and self.against is not None:
            raise RefusedError("--against compares images, so it cannot be used with --captions.")

    @property
    def is_row_query(self) -> bool:
        return self.id is not None or self.row is not None


def similar(
    run: PathLike,
    *,
    id: str | None = None,
    shard: str | None = None,
    row: int | None = None,
    image: PathLike | None = None,
    text: str | None = None,
    against: PathLike | None = None,
    captions: bool = False,
    limit: int = DEFAULT_LIMIT,
    duplicate_threshold: float | None = None,
) -> pa.Table:
    """Find the rows that are most similar to a query, or each row's duplicates in another run.

    Specify exactly one query: `id`, `shard` with `row`, `image`, `text` or `against`.

    Args:
        run: The run directory, as a path or URL.
        id: The id of the query row.
        shard: The shard of the query row. Use it with `row`, or with an `id` that is not unique.
        row: The index of the query row in its shard.
        image: A query image file.
        text: A query text.
        against: Another run with the same reference, to search for duplicates of the rows of `run`.
        captions: Whether to search the caption embeddings instead of the image embeddings.
        limit: The maximum number of results; with `against`, for each row of `run`.
        duplicate_threshold: Overrides that of `run`, for `against` and for the column `reasons`.

    Returns:
        The nearest rows, by descending cosine similarity of the raw CLIP embeddings, excluding the
        query row. With `against`, one row for each pair of duplicates.

    Raises:
        ShardscanError: The query is invalid or does not identify exactly one usable row, or a run
            lacks the embeddings or signatures that the search needs.
    """
    query = _SimilarityQuery(
        id=id,
        shard=shard,
        row=row,
        image=image,
        text=text,
        against=against,
        captions=captions,
        limit=limit,
        duplicate_threshold=duplicate_threshold,
    )
    with _execute_search(run, query) as result:
        return result.to_arrow()


def print_similar(
    run: PathLike, output_format: OutputFormat, stream: TextIO, **query_options: Any
) -> None:
    """Write the result of `similar(run, **query_options)` to `stream` as text."""
    with _execute_search(run, _SimilarityQuery(**query_options)) as result:
        result.write(output_format, stream)


@contextmanager
def _execute_search(run_path: PathLike, query: _SimilarityQuery) -> Iterator[QueryResult]:
    with log_to_stderr():
        run, limit = open_run(run_path), min(query.limit, MAX_LIMIT)
        thresholds = resolve_thresholds(run, duplicate_threshold=query.duplicate_threshold)
        # The matrix products are many and small, so BLAS threads would mostly synchronize.
        with threadpool_limits(1, "blas"):
            if query.against is None:
                matches, sql = _find_neighbors(run, query, limit), _NEIGHBORS_SQL
            else:
                matches = _find_duplicates(run, open_run(query.against), limit, thresholds)
                sql = _DUPLICATE_PAIRS_SQL
        with _join_matches(run, matches, sql, thresholds) as result:
            yield result


@contextmanager
def _join_matches(
    run: Run, matches: pa.Table, sql: str, thresholds: Thresholds | None = None
) -> Iterator[QueryResult]:
    with open_database(run, thresholds, used_sql="") as database:
        database.register_table("matches", matches)
        result = database.run_query(sql)
        assert result
        yield result


def _find_neighbors(run: Run, query: _SimilarityQuery, limit: int) -> pa.Table:
    """Rank by raw cosine, because whitening gives noise the same weight as semantic content."""
    require_embeddings(run)
    if run.state.reference.fingerprint is None:
        raise RefusedError(f"{run.directory} has no rows yet. Run its scan again to finish it.")
    if not run.state.is_finished:
        logger.warning(
            "The scan of %s is unfinished, so some rows are not searched.", run.directory
        )
    modality = "caption" if query.captions else "image"
    whitening = Reference.load(run.reference_directory).whitenings.get(modality)
    if whitening is None:
        hint = "" if query.captions else " To search its captions, add --captions."
        raise RefusedError(
            f"{run.directory} has no {modality} embeddings, because its reference was fitted "
            f"without {modality}s.{hint}"
        )
    if not query.is_row_query:
        query_1D = whitening.whiten(_embed_query(run, query))
        return find_nearest_rows(run, modality, query_1D, limit, undo_whitening=whitening)

    record = _find_query_row(run, query)
    query_D = read_embedding(run, record.shard, record.row, modality)
    if query_D is None:
        raise RefusedError(
            f"Row {record.row} of {record.shard} has no usable {modality} to compare."
        )
    neighbors = find_nearest_rows(run, modality, query_D[None], limit + 1, undo_whitening=whitening)
    is_other_row = (pc.field("shard") != record.shard) | (pc.field("row") != record.row)
    return neighbors.filter(is_other_row)[:limit]


def _embed_query(run: Run, query: _SimilarityQuery) -> Floats:
    image = None if query.image is None else read_image_file(query.image)
    text = (query.text or "").encode(errors="replace").decode()
    if image is None and not text.strip():
        raise RefusedError("--text is empty.")
    from scanner.models.clip.query_embedding import QueryEmbedder  # Imports torch.

    embedder = QueryEmbedder(run.state.config.model)
    return embedder.embed_texts([text]) if image is None else embedder.embed_images([image])


def _find_query_row(run: Run, query: _SimilarityQuery) -> RowRecord:
    options = {"id": query.id, "shard": query.shard, "row": query.row}
    column_values = {column: value for column, value in options.items() if value is not None}
    records = find_rows(run, MAX_SUGGESTED_ROWS, **column_values)
    condition = " and ".join(f"the {column} {value}" for column, value in column_values.items())
    if not records:
        raise RefusedError(f"No row of {run.directory} has {condition}.")
    if len(records) > 1:
        suggestions = "".join(
            f"\n  --shard {record.shard} --row {record.row}" for record in records
        )
        raise RefusedError(f"Multiple rows have {condition}. Specify one, such as:{suggestions}")
    return records[0]


def _find_duplicates(run: Run, other_run: Run, limit: int, thresholds: Thresholds) -> pa.Table:
    from scanner.analysis.similar.cross_run import find_cross_run_duplicates  # Imports faiss.

    _validate_comparable(run, other_run)
    pairs = find_cross_run_duplicates(run, other_run, limit, thresholds.duplicate_threshold)
    matched_row_count = len(pairs.group_by(["shard", "row"]).aggregate([]))
    logger.info(
        "Found duplicates in %s for %s of %s.",
        other_run.directory,
        format_count(matched_row_count, "row"),
        run.directory,
    )
    with _join_matches(other_run, pairs, _OTHER_RUN_COLUMNS_SQL) as result:
        return result.to_arrow()


def _validate_comparable(run: Run, other_run: Run) -> None:
    if (
        run.root_directory == other_run.root_directory
        and run.state.progress.manifest_name == other_run.state.progress.manifest_name
    ):
        raise RefusedError(
            "--against is the same run. Duplicates within a run are in its `duplicates` view."
        )
    for checked_run, counterpart in ((run, other_run), (other_run, run)):
        if not checked_run.state.is_finished:
            raise RefusedError(
                f"The scan of {checked_run.directory} is unfinished. Run it again first."
            )
        if checked_run.signatures_directory is None:
            raise RefusedError(
                f"{checked_run.directory} was scanned with --no-duplicates, so it has no "
                "signatures to compare. Scan its data into a new --out with "
                f"--reference {counterpart.reference_directory}"
            )
        if has_first_signatures(checked_run) and not has_first_signatures(counterpart):
            raise RefusedError(
                f"{checked_run.directory} has the signatures of an earlier release. "
                "Run its scan again to upgrade it."
            )
    if run.state.reference.fingerprint != other_run.state.reference.fingerprint:
        small_run, large_run = sorted(
            (run, other_run), key=lambda candidate: candidate.state.row_count
        )
        raise RefusedError(
            "The two runs have different references, so their signatures cannot be compared. "
            f"Scan the data of {small_run.directory} into a new --out with "
            f"--reference {large_run.reference_directory}"
        )
