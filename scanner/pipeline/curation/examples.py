"""Reads the rows of `--examples`, and their embeddings."""

import logging
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Float32Array, normalize_in_place
from scanner.checks.reference.whitening import Whitening
from scanner.models.heads.classifier import MIN_EXAMPLES_PER_CLASS
from scanner.pipeline.curation.embeddings import EmbeddingReader
from scanner.pipeline.curation.marked_rows import MarkedRow, resolve_marks
from scanner.pipeline.curation.marks_file import MarkFormat, read_marks
from scanner.runs.curation.review_sql import CLEAR, DROP, KEEP
from scanner.runs.database import open_database
from scanner.runs.loading import require_embeddings
from scanner.runs.manifest import list_parts
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.utils.concurrency import DEFAULT_PREFETCH_COUNT, map_in_threads
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

MEMORY_LIMIT = "1GB"
LABELS: dict[str, bool | None] = {
    **dict.fromkeys(["yes", "y", "true", "1", "1.0", KEEP], True),
    **dict.fromkeys(["no", "n", "false", "0", "0.0", DROP], False),
    CLEAR: None,
}


def read_examples(
    run: Run, whitening: Whitening, name: str, file: Location
) -> tuple[Float32Array, NDArray[np.bool_]]:
    """Return the raw embedding, with unit length, and the label of each distinct marked image.

    An image counts once, because a copy in another fold would inflate the cross-validation.

    Raises:
        RefusedError: The file is invalid, or has too few images of one class.
    """
    mark_format = MarkFormat(
        option=f"--examples {name}={file}",
        column_names=[*dict.fromkeys([name, "decision", "label"])],
        values=LABELS,
        expected_values="yes or no",
    )
    marks = read_marks(file, mark_format)
    with open_database(run, memory_limit=MEMORY_LIMIT, used_sql="") as database:
        pairs = resolve_marks(database, marks, mark_format)
    labels_by_image: dict[int, set[bool]] = defaultdict(set)
    rows_by_image: dict[int, MarkedRow] = {}
    for mark, row in pairs:
        if mark.value is not None:
            labels_by_image[row.image_key].add(mark.value)
            rows_by_image.setdefault(row.image_key, row)
    rows = [row for key, row in sorted(rows_by_image.items()) if len(labels_by_image[key]) == 1]
    whitened_ND, is_present_N = _read_embeddings(run, whitening, rows)
    if skipped_count := len(rows_by_image) - int(is_present_N.sum()):
        logger.warning(
            f"Skipping {format_count(skipped_count, 'image')} of {mark_format.option}: unusable, "
            "or marked both yes and no."
        )
    labels_N = np.array([True in labels_by_image[row.image_key] for row in rows], bool)
    labels_N = labels_N[is_present_N]
    yes_count, no_count = int(labels_N.sum()), int((~labels_N).sum())
    if min(yes_count, no_count) < MIN_EXAMPLES_PER_CLASS:
        raise mark_format.build_error(
            f"marks {format_count(yes_count, 'distinct image')} yes and {no_count:,} no. A "
            f"classifier needs at least {MIN_EXAMPLES_PER_CLASS} of each."
        )
    rotated_ND = whitening.rotated_inverse.apply(whitened_ND[is_present_N])
    return normalize_in_place(rotated_ND @ whitening.principal_axes.T.astype(np.float32)), labels_N


def _read_embeddings(
    run: Run, whitening: Whitening, rows: list[MarkedRow]
) -> tuple[NDArray[np.float16], NDArray[np.bool_]]:
    """Return the whitened embedding of each row, and whether it has one."""
    reader = EmbeddingReader(require_embeddings(run), whitening.rotated_inverse)
    parts_by_shard, indices_by_part = defaultdict(list), defaultdict(list)
    for shard, part in list_parts(run.read_manifest()):
        parts_by_shard[shard].append(part)
    for index, row in enumerate(rows):
        part = next(part for part in parts_by_shard[row.shard] if part.start <= row.row < part.stop)
        indices_by_part[part].append(index)
    whitened_ND = np.zeros((len(rows), len(whitening.mean)), np.float16)
    is_present_N = np.zeros(len(rows), bool)

    def copy_embeddings(part: Part) -> None:
        part_embeddings, has_embedding = reader.read_part(part.name)
        embedding_indices = has_embedding.cumsum() - 1
        for index in indices_by_part[part]:
            if has_embedding[offset := rows[index].row - part.start]:
                whitened_ND[index] = part_embeddings[embedding_indices[offset]]
                is_present_N[index] = True

    map_in_threads(copy_embeddings, indices_by_part, DEFAULT_PREFETCH_COUNT)
    return whitened_ND, is_present_N
