"""Measures what a run has lost and gained relative to its baseline, an earlier snapshot.

Rows are matched one to one across all shards that differ, so renaming, resharding and reordering
lose nothing, and added rows do not offset removed ones. Only those shards' parts are read.
"""

import glob
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple, get_args

from scanner.runs.database import Database
from scanner.runs.inventory import describe_damaged_files, read_table_if_intact
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.schema import SCORED_LABEL_COLUMN
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads

logger = logging.getLogger(__name__)

LossKey = Literal["rows", "captions", "labels"]
ManifestEntry = dict[str, Any]

ROW_TABLES = ("old_rows", "new_rows")
# Each key matches rows that the previous keys left unmatched. NULL matches nothing. The default id,
# shard:row, is only an index, so it identifies no row without the caption.
MATCH_KEYS = ("content_key", "image_key", "caption_key", "id_key")
# A label has level 2 if it names a class, and else level 1. Not every part has the label column.
_CREATE_ROWS_SQL = f"""\
CREATE OR REPLACE TEMP TABLE {{table}} AS
SELECT shard,
       coalesce(trim(caption), '') <> ''
         AND 'caption_empty' NOT IN [finding.reason FOR finding IN findings] AS has_caption,
       CASE WHEN label_class IS NOT NULL THEN 2
            WHEN regexp_matches({SCORED_LABEL_COLUMN}, '\\S') THEN 1 ELSE 0 END AS label_level,
       if(label_class IS NULL, NULL, hash(label_class)) AS class_key,
       [finding.reason FOR finding IN findings IF finding.p_value <= $rate] AS reasons,
       hash(image_digest, caption) AS content_key,
       image_digest AS image_key,
       if(has_caption, hash(id, caption), NULL) AS caption_key,
       if(id = shard || ':' || "row", NULL, hash(shard, id)) AS id_key
FROM (
  FROM read_parquet($files, hive_partitioning = false, union_by_name = true)
  UNION ALL BY NAME SELECT NULL::VARCHAR AS {SCORED_LABEL_COLUMN} WHERE false
)"""
_OCCURRENCES_SQL = """\
SELECT rowid AS row_id, shard, has_caption, label_level, {key} AS match_key,
       row_number() OVER (PARTITION BY {key} ORDER BY has_caption DESC, label_level DESC, shard)
         AS occurrence_index
FROM {table} WHERE {key} IS NOT NULL"""
_CREATE_MATCHES_SQL = """\
CREATE OR REPLACE TEMP TABLE row_matches AS
SELECT old.row_id AS old_rows_id, new.row_id AS new_rows_id, old.shard,
       old.has_caption AND NOT new.has_caption AS lost_captions,
       old.label_level > new.label_level AS lost_labels
FROM ({old_sql}) AS old JOIN ({new_sql}) AS new USING (match_key, occurrence_index)"""
_DELETE_MATCHED_SQL = "DELETE FROM {table} WHERE rowid IN (SELECT {table}_id FROM row_matches)"
_SHARD_COUNTS_SQL = "SELECT shard, count(*) FROM {table} WHERE {condition} GROUP BY shard"
# For the rows that match by content. A relabeled row has changed, and may have a new defect.
_UNCHANGED_ROWS_SQL = """\
SELECT new.shard, [reason FOR reason IN new.reasons IF (reason IN old.reasons) <> $is_upgrade],
       count(*)
FROM row_matches JOIN old_rows AS old ON old.rowid = old_rows_id
                 JOIN new_rows AS new ON new.rowid = new_rows_id
WHERE coalesce(old.class_key = new.class_key, true) GROUP BY ALL"""


class UnchangedRows(NamedTuple):
    """The rows of a rescored shard whose image, caption and class the baseline also has.

    Attributes:
        unchanged_count: The number of those rows.
        total_count: The number of rows in the shard.
        reason_counts: The reasons that they have gained in an upgrade, or else have retained.
    """

    unchanged_count: int
    total_count: int
    reason_counts: Counter[str]


@dataclass(frozen=True, kw_only=True)
class BaselineChanges:
    """The differences between a run and its baseline.

    Attributes:
        baseline_url: The baseline's directory.
        baseline_row_count: The number of rows in the baseline.
        losses: By the baseline's shard name, the number of removed rows, and of retained rows that
            no longer have a caption or a label.
        changed_shards: The run's shards with an image and caption that the baseline lacks.
        is_upgrade: Whether the baseline has another recipe version.
        unchanged_rows: By the run's shard name. Empty without a `false_alarm_rate`.
    """

    baseline_url: str
    baseline_row_count: int
    losses: dict[LossKey, Counter[str]]
    changed_shards: set[str]
    is_upgrade: bool = False
    unchanged_rows: dict[str, UnchangedRows] = field(default_factory=dict)


def is_upgraded_since(run: Run, baseline: Run) -> bool:
    """Return whether the same row can have other reasons in `run` than in `baseline`."""
    return run.state.config.recipe_version != baseline.state.config.recipe_version


def compare_with_baseline(
    database: Database, run: Run, baseline: Run, false_alarm_rate: float | None = None
) -> BaselineChanges:
    """Match the rows of `run` with those of `baseline`.

    A shard that is now unreadable or unfinished is skipped, since other rules apply to it.

    Args:
        database: A connection that can read the run's storage.
        run: The run or snapshot to evaluate.
        baseline: An earlier snapshot of the same run. If its files are damaged, their rows are
            compared by count only.
        false_alarm_rate: The rate at which to count the reasons of `unchanged_rows`, if any.
    """
    new_entries = {entry["shard"]: entry for entry in run.read_manifest().to_pylist()}
    changes = BaselineChanges(
        baseline_url=baseline.directory.url,
        baseline_row_count=baseline.state.row_count,
        losses={key: Counter() for key in get_args(LossKey)},
        changed_shards=set(),
        is_upgrade=is_upgraded_since(run, baseline),
    )
    if (old_manifest := baseline.find_manifest()) is None:
        _log_count_comparison(
            [run.manifests_directory / str(baseline.state.progress.manifest_name)]
        )
        row_count = sum(entry["scored_rows"] for entry in new_entries.values())
        changes.losses["rows"][""] = max(baseline.state.row_count - row_count, 0)
    else:
        old_parts: dict[Part, str] = {}
        for old_entry in old_manifest.to_pylist():
            shard, parts = old_entry["shard"], _parse_parts(old_entry)
            new_entry = new_entries.get(shard)
            if new_entry and (new_entry["status"] != "ok" or _is_unchanged(old_entry, new_entry)):
                del new_entries[shard]
            else:
                old_parts |= dict.fromkeys(parts, shard)
        new_parts = {
            part: shard for shard, entry in new_entries.items() for part in _parse_parts(entry)
        }
        _compare_parts(
            database, run.scores_directory, old_parts, new_parts, false_alarm_rate, changes
        )
    return changes


def has_uncompared_rows(run: Run, baseline: Run) -> bool:
    """Return whether `compare_with_baseline` skips a shard that has changed.

    Such a run must not replace its baseline, or the loss of that shard's rows would go unnoticed.
    """
    entries = run.read_manifest().to_pylist()
    skipped_entries = {entry["shard"]: entry for entry in entries if entry["status"] != "ok"}
    old_manifest = baseline.find_manifest() if skipped_entries else None
    return old_manifest is not None and any(
        entry["scored_rows"] and not _is_unchanged(entry, skipped_entries[entry["shard"]])
        for entry in old_manifest.to_pylist()
        if entry["shard"] in skipped_entries
    )


def _parse_parts(entry: ManifestEntry) -> list[Part]:
    return [*filter(None, map(Part.parse, entry["files"]))]


def _is_unchanged(old_entry: ManifestEntry, new_entry: ManifestEntry) -> bool:
    """Compare part keys instead of names, since a rescan may split the same rows differently."""
    old_state, new_state = (
        (entry["status"], entry["scored_rows"], {part.key for part in _parse_parts(entry)})
        for entry in (old_entry, new_entry)
    )
    return old_state == new_state


def _compare_parts(
    database: Database,
    directory: Location,
    old_parts: dict[Part, str],
    new_parts: dict[Part, str],
    false_alarm_rate: float | None,
    changes: BaselineChanges,
) -> None:
    """Fill in the collections of `changes`. The parts map to their shard names."""
    losses, changed_shards = changes.losses, changes.changed_shards
    changed_shards.update(new_parts.values())
    if not (old_parts and new_parts):
        losses["rows"] += _count_part_rows(old_parts)
        return

    def is_damaged(part: Part) -> bool:
        return read_table_if_intact(directory / part.name) is None

    damaged_parts = {
        part: old_parts[part] for part in compress(old_parts, map_in_threads(is_damaged, old_parts))
    }
    row_counts = _count_part_rows(new_parts)
    unmatched_count = row_counts.total()
    if intact_parts := old_parts.keys() - damaged_parts.keys():
        for table, parts in zip(ROW_TABLES, (intact_parts, new_parts.keys()), strict=True):
            files = [glob.escape((directory / part.name).url) for part in parts]
            database.execute(
                _CREATE_ROWS_SQL.format(table=table), files=files, rate=false_alarm_rate
            )
        for key in MATCH_KEYS:
            _match_rows(database, key)
            if key == "content_key" and false_alarm_rate is not None:
                changes.unchanged_rows.update(
                    _count_unchanged_rows(database, row_counts, is_upgrade=changes.is_upgrade)
                )
            for table in ROW_TABLES:
                database.execute(_DELETE_MATCHED_SQL.format(table=table))
            losses["captions"] += _count_shard_rows(database, "row_matches", "lost_captions")
            losses["labels"] += _count_shard_rows(database, "row_matches", "lost_labels")
            if key == "content_key":
                changed_shards.intersection_update(_count_shard_rows(database, "new_rows"))
        losses["rows"] += _count_shard_rows(database, "old_rows")
        unmatched_count = _count_shard_rows(database, "new_rows").total()
        database.execute("DROP TABLE old_rows; DROP TABLE new_rows; DROP TABLE row_matches")
    if damaged_parts:
        _log_count_comparison([directory / part.name for part in damaged_parts])
        losses["rows"][""] = max(_count_part_rows(damaged_parts).total() - unmatched_count, 0)


def _match_rows(database: Database, key: str) -> None:
    """Create `row_matches` from the pairs of `old_rows` and `new_rows` that agree on `key`."""
    old_sql, new_sql = (_OCCURRENCES_SQL.format(table=table, key=key) for table in ROW_TABLES)
    database.execute(_CREATE_MATCHES_SQL.format(old_sql=old_sql, new_sql=new_sql))


def _count_unchanged_rows(
    database: Database, row_counts: Counter[str], *, is_upgrade: bool
) -> dict[str, UnchangedRows]:
    unchanged_counts, reason_counts = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for shard, reasons, count in database.fetch_rows(_UNCHANGED_ROWS_SQL, is_upgrade=is_upgrade):
        unchanged_counts[shard] += count
        reason_counts[shard].update(dict.fromkeys(reasons, count))
    return {
        shard: UnchangedRows(count, row_counts[shard], reason_counts[shard])
        for shard, count in unchanged_counts.items()
    }


def _count_shard_rows(database: Database, table: str, condition: str = "true") -> Counter[str]:
    sql = _SHARD_COUNTS_SQL.format(table=table, condition=condition)
    return Counter(dict(database.fetch_rows(sql)))


def _count_part_rows(shards_by_part: dict[Part, str]) -> Counter[str]:
    row_counts: Counter[str] = Counter()
    for part, shard in shards_by_part.items():
        row_counts[shard] += part.row_count
    return row_counts


def _log_count_comparison(damaged_files: list[Location]) -> None:
    logger.warning(
        "The baseline is damaged: %s. The affected rows are compared by count only.",
        describe_damaged_files(damaged_files),
    )
