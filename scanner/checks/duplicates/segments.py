"""Trains the quantizer on a run's signatures, and writes them to segments of the index."""

import operator
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanner.checks.duplicates.format import (
    Descriptors,
    Vectors,
    compute_image_keys,
    to_unit_vectors,
    unpack_signatures,
    unpack_vectors,
)
from scanner.checks.duplicates.layout import (
    ADDRESS_SHIFT,
    IMAGE_DTYPE,
    QUERY_DTYPE,
    IndexedPart,
    IndexLayout,
)
from scanner.checks.duplicates.neighbors import NO_LIST, NeighborSearcher
from scanner.checks.duplicates.quantizer import Assignment, Quantizer, count_sample_rows
from scanner.schema import to_nullable_column
from scanner.storage.location import FileVersion, Location
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_hash64

# The sample is drawn from parts with this many times its rows, so that it spans many sources.
SAMPLE_SPREAD = 4
SCORE_COLUMNS = ["row", "id", "image_digest", "caption", "clip_score", "language"]
RANKING_COLUMNS = ["findings", "width", "height"]
ROWS_FILE_OPTIONS = {"use_dictionary": ["part_key", "language"], "row_group_size": 1 << 16}


def train_quantizer(
    searcher: NeighborSearcher,
    layout: IndexLayout,
    signatures_directory: Location,
    parts: Sequence[IndexedPart],
) -> None:
    """Write the layout's quantizer, from a sample of the vectors in `parts`."""
    row_count = sum(part.row_count for part in parts)
    sample_size = count_sample_rows(row_count)
    sampled_parts = parts[:: max(row_count // (SAMPLE_SPREAD * sample_size), 1)]
    fraction = sample_size / max(sum(part.row_count for part in sampled_parts), 1)

    def read_sample(part: IndexedPart) -> Vectors:
        vectors = unpack_vectors((signatures_directory / part.name).read_table(["vector"])[0])
        return vectors[np.random.default_rng(abs(part.key)).random(len(vectors)) < fraction]

    sample = np.concatenate(map_in_threads(read_sample, sampled_parts))
    quantizer = Quantizer.train(searcher, sample, row_count, layout.partition_count)
    layout.quantizer_file.write_bytes(quantizer.to_bytes())


def write_segment(
    searcher: NeighborSearcher,
    layout: IndexLayout,
    segment: int,
    directories: tuple[Location, Location],
    parts: Sequence[IndexedPart],
) -> None:
    """Write the rows, the images, the descriptors and the queries of one segment.

    Args:
        searcher: Assigns the cells.
        layout: The index, whose quantizer must exist.
        segment: The segment's index.
        directories: The run's scores and its signatures.
        parts: The segment's parts.
    """
    row_tables, key_chunks, vector_chunks, descriptor_chunks = zip(
        *map_in_threads(lambda part: _read_part(*directories, part), parts), strict=True
    )
    keys, row_indices = np.unique(np.concatenate(key_chunks), return_index=True)
    vectors = np.concatenate(vector_chunks)[row_indices]
    quantizer = _load_quantizer(layout.quantizer_file, layout.quantizer_file.get_version())
    assignment = quantizer.assign(searcher, to_unit_vectors(vectors))

    order = assignment.cells_NR[:, 0].argsort(stable=True)
    assignment = Assignment._make(field[order] for field in assignment)
    images = np.empty(len(keys), IMAGE_DTYPE)
    images["key"], images["vector"] = keys[order], vectors[order]
    images["cell"] = assignment.cells_NR[:, 0]
    writes = [
        lambda: layout.get_descriptors_file(segment).write(
            np.concatenate(descriptor_chunks)[row_indices[order]]
        ),
        lambda: layout.get_queries_file(segment).write(
            *_build_queries(images, assignment, quantizer, segment)
        ),
        lambda: layout.get_images_file(segment).write(
            images, quantizer.cell_partitions_C[images["cell"]]
        ),
        lambda: layout.get_rows_file(segment).write_table(
            pa.concat_tables(row_tables), **ROWS_FILE_OPTIONS
        ),
    ]
    map_in_threads(operator.call, writes)


@lru_cache(1)
def _load_quantizer(file: Location, _version: FileVersion) -> Quantizer:
    return Quantizer.from_bytes(file.read_bytes())


def _read_part(
    scores_directory: Location, signatures_directory: Location, part: IndexedPart
) -> tuple[pa.Table, np.ndarray, Vectors, Descriptors]:
    """Return a table of all rows, and the keys and the signatures of those with an image."""
    signatures = (signatures_directory / part.name).read_table()
    vectors, descriptors = unpack_signatures(signatures)
    keys = compute_image_keys(descriptors)
    scores = (scores_directory / part.name).read_table([*SCORE_COLUMNS, *RANKING_COLUMNS])
    findings = scores["findings"].combine_chunks()
    p_values = np.ones(len(scores))
    np.minimum.at(
        p_values,
        pc.list_parent_indices(findings).to_numpy(),
        findings.flatten().field("p_value").to_numpy(),
    )
    captions = pc.utf8_trim_whitespace(pc.utf8_lower(scores["caption"])).cast(pa.large_binary())
    columns = {
        "part_key": np.full(len(scores), part.key),
        "image_key": to_nullable_column(keys, signatures["descriptor"].is_valid().to_numpy()),
        "caption_hash": pa.array(
            [compute_hash64(text) if text else None for text in captions.to_pylist()], pa.int64()
        ),
        "p_value": p_values.astype(np.float32),
        "pixel_count": pc.multiply(scores["width"].cast(pa.int64()), scores["height"]),
    }
    rows = pa.table(columns | {name: scores[name] for name in SCORE_COLUMNS})
    return rows, keys, vectors, descriptors


def _build_queries(
    images: np.ndarray, assignment: Assignment, quantizer: Quantizer, segment: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one query for each image and partition that it probes, and those partitions."""
    cells_NR = assignment.cells_NR
    partitions_NR = np.where(cells_NR == NO_LIST, NO_LIST, quantizer.cell_partitions_C[cells_NR])
    sorted_NR = np.sort(partitions_NR, 1)
    indices, columns = (np.diff(sorted_NR, axis=1, prepend=NO_LIST) > 0).nonzero()
    partitions = sorted_NR[indices, columns]
    order = partitions.argsort(stable=True)
    indices, partitions = indices[order], partitions[order]
    queries = np.empty(len(indices), QUERY_DTYPE)
    queries["key"], queries["vector"] = images["key"][indices], images["vector"][indices]
    queries["address"] = indices + (segment << ADDRESS_SHIFT)
    queries["min_cosine"] = assignment.min_cosines_N[indices]
    is_in_partition = partitions_NR[indices] == partitions[:, None]
    queries["cells"] = np.where(is_in_partition, cells_NR[indices], NO_LIST)
    return queries, partitions
