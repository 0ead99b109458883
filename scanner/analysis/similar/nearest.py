"""Exact nearest-neighbor search over a run's stored embeddings, a few part files at a time.

Shape suffixes: Q queries, N rows, K neighbors, D embedding dimensions.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanner.checks.duplicates.format import Float32Array, normalize_in_place
from scanner.checks.duplicates.ranking import select_top_per_group
from scanner.checks.reference.whitening import Whitening
from scanner.runs.damage import translate_damage_errors
from scanner.runs.loading import require_embeddings
from scanner.runs.manifest import list_part_names
from scanner.runs.run import Run
from scanner.schema import SCORE_DECIMALS, from_vector_column
from scanner.utils.concurrency import map_with_prefetch

ROW_BATCH_SIZE = 2_048
NEIGHBORS_SCHEMA = pa.schema(
    [
        ("query_index", pa.int64()),
        ("shard", pa.string()),
        ("row", pa.int64()),
        ("cosine", pa.float64()),
    ]
)


def find_nearest_rows(
    run: Run,
    modality: str,
    queries_QD: NDArray[Any],
    limit: int,
    *,
    undo_whitening: Whitening | None = None,
) -> pa.Table:
    """Find the rows with the highest cosine similarity to each query.

    Args:
        run: The run to search.
        modality: "image" or "caption".
        queries_QD: Whitened query embeddings.
        limit: The maximum number of rows per query.
        undo_whitening: The whitening of `modality`, to compare the raw CLIP embeddings. If None,
            the whitened embeddings are compared.

    Returns:
        A table with NEIGHBORS_SCHEMA, ordered by query and then by descending cosine.

    Raises:
        RefusedError: The run was scanned with --no-embeddings.
    """
    directory, column = require_embeddings(run), f"{modality}_embedding"

    def normalize(whitened_ND: NDArray[Any]) -> Float32Array:
        if undo_whitening:
            return undo_whitening.rotated_inverse.to_unit_vectors(whitened_ND)
        return normalize_in_place(whitened_ND.astype(np.float32))

    unit_queries_QD = normalize(queries_QD)

    def search_part(part_name: str) -> pa.Table:
        table = (directory / part_name).read_table(["shard", "row", column])
        embeddings_ND, is_present = from_vector_column(table[column])
        table_indices_N = is_present.nonzero()[0]
        candidates = [NEIGHBORS_SCHEMA.empty_table()]
        for start in range(0, len(embeddings_ND), ROW_BATCH_SIZE):
            batch_ND = normalize(embeddings_ND[start : start + ROW_BATCH_SIZE])
            cosines_QN = unit_queries_QD @ batch_ND.T
            neighbor_count = min(limit, len(batch_ND))
            top_QK = np.argpartition(-cosines_QN, neighbor_count - 1, axis=1)[:, :neighbor_count]
            row_keys = table.select(["shard", "row"]).take(table_indices_N[start + top_QK.ravel()])
            cosines = np.take_along_axis(cosines_QN, top_QK, 1).ravel().astype(np.float64)
            query_indices = np.arange(len(unit_queries_QD)).repeat(neighbor_count)
            columns = [query_indices, *row_keys, cosines.round(SCORE_DECIMALS)]
            candidates.append(pa.table(columns, schema=NEIGHBORS_SCHEMA))
        return _merge_top_k(candidates, limit)

    neighbors = NEIGHBORS_SCHEMA.empty_table()
    with translate_damage_errors(run):
        for part_neighbors in map_with_prefetch(search_part, list_part_names(run.read_manifest())):
            neighbors = _merge_top_k([neighbors, part_neighbors], limit)
    return neighbors


def _merge_top_k(tables: list[pa.Table], limit: int) -> pa.Table:
    table = pa.concat_tables(tables)
    shard_ranks = pc.rank(table["shard"], tiebreaker="dense").to_numpy()
    sort_keys = [-table["cosine"].to_numpy(), shard_ranks, table["row"].to_numpy()]
    return table.take(select_top_per_group(table["query_index"].to_numpy(), sort_keys, limit))
