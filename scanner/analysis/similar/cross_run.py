"""Finds duplicate images across two runs, with the candidates and the test of duplicate detection.

The smaller run's signatures are indexed in memory, and the larger run's are streamed as queries.
"""

import os
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scanner.analysis.similar import first_signatures
from scanner.analysis.similar.first_signatures import has_first_signatures
from scanner.checks.duplicates import format as signatures
from scanner.checks.duplicates.format import Descriptors, Indices, Vectors, to_unit_vectors
from scanner.checks.duplicates.matching import compute_similarities
from scanner.checks.duplicates.neighbors import NeighborSearcher
from scanner.checks.duplicates.quantizer import (
    Assignment,
    Quantizer,
    count_sample_rows,
    find_candidates,
)
from scanner.checks.duplicates.ranking import select_top_per_group
from scanner.runs.damage import translate_damage_errors
from scanner.runs.manifest import list_part_names
from scanner.runs.run import Run
from scanner.schema import SCORE_DECIMALS
from scanner.utils.concurrency import map_with_prefetch, pack_items
from scanner.utils.progress import track_progress

ROW_BATCH_SIZE = 100_000
NEIGHBOR_COUNT, NEIGHBOR_GROWTH_FACTOR = 6, 4
PARTITION_ROWS = 50_000
# A match of an image of the smaller run, and a row of the larger one.
MATCH_DTYPE = np.dtype(
    [("key", np.int64), ("position", np.int64), ("similarity", np.float32), ("cosine", np.float32)]
)


class _SignatureBatch(NamedTuple):
    positions: Indices  # row indices across all shards of the run
    keys: Indices
    vectors: Vectors
    descriptors: Descriptors


def find_cross_run_duplicates(run: Run, other_run: Run, limit: int, threshold: float) -> pa.Table:
    """Find the duplicates in `other_run` of each row of `run`.

    Args:
        run: A finished run that has signatures.
        other_run: Another such run, with the same reference and signature format.
        limit: The maximum number of duplicates per row of `run`. The most similar are kept.
        threshold: The lowest similarity of a duplicate.

    Returns:
        The columns `shard`, `row`, `other_shard`, `other_row`, `similarity` and `cosine`.
    """
    is_swapped = run.state.row_count > other_run.state.row_count
    small_run, large_run = (other_run, run) if is_swapped else (run, other_run)
    small = next(_read_signatures(small_run, small_run.state.row_count), None)
    matches = small_rows = np.empty(0, MATCH_DTYPE)
    if small:
        limited_field = "position" if is_swapped else "key"  # identifies a row of `run`
        for batch_matches in _match_batches(small, large_run, threshold):
            matches = np.concatenate([matches, batch_matches])
            matches = matches[_select_top(matches[limited_field], matches, limit)]
        small_rows = np.zeros(len(small.keys), MATCH_DTYPE)
        small_rows["key"], small_rows["position"] = small.keys, small.positions
    if is_swapped:
        small_rows = small_rows[_select_top(small_rows["key"], small_rows, limit)]
    match_indices, row_indices = _join_keys(matches["key"], small_rows["key"])
    pairs = matches[match_indices]
    positions = small_rows["position"][row_indices]
    if is_swapped:
        positions, pairs["position"] = pairs["position"].copy(), positions
    selected = _select_top(positions, pairs, limit)
    positions, pairs = positions[selected], pairs[selected]
    similarities, cosines = (
        pairs[field].astype(np.float64).round(SCORE_DECIMALS).clip(max=1)
        for field in ("similarity", "cosine")
    )
    return pa.table(
        [
            *_resolve_positions(run, positions),
            *_resolve_positions(other_run, pairs["position"]),
            pa.array(similarities, mask=np.full(len(pairs), has_first_signatures(run))),
            cosines,
        ],
        ["shard", "row", "other_shard", "other_row", "similarity", "cosine"],
    )


class _ImageIndex:
    """The distinct images of the smaller run, ordered by cell.

    Args:
        small: All of its signatures.
        large_vectors: Some of the larger run's, so that the cells reflect the queries' density.
        is_first_format: See `has_first_signatures`.
    """

    def __init__(
        self, small: _SignatureBatch, large_vectors: Vectors, *, is_first_format: bool
    ) -> None:
        self._is_first_format = is_first_format
        self._searcher = NeighborSearcher(use_gpu=False, thread_count=os.cpu_count() or 1)
        indices = np.unique(small.keys, return_index=True)[1]
        vectors = np.concatenate([small.vectors[indices], large_vectors])
        sample = vectors[:: max(len(vectors) // count_sample_rows(len(vectors)), 1)]
        partition_count = len(vectors) // PARTITION_ROWS + 1
        self._quantizer = Quantizer.train(self._searcher, sample, len(vectors), partition_count)
        unit_vectors = to_unit_vectors(small.vectors[indices])
        cells = self._quantizer.assign(self._searcher, unit_vectors).cells_NR[:, 0]
        order = cells.argsort(stable=True)
        self._small, self._indices = small, indices[order]
        self._cells, self._vectors = cells[order], unit_vectors[order]

    def find_matches(self, batch: _SignatureBatch, threshold: float) -> np.ndarray:
        """Return a `MATCH_DTYPE` record for each indexed image that matches a row of `batch`."""
        indices = np.unique(batch.keys, return_index=True)[1]
        vectors = to_unit_vectors(batch.vectors[indices])
        assignment = self._quantizer.assign(self._searcher, vectors)
        if self._is_first_format:
            assignment.min_cosines_N[:] = first_signatures.MIN_COSINE
        chunks, match_keys, count = [], [], NEIGHBOR_COUNT
        while len(indices):
            queries, neighbors, cosines = find_candidates(
                self._searcher, vectors, assignment, self._vectors, self._cells, count
            )
            neighbors = self._indices[neighbors]
            similarities = self._compare(batch, indices[queries], neighbors)
            is_match = similarities >= np.float32(threshold)
            # A query whose every neighbor matches may have more.
            is_saturated = np.bincount(queries[is_match], minlength=len(indices)) == count
            is_final = is_match & ~is_saturated[queries]
            chunk = np.empty(len(queries), MATCH_DTYPE)
            chunk["key"], chunk["similarity"] = self._small.keys[neighbors], similarities
            chunk["cosine"] = cosines
            chunks.append(chunk[is_final])
            match_keys.append(batch.keys[indices[queries[is_final]]])
            indices, vectors = indices[is_saturated], vectors[is_saturated]
            assignment = Assignment._make(field[is_saturated] for field in assignment)
            count *= NEIGHBOR_GROWTH_FACTOR
        match_indices, row_indices = _join_keys(np.concatenate(match_keys), batch.keys)
        matches = np.concatenate(chunks)[match_indices]
        matches["position"] = batch.positions[row_indices]
        return matches

    def _compare(self, batch: _SignatureBatch, rows: Indices, small_rows: Indices) -> np.ndarray:
        distinct_rows, first = np.unique(rows, return_inverse=True)
        distinct_small_rows, second = np.unique(small_rows, return_inverse=True)
        descriptors = np.concatenate(
            [batch.descriptors[distinct_rows], self._small.descriptors[distinct_small_rows]]
        )
        pairs = np.stack([first, len(distinct_rows) + second], 1)
        if self._is_first_format:
            return first_signatures.compute_similarities(descriptors, pairs)
        is_reversed = batch.keys[rows] > self._small.keys[small_rows]  # as in `EDGE_DTYPE`
        pairs[is_reversed] = pairs[is_reversed, ::-1]
        return compute_similarities(descriptors, pairs, self._searcher.thread_count)


def _match_batches(
    small: _SignatureBatch, large_run: Run, threshold: float
) -> Iterator[np.ndarray]:
    batches = _read_signatures(large_run, ROW_BATCH_SIZE)
    if not (first_batch := next(batches, None)):
        return
    index = _ImageIndex(small, first_batch.vectors, is_first_format=has_first_signatures(large_run))
    with track_progress("Comparing", completed=0, total=large_run.state.row_count) as progress:
        completed_count = 0
        for batch in chain([first_batch], batches):
            yield index.find_matches(batch, threshold)
            stop_position = int(batch.positions[-1]) + 1
            progress.advance(stop_position - completed_count)
            completed_count = stop_position


def _join_keys(left_keys: Indices, right_keys: Indices) -> tuple[Indices, Indices]:
    """Return the indices of all pairs of equal keys."""
    left = pa.table({"key": left_keys, "left": np.arange(len(left_keys))})
    right = pa.table({"key": right_keys, "right": np.arange(len(right_keys))})
    joined = left.join(right, "key", join_type="inner")
    return joined["left"].to_numpy(), joined["right"].to_numpy()


def _select_top(groups: Indices, matches: np.ndarray, limit: int) -> Indices:
    """Return the indices of the `limit` most similar matches of each group, earliest row first."""
    sort_keys = [-matches["similarity"], -matches["cosine"], matches["position"]]
    return select_top_per_group(groups, sort_keys, limit)


def _read_signatures(run: Run, batch_size: int) -> Iterator[_SignatureBatch]:
    """Yield the rows that have a signature, in batches of about `batch_size` rows."""
    directory = run.signatures_directory
    assert directory
    unpack = (first_signatures if has_first_signatures(run) else signatures).unpack_signatures

    def read_parts() -> Iterator[_SignatureBatch]:
        part_names, start_position = list_part_names(run.read_manifest()), 0
        with translate_damage_errors(run):
            for table in map_with_prefetch(
                lambda name: (directory / name).read_table(), part_names
            ):
                positions = start_position + table[0].is_valid().to_numpy().nonzero()[0]
                start_position += len(table)
                if len(positions):
                    vectors, descriptors = unpack(table)
                    keys = signatures.compute_image_keys(descriptors)
                    yield _SignatureBatch(positions, keys, vectors, descriptors)

    for parts in pack_items(read_parts(), lambda part: len(part.keys), batch_size):
        yield _SignatureBatch._make(map(np.concatenate, zip(*parts, strict=True)))


def _resolve_positions(run: Run, positions: Indices) -> tuple[pa.ChunkedArray, Indices]:
    """Convert row indices across all shards to shard names and row indices within the shards."""
    manifest = run.read_manifest()
    row_counts = manifest["scored_rows"].to_numpy()
    shard_ends = row_counts.cumsum()
    shard_indices = shard_ends.searchsorted(positions, "right")
    shard_starts = (shard_ends - row_counts)[shard_indices]
    return manifest["shard"].take(shard_indices), positions - shard_starts
