"""Finds boilerplate: captions that many distinct images share, and that do not describe them."""

import math

import pyarrow as pa

from scanner.runs.caption_evidence import CaptionScores, classify_captions
from scanner.runs.database import Database
from scanner.runs.run import Run
from scanner.storage.location import Location

# A caption can be boilerplate if it is on at least max(5, √rows / 12) distinct images. That number
# grows because ordinary captions also recur in a large dataset.
MIN_BOILERPLATE_IMAGES = 5
BOILERPLATE_SQRT_DIVISOR = 12
# The captions are class labels if more than this fraction of them recur on other images.
LABEL_CAPTION_FRACTION = 0.75
# Among labels, a rarer caption that CLIP does not recognize is probably an obscure class name.
MIN_BOILERPLATE_FRACTION_AMONG_LABELS = 0.02
# In a small set, a caption on this fraction of the captioned rows is a trigger, such as "sks" in a
# LoRA set. CLIP cannot tell a trigger from a placeholder text, so PLACEHOLDER_PATTERN does.
MIN_TRIGGER_FRACTION = 0.3
PLACEHOLDER_PATTERN = (
    r"\b((not|un) ?available|not found|no (alt|caption|description|image|photo|title)|untitled"
    r"|placeholder|coming soon|loading|click|copyright|rights reserved)\b"
)
MAX_CLASSIFIED_CAPTIONS = 100  # each may require one column of an `embeddings/` part

_REPEATED_CAPTIONS_SQL = """
CREATE TEMP TABLE repeated_captions AS
SELECT caption_hash, count(*) AS row_count FROM images WHERE caption_hash IS NOT NULL
GROUP BY ALL HAVING min(picture_key) < max(picture_key)"""

_CAPTION_COUNTS_SQL = """
SELECT (SELECT count(caption_hash) FROM images), coalesce(sum(row_count), 0),
       coalesce(max(row_count), 0)
FROM repeated_captions"""

# CLIP cannot evaluate a class id, such as "7" or "n01440764", so one word with a digit is omitted.
# So is a caption in another language than English, unless the other captions are mostly English.
_FREQUENT_CAPTION_SCORES_SQL = rf"""
SELECT caption_hash, row_count, regexp_matches(lower(min(caption)), '{PLACEHOLDER_PATTERN}'),
       avg(clip_score), stddev_pop(clip_score) / sqrt(count(*)), min(position)
FROM images JOIN (
  FROM repeated_captions WHERE row_count >= $min_image_count
  ORDER BY row_count DESC, caption_hash LIMIT {MAX_CLASSIFIED_CAPTIONS}
) USING (caption_hash)
WHERE clip_score IS NOT NULL
GROUP BY caption_hash, row_count HAVING NOT regexp_full_match(trim(min(caption)), '\S*\d\S*')
  AND (min(language = 'en') IS NOT false OR (SELECT avg((language = 'en')::INT) > 0.5 FROM images))
"""

_BOILERPLATE_CAPTIONS_SQL = """
CREATE TEMP TABLE boilerplate_captions AS
SELECT lower(trim(caption)) AS caption, any_value(caption_hash) AS caption_hash,
       count(DISTINCT picture_key) AS pictures
FROM images SEMI JOIN (
  SELECT caption_hash FROM repeated_captions LEFT JOIN caption_evidence USING (caption_hash)
  WHERE row_count >= $min_image_count AND NOT coalesce(is_descriptive, $captions_are_labels)
) USING (caption_hash)
GROUP BY 1 HAVING pictures >= $min_image_count"""

_BOILERPLATE_SQL = (
    "SELECT caption, pictures FROM boilerplate_captions ORDER BY pictures DESC, caption"
)


def compute_min_image_count(run_row_count: int) -> int:
    """Return the number of distinct images from which a caption can be boilerplate."""
    return max(MIN_BOILERPLATE_IMAGES, round(math.sqrt(run_row_count) / BOILERPLATE_SQRT_DIVISOR))


def write_boilerplate_table(run: Run, database: Database, file: Location) -> bool:
    """Write the `BOILERPLATE` table, and create it in `database` as `boilerplate_captions`.

    Args:
        run: Must have a published manifest.
        database: The result of `open_index_database`.
        file: The table's destination.

    Returns:
        Whether the other captions are labels: most recur on other images, so a caption is
        boilerplate only if its CLIP scores show that it does not describe its images.

    Raises:
        StorageError: The embeddings cannot be read, or the table cannot be written.
    """
    run_row_count = int(run.read_manifest()["scored_rows"].to_numpy().sum())
    min_image_count = compute_min_image_count(run_row_count)
    database.execute(_REPEATED_CAPTIONS_SQL)
    caption_count, repeated_count, max_row_count = database.fetch_rows(_CAPTION_COUNTS_SQL)[0]
    candidates = []
    if max_row_count >= min_image_count:
        candidates = database.fetch_rows(
            _FREQUENT_CAPTION_SCORES_SQL, min_image_count=min_image_count
        )
    verdicts = classify_captions(run, [CaptionScores(*scores) for _, _, _, *scores in candidates])
    min_row_count = 0
    if repeated_count > LABEL_CAPTION_FRACTION * caption_count:
        min_row_count = MIN_BOILERPLATE_FRACTION_AMONG_LABELS * caption_count
    min_trigger_count = MIN_TRIGGER_FRACTION * caption_count
    evidence = {}
    for candidate, is_descriptive in zip(candidates, verdicts, strict=True):
        caption_hash, row_count, is_placeholder, *_ = candidate
        if run.state.config.adaptation and not is_descriptive:
            if is_placeholder:
                is_descriptive = False
            elif row_count >= min_trigger_count:
                is_descriptive = True
        if is_descriptive:
            evidence[caption_hash] = True
        elif is_descriptive is False and row_count >= min_row_count:
            evidence[caption_hash] = False
            caption_count -= row_count
            repeated_count -= row_count
    captions_are_labels = bool(repeated_count > LABEL_CAPTION_FRACTION * caption_count)
    columns = {
        "caption_hash": pa.array(evidence.keys(), pa.int64()),
        "is_descriptive": pa.array(evidence.values(), pa.bool_()),
    }
    database.register_table("caption_evidence", pa.table(columns))
    database.execute(
        _BOILERPLATE_CAPTIONS_SQL,
        min_image_count=min_image_count,
        captions_are_labels=captions_are_labels,
    )
    file.write_bytes(database.fetch_parquet(_BOILERPLATE_SQL))
    return captions_are_labels
