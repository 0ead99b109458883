"""Renders a gallery as one HTML file, whose script builds the cards from embedded JSON."""

import base64
import hashlib
import logging
import math
import re
from functools import partial
from importlib.resources import files
from typing import Any

from scanner.analysis.gallery.evidence import ReasonExplainer
from scanner.analysis.gallery.selection import CONTENT_KEY_COLUMN, SelectedRow, Selection
from scanner.analysis.pages import create_environment, encode_data_url, format_text
from scanner.analysis.thumbnails import ImageKey, fetch_converted_thumbnails
from scanner.checks.reasons import describe_reason
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.utils.hashing import compute_digest
from scanner.utils.redaction import redact_credentials
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_IMAGE_SIZE = 768
MAX_TOTAL_IMAGE_BYTES = 60_000_000  # Base64 adds a third
JPEG_BYTES_PER_PIXEL = 0.14  # of a photo's enclosing square, at the pages' quality
MAX_CAPTION_LENGTH = 1_000
# The page shows these in other ways, or not at all.
OMITTED_COLUMNS = frozenset(
    {"shard", "row", "id", "caption", "image_digest", "findings", "flagged", "reasons"}
    | {"image_loglik", "caption_loglik", CONTENT_KEY_COLUMN}
)


def render_gallery(
    run: Run, thresholds: Thresholds, selection: Selection, where: str, order_by: str | None
) -> str:
    """Read the images of `selection` from the run's input, and render the template `page.html`."""
    image_urls = _fetch_images(run, selection.rows)
    image_indices = {key: index for index, key in enumerate(image_urls)}
    explainer = ReasonExplainer(run, thresholds)
    rows = [_describe_row(row, explainer, image_indices) for row in selection.rows]
    column_names = [*dict.fromkeys(name for row in rows for name in row["values"])]
    sql_words = set(re.findall(r"\w+", f"{where} {order_by or ''}".lower()))
    reasons = {reason["name"] for row in rows for reason in row["reasons"]}
    stored_marks = [(row["shard"], row["row"], row["contentKey"], row["decision"]) for row in rows]
    script = files(__package__).joinpath("page.js").read_text(encoding="utf-8")
    contents = {
        "rows": rows,
        "images": [*image_urls.values()],
        "columns": column_names,
        "queriedColumns": [name for name in column_names if name.lower() in sql_words],
        "meanings": {reason: describe_reason(reason) for reason in reasons},
        "storageKey": f"shardscan-{compute_digest(run.directory.url, stored_marks)}",
    }
    template = create_environment().get_template("gallery/page.html")
    return template.render(
        run=run.directory.url,
        where=where,
        order_by=order_by,
        selection=selection,
        contents=contents,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _get_image_key(row: SelectedRow) -> ImageKey:
    return ImageKey(*(row.columns[name] for name in ImageKey._fields))


def _get_kept_image_key(row: SelectedRow) -> ImageKey | None:
    if "kept_shard" not in row.details:
        return None
    return ImageKey(*(row.details[f"kept_{name}"] for name in ("shard", "row", "digest")))


def _fetch_images(run: Run, rows: list[SelectedRow]) -> dict[ImageKey, str]:
    """Return a data URL for each available image. Together they fit MAX_TOTAL_IMAGE_BYTES."""
    all_keys = {*map(_get_image_key, rows), *map(_get_kept_image_key, rows)}
    if not (keys := [key for key in all_keys if key and key.image_digest is not None]):
        return {}
    logger.info("Fetching %s.", format_count(len(keys), "image"))
    max_bytes = MAX_TOTAL_IMAGE_BYTES // len(keys)
    max_size = min(math.isqrt(int(max_bytes / JPEG_BYTES_PER_PIXEL)), MAX_IMAGE_SIZE)
    encode = partial(encode_data_url, max_bytes=max_bytes)
    image_urls = fetch_converted_thumbnails(run, keys, max_size, encode)
    if missing_count := len(keys) - len(image_urls):
        logger.warning(
            "The gallery omits %s: the input data has changed since the scan or is unavailable.",
            format_count(missing_count, "image"),
        )
    return dict(sorted(image_urls.items()))


def _describe_row(
    row: SelectedRow, explainer: ReasonExplainer, image_indices: dict[ImageKey, int]
) -> dict[str, Any]:
    """Return the row for `page.js`. `shard` and `id` are for the CSV, and `label` for display."""
    columns, details = row
    kept_row = None
    if kept_key := _get_kept_image_key(row):
        kept_columns = {name.removeprefix("kept_"): value for name, value in details.items()}
        kept_row = _describe_sample(kept_columns, image_indices.get(kept_key))
    return _describe_sample(columns, image_indices.get(_get_image_key(row))) | {
        "shard": columns["shard"],
        "row": columns["row"],
        "id": redact_credentials(columns["id"]),
        "contentKey": columns[CONTENT_KEY_COLUMN],
        "decision": details.get("decision", ""),
        "reasons": [
            {"name": reason, "evidence": format_text(explainer.explain_reason(row, reason), 400)}
            for reason in columns["reasons"]
        ],
        "values": {
            name: format_text(value) if isinstance(value, str) else value
            for name, value in columns.items()
            if name not in OMITTED_COLUMNS
            and value is not None
            and (isinstance(value, str) or math.isfinite(value))
        },
        "keptRow": kept_row,
    }


def _describe_sample(columns: dict[str, Any], image_index: int | None) -> dict[str, Any]:
    shard, row, row_id = columns["shard"], columns["row"], columns["id"]
    phrases = [
        f"{columns['width']}×{columns['height']}" if columns["width"] else "",
        "" if row_id == f"{shard}:{row}" else f"id {format_text(row_id, 100)}",
        f"{format_text(shard, 100)}, row {row}",
    ]
    return {
        "image": image_index,
        "caption": format_text(columns["caption"] or "", MAX_CAPTION_LENGTH),
        "label": " · ".join(filter(None, phrases)),
    }
