"""The SQL around the duplicate grouping: it ranks the rows before, and names their reasons after.

It reads the narrow rows tables of the index instead of the scores, and spills to disk.
"""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from scanner.checks.duplicates.layout import IndexLayout
from scanner.runs.database import Database, open_database
from scanner.runs.duplicate_index import IndexUpdate
from scanner.runs.run import Run
from scanner.storage.location import Location

MEMORY_LIMIT = "1GB"
MAX_THREADS = 4  # each needs its own share of MEMORY_LIMIT
# A group keeps its row with the highest p-value, capped at this value, then the most pixels.
MAX_RANKING_P_VALUE = 0.1

# `picture_key` is equal for rows whose images are connected by matches.
_IMAGES_SQL = """
CREATE TEMP VIEW images AS
SELECT indexed_rows.*, shard, shard_start + "row" AS position, component,
       coalesce(component, image_key, shard_start + "row") AS picture_key
FROM indexed_rows JOIN parts USING (part_key) LEFT JOIN components USING (image_key)"""

_RANKED_ROWS_SQL = f"""
CREATE TEMP TABLE ranked_rows AS
SELECT shard, "row", id, image_key, image_digest, caption_hash, component, position,
       row_number() OVER (
         ORDER BY if(caption_hash IN (SELECT caption_hash FROM boilerplate_captions), 0,
                     least(p_value, {MAX_RANKING_P_VALUE})) DESC,
                  pixel_count DESC, position
       ) AS rank
FROM images SEMI JOIN (
  SELECT image_key FROM components
  UNION ALL SELECT image_key FROM indexed_rows GROUP BY image_key HAVING count(*) > 1
) USING (image_key)"""

_RANKED_IMAGES_SQL = """
SELECT component, image_key FROM ranked_rows WHERE component % $task_count = $task
GROUP BY ALL ORDER BY min(rank)"""

# True if more than half of the distinct images have more than one caption. Such a dataset repeats
# the same file, so near duplicates with other captions are no evidence of it.
_HAS_MULTIPLE_CAPTIONS_SQL = """
WITH counts AS (
  SELECT count(*) AS row_count,
         min(coalesce(caption_hash, 0)) < max(coalesce(caption_hash, 0)) AS has_multiple_captions
  FROM ranked_rows GROUP BY image_key
)
SELECT 2 * count(*) FILTER (has_multiple_captions)
     > (SELECT count(image_key) FROM images) - coalesce(sum(row_count - 1), 0)
FROM counts"""

# The unflagged row of a caption is the most similar one, so it stays in the group at any threshold
# at which another row of that caption does.
_DUPLICATES_SQL = """
WITH best_rows AS (
  SELECT image_key, arg_min({'shard': shard, 'row': "row", 'id': id}, rank) AS best
  FROM ranked_rows GROUP BY image_key
), grouped_rows AS (
  SELECT ranked_rows.*, coalesce(kept_key, image_key) AS kept_key,
         coalesce(similarity, 1) AS similarity
  FROM ranked_rows LEFT JOIN groups USING (image_key)
), members AS (
  SELECT *, if($has_multiple_captions, caption_hash, 0) AS caption_key,
         (image_key <> kept_key, -similarity, rank) AS priority
  FROM grouped_rows QUALIFY count(*) OVER (PARTITION BY kept_key) > 1
)
SELECT shard, "row", id, kept.best.shard AS kept_shard, kept.best.row AS kept_row,
       kept.best.id AS kept_id, similarity,
       CASE WHEN priority > min(priority) OVER (PARTITION BY kept_key, caption_key, image_digest)
              THEN 'duplicate_exact'
            WHEN priority > min(priority) OVER (PARTITION BY kept_key, caption_key)
              THEN 'duplicate_near' END AS reason,
       own.best.shard AS fallback_shard, own.best.row AS fallback_row, own.best.id AS fallback_id,
       CASE WHEN rank > min(rank) OVER (PARTITION BY members.image_key, caption_key, image_digest)
              THEN 'duplicate_exact'
            WHEN rank > min(rank) OVER (PARTITION BY members.image_key, caption_key)
              THEN 'duplicate_near' END AS fallback_reason
FROM members JOIN best_rows AS own USING (image_key)
JOIN best_rows AS kept ON kept.image_key = kept_key
ORDER BY position"""


@contextmanager
def open_index_database(run: Run, update: IndexUpdate) -> Iterator[Database]:
    """Open a database with the view `images`, which has a row for each row of the run.

    Args:
        run: Must have a published manifest.
        update: Its segments and its components must have been written.

    Raises:
        ShardscanError: A file cannot be read.
    """
    manifest, layout = run.read_manifest(), update.layout
    row_counts = manifest["scored_rows"].to_numpy()
    shard_indices = manifest["files"].combine_chunks().value_parent_indices()
    parts = {
        "part_key": np.array([part.key for part in update.parts], np.int64),
        "shard": manifest["shard"].take(shard_indices),
        "shard_start": (row_counts.cumsum() - row_counts)[shard_indices],
    }
    with open_database(run, memory_limit=MEMORY_LIMIT, used_sql="") as database:
        thread_count = min(database.fetch_value("SELECT current_setting('threads')"), MAX_THREADS)
        database.execute(f"SET threads = {thread_count}")
        database.register_table("parts", pa.table(parts))
        rows_files = map(layout.get_rows_file, range(len(layout.segment_names)))
        _create_file_view(database, "indexed_rows", rows_files)
        _create_file_view(database, "components", [layout.components_file])
        database.execute(_IMAGES_SQL)
        yield database


def write_ranks(database: Database, layout: IndexLayout) -> None:
    """Write each grouping task's ranks file. `database` must have `boilerplate_captions`."""
    database.execute(_RANKED_ROWS_SQL)
    for task in range(layout.group_task_count):
        layout.get_ranks_file(task).write_bytes(
            database.fetch_parquet(
                _RANKED_IMAGES_SQL, task=task, task_count=layout.group_task_count
            )
        )


def write_duplicates_table(database: Database, layout: IndexLayout, file: Location) -> bool:
    """Write the `STORED_DUPLICATES` table from the groups files, after `write_ranks`.

    Returns:
        Whether most images have several captions. If so, a row is a duplicate only if its caption
        also matches.
    """
    _create_file_view(
        database, "groups", map(layout.get_groups_file, range(layout.group_task_count))
    )
    has_multiple_captions = bool(database.fetch_value(_HAS_MULTIPLE_CAPTIONS_SQL))
    file.write_bytes(
        database.fetch_parquet(_DUPLICATES_SQL, has_multiple_captions=has_multiple_captions)
    )
    return has_multiple_captions


def _create_file_view(database: Database, name: str, files: Iterable[Location]) -> None:
    urls = [glob.escape(file.url) for file in files]
    database.execute(f"SET VARIABLE {name}_files = $urls", urls=urls)
    database.execute(
        f"CREATE TEMP VIEW {name} AS "
        f"FROM read_parquet(getvariable('{name}_files'), hive_partitioning = false)"
    )
