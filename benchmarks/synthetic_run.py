"""Writes a finished run of any size from synthetic scores, without a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanner.checks.columns import OUTPUT_COLUMNS
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.data.columns import ColumnMapping
from scanner.data.formats.parquet import ParquetSource
from scanner.data.shard import Dataset, Shard
from scanner.runs.parts import PartTracker, RowRange
from scanner.runs.run import Run
from scanner.runs.state import ReferenceInfo, RunConfig, RunState, StoredColumn
from scanner.schema import (
    BOILERPLATE,
    FINDINGS,
    MAX_FALSE_ALARM_RATE,
    MIN_DUPLICATE_THRESHOLD,
    MODALITIES,
    SCORES,
    STORED_DUPLICATES,
)
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest

WORDS = "a the dog cat red blue runs sits on under near field street table small old".split()  # noqa: SIM905
REASONS = ["image_strange", "caption_unlikely", "pair_mismatch", "image_blurred"]
BLURRED_REASON_INDEX = REASONS.index("image_blurred")
MEAN_NORM = 22.6
DUPLICATE_INTERVAL_ROWS = 100
ROW_GROUP_SIZE = 122_880  # DuckDB's


def generate_scores(
    shard_name: str,
    shard_index: int,
    row_count: int,
    seed: int,
    blurred_fraction: float,
    *,
    with_output_columns: bool = False,
) -> pa.Table:
    """Return `SCORES` rows with uniform p-values, except for a fraction of blurred images.

    With `with_output_columns`, the scorers' and checks' columns follow.
    """
    rng = np.random.default_rng([shard_index, seed])
    is_blurred = rng.random(row_count) < blurred_fraction
    p_values = np.where(is_blurred, 1e-9, 1) * rng.random(row_count)
    findings = _generate_findings(rng, p_values, is_blurred)
    words = [pa.array(WORDS).take(rng.integers(0, len(WORDS), row_count)) for _ in range(10)]
    columns = {name: pa.nulls(row_count) for name in SCORES.names} | {
        "shard": pa.repeat(shard_name, row_count),
        "row": np.arange(row_count),
        "id": _format_ids(shard_index, np.arange(row_count)),
        "status": pa.repeat("ok", row_count),
        "caption": pc.binary_join_element_wise(*words, " "),
        "width": rng.integers(200, 2000, row_count, np.int32),
        "height": rng.integers(200, 2000, row_count, np.int32),
        "image_digest": rng.integers(-(2**63), 2**63 - 1, row_count),
        "clip_score": rng.normal(0.3, 0.03, row_count).round(6),
        "recon_error": rng.normal(0.5 + is_blurred / 2, 0.08).round(6),
        "ood_score": -np.log(p_values).round(6),
        "ood_p_value": p_values,
        "findings": findings,
    }
    for modality in MODALITIES:
        norms = rng.normal(MEAN_NORM, 3.5, row_count).round(6)
        columns[f"{modality}_norm"] = norms
        columns[f"{modality}_loglik"] = (-470 - norms**2 / 2).round(6)
    scores = pa.table(columns, schema=SCORES)
    if with_output_columns:
        return _append_output_columns(scores, np.random.default_rng([shard_index, seed, 1]))
    return scores


def _format_ids(shard_indices: int | NDArray[np.int64], rows: NDArray[np.int64]) -> pa.Array:
    return pa.array(shard_indices * 10**9 + rows).cast(pa.string())


def _append_output_columns(scores: pa.Table, rng: np.random.Generator) -> pa.Table:
    """Add random values of the scorers' and checks' columns. Strings are one of eight words."""
    for field in OUTPUT_COLUMNS:
        if field.type == pa.string():
            values = pa.array(WORDS).take(rng.integers(0, 8, len(scores)))
        else:
            values = pa.array(rng.random(len(scores)).round(6)).cast(field.type, safe=False)
        scores = scores.append_column(field, values)
    return scores


def _generate_findings(
    rng: np.random.Generator, p_values: NDArray[np.float64], is_blurred: NDArray[np.bool_]
) -> pa.Array:
    row_count = len(p_values)
    # As in real runs, an anomalous row often has a second finding, with a higher p-value.
    finding_counts = (p_values <= MAX_FALSE_ALARM_RATE) * (1 + (rng.random(row_count) < 0.4))
    rows = np.arange(row_count).repeat(finding_counts)
    offsets = np.concatenate([[0], finding_counts.cumsum()])
    ranks = np.arange(len(rows)) - offsets[rows]
    random_reasons = rng.integers(0, len(REASONS), row_count)
    first_reasons = np.where(is_blurred, BLURRED_REASON_INDEX, random_reasons)
    reason_indices = (first_reasons[rows] + ranks) % len(REASONS)
    fields = [
        pa.array(REASONS).take(reason_indices),
        p_values[rows] + ranks * rng.random(len(rows)) * (0.5 - p_values[rows]),
        reason_indices == BLURRED_REASON_INDEX,
    ]
    findings = pa.StructArray.from_arrays(fields, fields=[*FINDINGS.value_type])
    return pa.ListArray.from_arrays(offsets.astype(np.int32), findings)


def create_empty_run(
    directory: Path,
    data_root: Path | None = None,
    *,
    stores_embeddings: bool = False,
    detects_duplicates: bool = False,
    with_output_columns: bool = False,
) -> Run:
    """Create a run with the built-in reference and no rows.

    Args:
        directory: Receives the reference. The run's state is written when it is first published.
        data_root: The run's input. Defaults to the nonexistent root of `create_virtual_shard`.
        stores_embeddings: As `--embeddings`.
        detects_duplicates: As `--duplicates`.
        with_output_columns: Whether the parts have the scorers' and checks' columns.

    Returns:
        The unpublished run.
    """
    reference = Reference.load(BUILTIN_REFERENCE)
    state = RunState(
        config=RunConfig(
            data_roots=[Location.parse(data_root or directory.parent / "absent").url],
            model=reference.model,
            output_columns=StoredColumn.from_schema(OUTPUT_COLUMNS) if with_output_columns else (),
            stores_embeddings=stores_embeddings,
            detects_duplicates=detects_duplicates,
        ),
        reference=ReferenceInfo(
            fingerprint=reference.fingerprint, calibration_row_count=reference.calibration_rows
        ),
    )
    run = Run(Location.parse(directory), state)
    reference.save(run.reference_directory)
    return run


def create_virtual_shard(parent: Path, name: str, row_count: int, *content: object) -> Shard:
    """Return a shard whose file does not exist. `content` changes only its fingerprint."""
    source = ParquetSource(Location.parse(parent) / "absent" / name, 0, "")
    return Shard(
        name=name,
        location=source.location,
        row_count=row_count,
        fingerprint=compute_digest(name, row_count, *content),
        table=source,
        columns=ColumnMapping("image", "caption", "id"),
    )


def create_row_range(run: Run, shard: Shard) -> RowRange:
    """Return all rows of `shard`, with the part key that a scan of `run` would use."""
    key = run.state.config.compute_score_key(shard, run.state.reference.fingerprint)
    return RowRange(shard=shard, key=key, rows=range(shard.row_count))


def write_dataset_tables(
    run: Run,
    kept_positions: NDArray[np.int64],
    copy_positions: NDArray[np.int64],
    boilerplate_captions: Sequence[str] = (),
) -> None:
    """Write the `duplicates` and `boilerplate` tables of the published manifest, without a search.

    Args:
        run: A run after `begin_deduplication`, whose shards are named by their index.
        kept_positions: The kept row of each pair, as an index among all rows of the run.
        copy_positions: Its near duplicate, whose similarity is from 0.5 to 1.
        boilerplate_captions: The captions to list as boilerplate.
    """
    manifest, manifest_name = run.read_manifest(), run.state.progress.manifest_name
    assert manifest_name
    row_counts = manifest["scored_rows"].to_numpy()
    starts = row_counts.cumsum() - row_counts
    shard_numbers = np.array([int(Path(name).stem) for name in manifest["shard"].to_pylist()])

    def build_row_columns(positions: NDArray[np.int64]) -> list[pa.Array]:
        indices = starts.searchsorted(positions, "right") - 1
        rows = positions - starts[indices]
        return [manifest["shard"].take(indices), rows, _format_ids(shard_numbers[indices], rows)]

    positions = np.concatenate([kept_positions, copy_positions])
    group_positions = np.tile(kept_positions, 2)
    is_copy = positions != group_positions
    copy_similarities = 1 - (1 - MIN_DUPLICATE_THRESHOLD) * (positions % 7 / 6) ** 4
    columns = [
        *build_row_columns(positions),
        *build_row_columns(group_positions),
        np.where(is_copy, copy_similarities, 1),
        pc.if_else(is_copy, "duplicate_near", None),
        *build_row_columns(positions),
        pa.nulls(len(positions)),
    ]
    table = pa.table(columns, schema=STORED_DUPLICATES).take(positions.argsort())
    (run.duplicates_directory / manifest_name).write_table(table, row_group_size=ROW_GROUP_SIZE)
    boilerplate = [boilerplate_captions, [5] * len(boilerplate_captions)]
    (run.boilerplate_directory / manifest_name).write_table(
        pa.table(boilerplate, schema=BOILERPLATE)
    )
    run.finish_deduplication(has_multiple_captions=False, captions_are_labels=False)


def write_shard_scores(
    run: Run, shard_index: int, row_count: int, seed: int = 0, blurred_fraction: float = 0
) -> RowRange:
    """Write the scores of a virtual shard as one part, and return its row range."""
    name = f"{shard_index:05}.parquet"
    parent = Path(run.directory.url).parent
    row_range = create_row_range(
        run, create_virtual_shard(parent, name, row_count, seed, blurred_fraction)
    )
    scores = generate_scores(
        name,
        shard_index,
        row_count,
        seed,
        blurred_fraction,
        with_output_columns=bool(run.state.config.output_columns),
    )
    (run.scores_directory / row_range.to_part(has_read_error=False).name).write_table(scores)
    return row_range


def track_parts(run: Run, row_ranges: Sequence[RowRange]) -> tuple[Dataset, PartTracker]:
    """Return the arguments of a transition of `run` that publishes the parts of `row_ranges`."""
    dataset = Dataset(shards=[row_range.shard for row_range in row_ranges], unreadable_shards={})
    # No signatures are written, so only the scores are tracked.
    return dataset, PartTracker(row_ranges, [run.scores_directory], run.inventory)


def write_run(
    directory: Path,
    shard_count: int,
    rows_per_shard: int,
    *,
    seed: int = 0,
    blurred_fractions: dict[int, float] | None = None,
    with_duplicates: bool = False,
    with_output_columns: bool = False,
) -> Run:
    """Write a finished run of synthetic scores.

    Args:
        directory: The run's directory.
        shard_count: Number of shards.
        rows_per_shard: Number of rows in each.
        seed: Changes the scores and the fingerprint of every shard.
        blurred_fractions: By shard index, the fraction of rows with an `image_blurred` finding.
        with_duplicates: Make one row in 100 a duplicate of the previous row.
        with_output_columns: Store the scorers' and checks' columns, which are otherwise NULL.

    Returns:
        The published run.
    """
    run = create_empty_run(
        directory, detects_duplicates=with_duplicates, with_output_columns=with_output_columns
    )
    row_ranges = [
        write_shard_scores(
            run, index, rows_per_shard, seed, (blurred_fractions or {}).get(index, 0)
        )
        for index in range(shard_count)
    ]
    dataset, tracker = track_parts(run, row_ranges)
    if with_duplicates:
        run.begin_deduplication(dataset, tracker)
        originals = np.arange(0, shard_count * rows_per_shard - 1, DUPLICATE_INTERVAL_ROWS)
        write_dataset_tables(run, originals, originals + 1)
    run.publish_finished(dataset, tracker)
    return run
