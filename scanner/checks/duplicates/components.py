"""Merges all edges, and divides them into connected components, which are grouped independently."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from scanner.checks.duplicates.layout import EDGE_DTYPE, IndexLayout, normalize_edges
from scanner.schema import MIN_DUPLICATE_THRESHOLD
from scanner.storage.records import RecordFile
from scanner.utils.concurrency import map_in_threads


def write_components(layout: IndexLayout, edge_files: Sequence[RecordFile]) -> None:
    """Write the layout's `edges_file` and `components_file` from the edges in `edge_files`."""
    chunks = map_in_threads(RecordFile.read_all, edge_files)
    edges = normalize_edges(np.concatenate([np.empty(0, EDGE_DTYPE), *chunks]))
    del chunks
    keys, nodes_N2 = np.unique(edges["keys"], return_inverse=True)
    matches_M2 = nodes_N2[edges["similarity"] >= MIN_DUPLICATE_THRESHOLD]
    graph = coo_array((np.ones(len(matches_M2), bool), tuple(matches_M2.T)), (len(keys),) * 2)
    components = connected_components(graph, directed=False)[1]
    layout.components_file.write_table(pa.table({"image_key": keys, "component": components}))
    tasks = components[nodes_N2[:, 0]] % layout.group_task_count
    order = tasks.argsort(stable=True)
    layout.edges_file.write(edges[order], tasks[order])
